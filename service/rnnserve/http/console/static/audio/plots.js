// Pictures of a track, with time from left to right. They are dark in both themes.

import { el } from "../ui/dom.js";
import { number } from "../ui/format.js";
import { Spectrum } from "./spectrum.js";

const WINDOW_SECONDS = 0.032;
const QUIETEST_DB = -90;
const LOUDEST_DB = -25;
const HEAT = ["#0d0b1e", "#2c1a68", "#76258a", "#cf3f6f", "#fb8d4f", "#fdf3b8"];
const LINE_COLORS = ["#5eead4", "#fbbf24", "#f472b6", "#93c5fd"];

/** A canvas with `draw(span)`, where `span` is the seconds that its width stands for. */
class Plot {
  #drawnFor = "";
  #drawnColumns = 0;

  constructor(track, style, label) {
    this.track = track;
    this.canvas = el("canvas", { role: "img", ariaLabel: label });
    this.context = this.canvas.getContext("2d");
    this.marks = el("div.marks", { ariaHidden: "true" });
    this.element = el(`div.picture${style}`, this.canvas, this.marks);
  }

  /** Draws only the columns that are new, unless the size or the span has changed. */
  draw(span) {
    const width = Math.round(this.canvas.clientWidth * devicePixelRatio);
    const height = Math.round(this.canvas.clientHeight * devicePixelRatio);
    if (!width || !height) return;
    const view = `${width} ${height} ${span}`;
    if (view !== this.#drawnFor) {
      Object.assign(this.canvas, { width, height }); // which clears it
      this.#drawnFor = view;
      this.#drawnColumns = 0;
    }
    const columns = Math.min(width, Math.ceil((this.track.seconds / span) * width));
    // The last few columns were drawn before all of their samples had come.
    const first = Math.max(0, this.#drawnColumns - Math.ceil((WINDOW_SECONDS / span) * width));
    if (columns > first) this.drawColumns(first, columns, (span * this.track.rate) / width);
    this.#drawnColumns = columns;
  }

  /** Labels of the vertical axis, from the top down. */
  mark(...labels) {
    this.marks.replaceChildren(...labels.map((label) => el("span", label)));
  }
}

export class Waveform extends Plot {
  #color;

  constructor(track, label, color) {
    super(track, ".waveform", `Waveform of ${label}`);
    this.#color = color;
  }

  drawColumns(first, end, samplesPerColumn) {
    const { values } = this.track;
    const middle = this.canvas.height / 2;
    // The square root lets quiet noise show beside loud speech.
    const rise = (sample) => Math.sqrt(Math.abs(sample)) * middle;
    this.context.clearRect(first, 0, end - first, this.canvas.height);
    this.context.fillStyle = this.#color;
    for (let x = first; x < end; x++) {
      let low = 0;
      let high = 0;
      for (const sample of values.subarray(x * samplesPerColumn, (x + 1) * samplesPerColumn + 1)) {
        low = Math.min(low, sample);
        high = Math.max(high, sample);
      }
      this.context.fillRect(x, middle - rise(high), 1, Math.max(1, rise(high) + rise(low)));
    }
  }
}

export class Spectrogram extends Plot {
  static #palette = palette(HEAT);
  #spectrum;
  #topBin;

  /** It shows the frequencies up to `topHertz`. */
  constructor(track, label, topHertz) {
    super(track, ".spectrogram", `Spectrogram of ${label}`);
    this.#spectrum = new Spectrum(2 ** Math.round(Math.log2(WINDOW_SECONDS * track.rate)));
    this.#topBin = (topHertz / track.rate) * this.#spectrum.size;
    this.mark(`${number(topHertz / 1000)} kHz`, `${number(topHertz / 2000)} kHz`, "0");
  }

  drawColumns(first, end, samplesPerColumn) {
    const { height } = this.canvas;
    const image = new ImageData(end - first, height);
    const pixels = new Uint32Array(image.data.buffer);
    const colors = Spectrogram.#palette;
    for (let x = first; x < end; x++) {
      this.#spectrum.analyse(this.track.values, Math.round((x + 0.5) * samplesPerColumn));
      for (let y = 0; y < height; y++) {
        const decibels = this.#spectrum.decibels(Math.round((1 - y / height) * this.#topBin));
        const heat = Math.min(
          1,
          Math.max(0, (decibels - QUIETEST_DB) / (LOUDEST_DB - QUIETEST_DB)),
        );
        pixels[y * image.width + x - first] = colors[Math.round(heat * (colors.length - 1))];
      }
    }
    this.context.putImageData(image, first, 0);
  }
}

/** A line for each of a row's first few values. The axis holds 0 to 1, and grows if it must. */
export class Curves extends Plot {
  constructor(track, label) {
    super(track, ".curves", `Plot of ${label}`);
  }

  /** All is drawn again, since new values may change the axis. */
  drawColumns(first, end, rowsPerColumn) {
    const { values, width } = this.track;
    const { context, canvas } = this;
    const low = values.reduce((a, b) => Math.min(a, b), 0);
    const high = values.reduce((a, b) => Math.max(a, b), 1);
    const margin = 12 * devicePixelRatio; // so that a line at either end meets its label
    const heightOf = (value) =>
      margin + ((high - value) / (high - low)) * (canvas.height - 2 * margin);
    this.mark(number(high), number((low + high) / 2), number(low));

    context.clearRect(0, 0, canvas.width, canvas.height);
    context.fillStyle = "#ffffff24";
    for (const value of [low, (low + high) / 2, high])
      context.fillRect(0, heightOf(value), canvas.width, 1);

    context.lineWidth = 2 * devicePixelRatio;
    context.lineJoin = "round";
    LINE_COLORS.slice(0, width).forEach((color, column) => {
      const rows = values.length / width;
      context.beginPath();
      for (let row = 0; row < rows; row++) {
        context.lineTo((row + 0.5) / rowsPerColumn, heightOf(values[row * width + column]));
      }
      context.strokeStyle = color;
      context.stroke();
      context.lineTo((rows - 0.5) / rowsPerColumn, heightOf(0));
      context.lineTo(0.5 / rowsPerColumn, heightOf(0));
      context.fillStyle = `${color}30`;
      context.fill();
    });
  }
}

/** 256 pixels that blend from each of the colors to the next. */
function palette(colors) {
  const context = new OffscreenCanvas(256, 1).getContext("2d");
  const gradient = context.createLinearGradient(0, 0, 256, 0);
  colors.forEach((color, index) => gradient.addColorStop(index / (colors.length - 1), color));
  context.fillStyle = gradient;
  context.fillRect(0, 0, 256, 1);
  return new Uint32Array(context.getImageData(0, 0, 256, 1).data.buffer);
}
