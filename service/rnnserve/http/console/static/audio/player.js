// Plays one track at a time. The position is shared, so switching tracks compares them.

export class Player {
  #context = null;
  #source = null;
  #buffers = new Map(); // by track, so that a seek copies nothing
  #offset = 0; // the position when it last started or paused
  #startedAt = 0; // by the context's clock
  #onChange;
  track = null; // the one that is playing

  constructor(onChange) {
    this.#onChange = onChange;
  }

  /** In seconds. */
  get position() {
    return this.#offset + (this.track ? this.#context.currentTime - this.#startedAt : 0);
  }

  play(track) {
    this.pause();
    this.#context ??= new AudioContext(); // only a click may start one
    if (this.#offset >= track.seconds) this.#offset = 0;

    if (!this.#buffers.has(track)) this.#buffers.set(track, bufferOf(track.values, track.rate));
    this.#source = new AudioBufferSourceNode(this.#context, { buffer: this.#buffers.get(track) });
    this.#source.connect(this.#context.destination);
    this.#source.onended = () => this.rewind();
    this.#source.start(0, this.#offset);
    this.#startedAt = this.#context.currentTime;
    this.track = track;
    this.#onChange();
  }

  pause() {
    if (!this.track) return;
    this.#offset = this.position;
    this.track = null;
    this.#source.onended = null;
    this.#source.stop();
    this.#onChange();
  }

  seek(seconds) {
    const { track } = this;
    this.pause();
    this.#offset = seconds;
    if (track && seconds < track.seconds) this.play(track);
    this.#onChange();
  }

  rewind() {
    this.pause();
    this.seek(0);
  }

  close() {
    this.pause();
    this.#context?.close();
  }
}

export function bufferOf(samples, sampleRate) {
  const buffer = new AudioBuffer({ length: samples.length, sampleRate });
  buffer.copyToChannel(samples, 0);
  return buffer;
}
