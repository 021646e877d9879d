// The levels of a sound's frequencies at one moment.

export class Spectrum {
  #window;
  #cosines;
  #sines;
  #reversed;
  #real;
  #imaginary;

  /** `size` is the samples in a window, and a power of two. */
  constructor(size) {
    const angles = Float64Array.from({ length: size }, (_, i) => (2 * Math.PI * i) / size);
    this.size = size;
    this.#cosines = angles.map(Math.cos);
    this.#sines = angles.map(Math.sin);
    // Hann's, scaled so that a sine at full scale has a level of 0 dB.
    this.#window = this.#cosines.map((cosine) => (2 * (1 - cosine)) / size);
    this.#real = new Float64Array(size);
    this.#imaginary = new Float64Array(size);
    this.#reversed = new Uint32Array(size); // each index with its bits in reverse order
    for (let i = 1; i < size; i++) {
      this.#reversed[i] = (this.#reversed[i >> 1] >> 1) | (i & 1 ? size >> 1 : 0);
    }
  }

  /** Analyses the window around the sample `center`. Beyond the sound's ends there is silence. */
  analyse(samples, center) {
    const start = center - this.size / 2;
    for (let i = 0; i < this.size; i++) {
      this.#real[this.#reversed[i]] = (samples[start + i] ?? 0) * this.#window[i];
    }
    this.#imaginary.fill(0);
    this.#transform();
  }

  decibels(bin) {
    return 10 * Math.log10(this.#real[bin] ** 2 + this.#imaginary[bin] ** 2);
  }

  /** A radix-2 FFT in place, of input that is in bit-reversed order. */
  #transform() {
    const real = this.#real;
    const imaginary = this.#imaginary;
    for (let half = 1; half < this.size; half *= 2) {
      for (let k = 0; k < half; k++) {
        const cosine = this.#cosines[(k * this.size) / (2 * half)];
        const sine = this.#sines[(k * this.size) / (2 * half)];
        for (let even = k; even < this.size; even += 2 * half) {
          const odd = even + half;
          const turnedReal = real[odd] * cosine + imaginary[odd] * sine;
          const turnedImaginary = imaginary[odd] * cosine - real[odd] * sine;
          real[odd] = real[even] - turnedReal;
          imaginary[odd] = imaginary[even] - turnedImaginary;
          real[even] += turnedReal;
          imaginary[even] += turnedImaginary;
        }
      }
    }
  }
}
