// The JavaScript client of rnnserve, for browsers and Node. It has no dependencies.

const NORMAL_CLOSE = 1000;
const SAMPLE_ARRAYS = { f32: Float32Array, s16: Int16Array, mulaw: Uint8Array };

/** A refusal or a failure. `status` and `code` are the server's, where it gave any. */
export class RnnserveError extends Error {
  constructor(problem) {
    super(problem.detail);
    this.name = "RnnserveError";
    this.status = problem.status;
    this.code = problem.code;
    this.problem = problem;
  }
}

export class Client {
  #key;
  #token;
  #space; // of the tokens that it makes for its own sockets

  /**
   * `url` is the server's; by default, the one that this module came from.
   * `token` is a text, or a function that gives one and is called before each request.
   */
  constructor(url = new URL(".", import.meta.url), { key, token, space } = {}) {
    this.url = String(url).replace(/\/+$/, "");
    this.#key = key;
    this.#token = token;
    this.#space = space;
  }

  /** Any route. `body` is a message or a file. Gives the reply's message, or else its text. */
  async request(method, path, body) {
    const headers = { accept: "application/json" };
    const bearer = this.#key ?? (await this.#givenToken());
    if (bearer) headers.authorization = `Bearer ${bearer}`;
    if (isFile(body)) {
      headers["content-type"] = "application/octet-stream";
    } else if (body !== undefined) {
      headers["content-type"] = "application/json";
      body = toJson(body);
    }

    let response, text;
    try {
      response = await fetch(this.url + path, { method, headers, body });
      text = await response.text();
    } catch (error) {
      throw failure("unreachable", `no reply from ${this.url}: ${error.message}`);
    }
    const isJson = response.headers.get("content-type")?.includes("json");
    const reply = isJson && text ? JSON.parse(text) : text;
    if (response.ok) return reply;
    const detail = `${this.url} answered ${response.status}`;
    throw new RnnserveError(reply.detail ? reply : { status: response.status, detail });
  }

  async models() {
    return (await this.request("GET", "/v1/cells")).cells;
  }

  model(name) {
    return this.request("GET", pathOf(name));
  }

  forward(name, message) {
    return this.request("POST", `${pathOf(name)}/forward`, message);
  }

  /** Gives {token, expires_at, space}. It needs a key. */
  createToken(model, { ttl, space } = {}) {
    return this.request("POST", "/v1/tokens", { model, ttl, space });
  }

  /** A live socket. `format` and `rate` are those of an audio model's samples, both ways. */
  async live(name, { format = "f32", rate } = {}) {
    const query = new URLSearchParams(rate ? { format, rate } : { format });
    // Scripts can see neither a handshake's headers nor its refusal, so ask over HTTP first.
    const info = await this.request("GET", `${pathOf(name)}/live?${query}`);
    return new LiveSocket(await this.#connect(name, `live?${query}`), format, info);
  }

  /** A step socket, for stored streams. */
  async socket(name) {
    await this.model(name); // which says why, if the handshake would be refused
    return new StepSocket(await this.#connect(name, "ws"));
  }

  async #connect(name, route) {
    const token = this.#key ? await this.#ownToken(name) : await this.#givenToken();
    const url = `${this.url.replace(/^http/, "ws")}${pathOf(name)}/${route}`;
    const socket = new WebSocket(url, token ? [`bearer.${token}`] : []);
    socket.binaryType = "arraybuffer";
    const isOpen = await new Promise((resolve) => {
      socket.onopen = () => resolve(true);
      socket.onerror = () => resolve(false);
    });
    if (isOpen) return socket;
    throw failure("unreachable", `could not open a WebSocket to ${this.url}`);
  }

  #givenToken() {
    return typeof this.#token === "function" ? this.#token() : this.#token;
  }

