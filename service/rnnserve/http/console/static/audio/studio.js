// Sends the microphone or a file through a model, one take at a time.

import { button, el, fill } from "../ui/dom.js";
import { duration, number } from "../ui/format.js";
import { givesSound } from "../ui/models.js";
import { ErrorLine, icon } from "../ui/parts.js";
import { MAX_SECONDS, readSound } from "./files.js";
import { openMicrophone } from "./microphone.js";
import { Monitor } from "./monitor.js";
import { TakeView } from "./take-view.js";
import { Take } from "./take.js";

export class Studio {
  #model;
  #take = null; // the one that is shown
  #microphone = null; // while it records
  #attempt = new AbortController(); // aborted when the next one begins
  #view = null;
  #errors = new ErrorLine();
  #status = el("p.muted", { role: "status" });
  #listens = el("input", { type: "checkbox" });
  #listensLabel = el("label.check", this.#listens, "Listen live, with headphones");
  #stage = el("div", placeholder());
  #recordButton = button(
    "",
    () => (this.#microphone ? this.#stopRecording() : this.#record()),
    ".primary",
  );

  constructor(model) {
    this.useModel(model);
    const picker = el("input", { type: "file", accept: "audio/*,.wav,.flac", hidden: true });
    picker.onchange = () => {
      if (picker.files.length) this.openFile(picker.files[0]);
      picker.value = ""; // so that the same file can be chosen again
    };
    const openButton = button([icon("upload"), "Open a file"], () => picker.click());
    const toolbar = el(
      "div.actions.toolbar",
      this.#recordButton,
      openButton,
      picker,
      this.#listensLabel,
      this.#status,
    );
    this.elements = [toolbar, this.#errors.element, this.#stage];
    this.#setMicrophone(null);
  }

  openFile(file) {
    this.#begin(`Reading ${file.name}…`, async (signal) => {
      const { rate } = this.#model.descriptor.audio;
      await this.#sendWhole(file.name, await readSound(file, rate), rate, signal);
    });
  }

  /** The sound that is shown goes through the new model too. */
  useModel(model) {
    this.#model = model;
    this.#listensLabel.hidden = !givesSound(model);
    if (!this.#take?.original.seconds) return;
    const { title, original } = this.#take;
    this.#begin("Connecting…", (signal) =>
      this.#sendWhole(title, original.values, original.rate, signal),
    );
  }

  close() {
    this.#attempt.abort();
    this.#view?.close();
  }

  /** Stops whatever is under way, and runs `action` in its place. */
  async #begin(status, action) {
    this.#attempt.abort();
    this.#attempt = new AbortController();
    const { signal } = this.#attempt;
    this.#setMicrophone(null);
    this.#errors.clear();
    fill(this.#status, status);
    try {
      await action(signal);
    } catch (error) {
      if (signal.aborted) return;
      this.#attempt.abort();
      this.#setMicrophone(null);
      this.#errors.show(error);
      fill(this.#status);
    }
  }

  async #sendWhole(title, samples, rate, signal) {
    const take = await this.#openTake(title, rate, signal);
    const startedAt = performance.now();
    fill(this.#status, "Running…");
    take.send(samples);
    take.end();
    await this.#receive(take, signal);
    const seconds = (performance.now() - startedAt) / 1000;
    const speed = number(Math.round((10 * take.original.seconds) / seconds) / 10);
    fill(this.#status, `Done in ${duration(seconds)}, ${speed} times as fast as it plays.`);
  }

  #record() {
    this.#begin("Waiting for the microphone…", async (signal) => {
      const microphone = closedBy(signal, await openMicrophone());
      const take = await this.#openTake("from the microphone", microphone.rate, signal);
      const onPacket = (samples) => {
        take.send(samples);
        if (take.original.seconds >= MAX_SECONDS) this.#stopRecording();
      };
      microphone.listen(onPacket, () => this.#stopRecording());
      this.#setMicrophone(microphone);
      fill(this.#status, "Recording. Say something, and then stop to listen.");
      const monitor = take.givesSound && closedBy(signal, new Monitor(microphone.rate));
      await this.#receive(take, signal, (samples) => {
        if (monitor && this.#listens.checked) monitor.play(samples);
      });
      fill(this.#status, "Done. Press play to listen.");
    });
  }

  #stopRecording() {
    this.#microphone.close();
    this.#setMicrophone(null);
    this.#take.end();
  }

  async #openTake(title, rate, signal) {
    signal.throwIfAborted();
    this.#take = closedBy(signal, await Take.open(this.#model, title, rate));
    this.#view?.close();
    this.#view = new TakeView(this.#take);
    fill(this.#stage, this.#view.element);
    return this.#take;
  }

  /** What has come can be heard and saved even if the socket fails. */
  async #receive(take, signal, onOutput) {
    const view = this.#view;
    try {
      await take.receive((values) => {
        view.refresh();
        onOutput?.(values);
      });
    } finally {
      view.complete();
    }
    signal.throwIfAborted();
  }

  #setMicrophone(microphone) {
    this.#microphone = microphone;
    this.#recordButton.classList.toggle("recording", microphone !== null);
    fill(this.#recordButton, microphone ? [icon("stop"), "Stop"] : [icon("microphone"), "Record"]);
  }
}

/** Closes `resource` when the signal is aborted. If it has been already, this throws too. */
function closedBy(signal, resource) {
  if (signal.aborted) resource.close();
  signal.throwIfAborted();
  signal.addEventListener("abort", () => resource.close());
  return resource;
}

function placeholder() {
  return el(
    "section.card.empty.drop",
    icon("microphone"),
    el("h2", "Record yourself, or drop a sound file here"),
    el("p.muted", "WAV, FLAC or MP3. The sound goes to this server only, which does not store it."),
  );
}
