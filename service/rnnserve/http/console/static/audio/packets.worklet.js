// Runs on the browser's audio thread, and posts the microphone's samples in packets of 20 ms.

class Packets extends AudioWorkletProcessor {
  #packet = new Float32Array(Math.round(sampleRate / 50));
  #length = 0;

  process([[samples = []]]) {
    for (const sample of samples) {
      this.#packet[this.#length++] = sample;
      if (this.#length === this.#packet.length) {
        this.port.postMessage(this.#packet);
        this.#length = 0;
      }
    }
    return true;
  }
}

registerProcessor("packets", Packets);
