// Values over time, which grow while they arrive.

export class Track {
  #buffer = new Float32Array(1 << 16);
  #length = 0;

  /** `rate` is the rows in a second, and `width` the values in a row. Sound has one. */
  constructor(rate, width = 1) {
    this.rate = rate;
    this.width = width;
  }

  get values() {
    return this.#buffer.subarray(0, this.#length);
  }

  get seconds() {
    return this.#length / this.width / this.rate;
  }

  append(values) {
    const length = this.#length + values.length;
    if (length > this.#buffer.length) {
      const larger = new Float32Array(Math.max(length, 2 * this.#buffer.length));
      larger.set(this.values);
      this.#buffer = larger;
    }
    this.#buffer.set(values, this.#length);
    this.#length = length;
  }
}
