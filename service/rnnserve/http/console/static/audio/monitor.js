// Plays a result while it arrives.

import { bufferOf } from "./player.js";

// Packets come unevenly, so playing begins this long after the first.
const SLACK_SECONDS = 0.12;
// A burst after a stall would otherwise delay all that follows.
const LONGEST_DELAY_SECONDS = 0.6;

export class Monitor {
  #context;
  #nextStart = 0; // by the context's clock

  /** It runs at the sound's own rate, so that packets join without clicks. */
  constructor(rate) {
    this.#context = new AudioContext({ sampleRate: rate });
  }

  play(samples) {
    const { currentTime, sampleRate, destination } = this.#context;
    if (!samples.length || this.#nextStart > currentTime + LONGEST_DELAY_SECONDS) return;
    if (this.#nextStart <= currentTime) {
      this.#nextStart = Math.round((currentTime + SLACK_SECONDS) * sampleRate) / sampleRate;
    }
    const buffer = bufferOf(samples, sampleRate);
    const source = new AudioBufferSourceNode(this.#context, { buffer });
    source.connect(destination);
    source.start(this.#nextStart);
    this.#nextStart += buffer.duration;
  }

  close() {
    this.#context.close();
  }
}
