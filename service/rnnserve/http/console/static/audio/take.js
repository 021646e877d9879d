// One sound on its way through one model, over a live socket.

import { client } from "../server.js";
import { givesSound } from "../ui/models.js";
import { Track } from "./track.js";

const PACKET_SECONDS = 0.25; // a file is cut this small, so that its result comes bit by bit

export class Take {
  #socket;
  hasEnded = false; // all of the original has been sent

  /** `title` says where the sound comes from, and `rate` is its samples in a second. */
  static async open(model, title, rate) {
    return new Take(model, title, rate, await client.live(model.name, { rate }));
  }

  constructor(model, title, rate, socket) {
    const { info } = socket;
    this.#socket = socket;
    this.model = model;
    this.title = title;
    this.givesSound = givesSound(model);
    this.original = new Track(rate);
    this.result = this.givesSound
      ? new Track(rate)
      : new Track(info.rate / info.hop, info.output_size);
  }

  /** Fills `result`. It returns when that is whole, or when the take is closed. */
  async receive(onOutput) {
    for await (const values of this.#socket) {
      this.result.append(values);
      onOutput(values);
    }
  }

  send(samples) {
    this.original.append(samples);
    const size = Math.round(PACKET_SECONDS * this.original.rate);
    for (let start = 0; start < samples.length; start += size) {
      this.#socket.send(samples.subarray(start, start + size));
    }
  }

  end() {
    if (!this.hasEnded) this.#socket.end();
    this.hasEnded = true;
  }

  close() {
    this.#socket.close();
  }
}