  /** A WebSocket can present a token, but not a key. */
  async #ownToken(model) {
    this.#space ??= randomId();
    return (await this.createToken(model, { ttl: 60, space: this.#space })).token;
  }
}

/** One stream, which ends with its connection. Read its output with `for await`. */
class LiveSocket {
  #socket;
  #Samples;
  #output = [];
  #error;
  #isOver = false;
  #wake = () => {};

  /** `info` has the model's `input_size`, `output_size`, `rate`, `hop` and `gives_samples`. */
  constructor(socket, format, info) {
    this.info = info;
    this.#socket = socket;
    this.#Samples = SAMPLE_ARRAYS[format];
    const Output = info.gives_samples ? this.#Samples : Float32Array;
    socket.onmessage = ({ data }) => {
      if (typeof data === "string") this.#error = new RnnserveError(JSON.parse(data).error);
      else this.#output.push(new Output(data));
      this.#wake();
    };
    socket.onclose = (event) => {
      if (event.code !== NORMAL_CLOSE && !this.#isOver) this.#error ??= closed(event);
      this.#isOver = true;
      this.#wake();
    };
  }

  /** The bytes that were sent but have not left yet. */
  get bufferedAmount() {
    return this.#socket.bufferedAmount;
  }

  /** Takes the format's typed array, a list of numbers, or raw bytes, of any length. */
  send(input) {
    if (this.#isOver) throw this.#error ?? failure("closed", "the socket is closed");
    if (Array.isArray(input)) input = typedArray(this.#Samples, input.flat());
    const isBytes = input instanceof ArrayBuffer || input instanceof Uint8Array;
    if (!isBytes && !(input instanceof this.#Samples)) {
      const given = input?.constructor?.name;
      throw new TypeError(`this socket's format takes a ${this.#Samples.name}, got ${given}`);
    }
    this.#socket.send(input);
  }

  /** Says that the input is complete. The rest of the output follows, and then the loop ends. */
  end() {
    if (!this.#isOver) this.#socket.send('{"end": true}');
  }

  /** Hangs up, without waiting for the rest of the output. */
  close() {
    this.#isOver = true;
    this.#socket.close(NORMAL_CLOSE);
    this.#wake();
  }

  async *[Symbol.asyncIterator]() {
    while (this.#output.length || !this.#isOver) {
      if (this.#output.length) yield this.#output.shift();
      else await new Promise((resolve) => (this.#wake = resolve));
    }
    if (this.#error) throw this.#error;
  }
}

/** Opens, steps and closes any number of one model's stored streams. */
class StepSocket {
  #socket;
  #waiting = new Map(); // by the message's id
  #lastId = 0;
  #error;

  constructor(socket) {
    this.#socket = socket;
    socket.onmessage = ({ data }) => {
      const { id, error, ...reply } = JSON.parse(data);
      const waiter = this.#waiting.get(id);
      this.#waiting.delete(id);
      if (error) waiter?.reject(new RnnserveError(error));
      else waiter?.resolve(reply);
    };
    socket.onclose = (event) => {
      this.#error = closed(event);
      for (const waiter of this.#waiting.values()) waiter.reject(this.#error);
      this.#waiting.clear();
    };
  }

  /** Sends any message of the step socket, and gives its reply. */
  request(message) {
    return new Promise((resolve, reject) => {
      if (this.#error) throw this.#error;
      const id = ++this.#lastId;
      this.#socket.send(toJson({ ...message, id }));
      this.#waiting.set(id, { resolve, reject });
    });
  }

  /** `fields` are an open's, such as `ttl` or `resume`. */
  async open(id = randomId(), fields = {}) {
    return new Stream(this, await this.request({ ...fields, open: id }));
  }

  /** Its streams stay open on the server. */
  close() {
    this.#socket.close(NORMAL_CLOSE);
  }
}

class Stream {
  #socket;
  #previous = Promise.resolve();

  constructor(socket, { stream, seq, epoch, version }) {
    this.#socket = socket;
    this.id = stream;
    this.seq = seq;
    this.epoch = epoch;
    this.version = version;
  }

  /** Gives the chunk's output. `fields` are a step's others, such as `end`. */
  step(x, fields = {}) {
    const chunk = JSON.parse(toJson(x)); // the caller may reuse its array while the step waits
    return this.#inOrder(async () => {
      const message = { ...fields, stream: this.id, x: chunk, seq: this.seq + 1 };
      const reply = await this.#socket.request({ ...message, epoch: this.epoch });
      this.seq = reply.seq;
      return reply.out ?? reply.y;
    });
  }

  async close() {
    await this.#inOrder(() => this.#socket.request({ close: this.id, epoch: this.epoch }));
  }

  /** Only a stream's latest step can be repeated, so each waits for the one before. */
  #inOrder(action) {
    const result = this.#previous.then(action);
    this.#previous = result.catch(() => {});
    return result;
  }
}

function pathOf(name) {
  if (/^\.*$/.test(name)) throw failure("invalid_request", `"${name}" is not a model's name`);
  return `/v1/cells/${encodeURIComponent(name)}`;
}

/** An integer array would silently turn floats within ±1 into silence, and wrap large numbers. */
function typedArray(Samples, numbers) {
  const array = Samples.from(numbers);
  if (Samples !== Float32Array && array.some((value, index) => value !== numbers[index])) {
    throw new TypeError(`this socket's format takes whole numbers that fit a ${Samples.name}`);
  }
  return array;
}

function isFile(body) {
  return body instanceof Blob || body instanceof ArrayBuffer || ArrayBuffer.isView(body);
}

/** Typed arrays become lists. */
function toJson(message) {
  return JSON.stringify(message, (_, value) => (ArrayBuffer.isView(value) ? [...value] : value));
}

function randomId() {
  const bytes = crypto.getRandomValues(new Uint8Array(12));
  return Array.from(bytes, (byte) => byte.toString(16).padStart(2, "0")).join("");
}

function failure(code, detail) {
  return new RnnserveError({ code, detail });
}

function closed({ code, reason }) {
  const detail = `the socket closed with code ${code}${reason ? `: ${reason}` : ""}`;
  return new RnnserveError({ code: "closed", detail, close_code: code });
}
