// A take's original above its result, with the controls to hear and save them.

import { button, el, fill } from "../ui/dom.js";
import { clock } from "../ui/format.js";
import { icon } from "../ui/parts.js";
import { csvFile, saveFile, wavFile } from "./files.js";
import { Player } from "./player.js";
import { Curves, Spectrogram, Waveform } from "./plots.js";

const SHORTEST_LIVE_SPAN = 10; // seconds; it doubles whenever a recording fills it

export class TakeView {
  #take;
  #plots = [];
  #lanes = [];
  #frame = null; // the drawing that has been asked for
  #isComplete = false;
  #player = new Player(() => this.refresh());
  #resizes = new ResizeObserver(() => this.refresh());
  #time = el("span.time");
  #slider = el("input", { type: "range", step: 0.1, value: 0, ariaLabel: "Position" });

  constructor(take) {
    this.#take = take;
    const { original, result } = take;
    const resultPlots = take.givesSound
      ? this.#soundPlots(result, "the result", "#5eead4")
      : [new Curves(result, "the result")];
    this.#slider.oninput = () => this.#player.seek(this.#slider.valueAsNumber);
    this.element = el(
      "section.card.take",
      this.#lane(
        "Original",
        take.title,
        original,
        this.#soundPlots(original, "the original", "#a5b4fc"),
      ),
      this.#lane("Result", resultCaption(take), result, resultPlots),
      el("div.transport", this.#slider, this.#time),
    );
    this.#resizes.observe(this.element);
  }

  /** Draws at the next frame, however often it is called before then. */
  refresh() {
    this.#frame ??= requestAnimationFrame(() => {
      this.#frame = null;
      this.#draw();
    });
  }

  /** Nothing more will come, so the tracks can be played and saved. */
  complete() {
    this.#isComplete = true;
    this.refresh();
  }

  close() {
    this.#player.close();
    this.#resizes.disconnect();
  }

  #soundPlots(track, label, color) {
    const topHertz = Math.min(track.rate, this.#take.model.descriptor.audio.rate) / 2;
    return [new Waveform(track, label, color), new Spectrogram(track, label, topHertz)];
  }

  #lane(title, caption, track, plots) {
    const name = title.toLowerCase();
    const isSound = track === this.#take.original || this.#take.givesSound;
    const play = button("", () => this.#toggle(track), ".round.primary");
    const save = button([icon("download"), isSound ? "WAV" : "CSV"], () => {
      if (isSound) saveFile(wavFile(track), `${name}.wav`);
      else saveFile(csvFile(track), `${name}.csv`);
    });
    save.ariaLabel = `Save the ${name} as ${save.textContent}`;

    const pictures = el(
      "div.pictures",
      plots.map((plot) => plot.element),
      el("div.playhead"),
    );
    pictures.onclick = (event) => {
      const box = pictures.getBoundingClientRect();
      if (this.#isComplete)
        this.#player.seek(((event.clientX - box.left) / box.width) * this.#span());
    };
    this.#plots.push(...plots);
    this.#lanes.push({ name, track, play, save });
    const text = el("div.caption", el("h2", title), el("p.muted", caption));
    return el("div.lane", el("header", isSound && play, text, save), pictures);
  }

  #toggle(track) {
    if (this.#player.track === track) this.#player.pause();
    else this.#player.play(track);
  }

  #span() {
    const { seconds } = this.#take.original;
    if (this.#take.hasEnded && seconds > 0) return seconds;
    return (
      SHORTEST_LIVE_SPAN * 2 ** Math.max(0, Math.ceil(Math.log2(seconds / SHORTEST_LIVE_SPAN)))
    );
  }

  #draw() {
    const span = this.#span();
    const { seconds } = this.#take.original;
    const position = Math.min(
      seconds,
      this.#isComplete ? this.#player.position : this.#take.result.seconds,
    );
    for (const plot of this.#plots) plot.draw(span);
    for (const lane of this.#lanes) this.#updateButtons(lane);
    this.element.style.setProperty("--position", position / span);
    Object.assign(this.#slider, { max: span, value: position, disabled: !this.#isComplete });
    this.#time.textContent = `${clock(position)} / ${clock(seconds)}`;
    if (this.#player.track) this.refresh();
  }

  #updateButtons({ name, track, play, save }) {
    const isPlaying = this.#player.track === track;
    const label = `${isPlaying ? "Pause" : "Play"} the ${name}`;
    if (play.ariaLabel !== label) fill(play, icon(isPlaying ? "pause" : "play"));
    play.ariaLabel = label;
    play.disabled = !this.#isComplete || track.seconds === 0;
    save.disabled = play.disabled;
  }
}

function resultCaption({ model, givesSound, result }) {
  if (givesSound) return `through ${model.name}`;
  const what = result.width === 1 ? "value" : `${result.width} values`;
  return `${model.name}’s ${what} for every ${Math.round(1000 / result.rate)} ms`;
}
