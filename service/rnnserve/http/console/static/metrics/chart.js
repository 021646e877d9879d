// A card with a figure's latest value and its recent course.

import { el, fill, svg } from "../ui/dom.js";

const SIZE = 100; // of the drawing, both ways; it is stretched to fit
const SPANS = [30, 60, 120, 300]; // in seconds; the shortest that holds all the points is shown

export class Chart {
  #lines;
  #format;
  #points = [];
  #pointer = null; // where the pointer is over the plot, from 0 to 1
  #values = el("div.values");
  #start = el("span");
  #scale = el("div.scale", { ariaHidden: "true" });
  #drawing = svg("svg", {
    viewBox: `0 0 ${SIZE} ${SIZE}`,
    preserveAspectRatio: "none",
    "aria-hidden": "true",
  });

  /** Each of `lines` has the `key` of its values, a `color`, and a `label` if it needs one. */
  constructor(title, format, lines) {
    this.#lines = lines;
    this.#format = format;
    this.#drawing.onpointermove = (event) => {
      const box = this.#drawing.getBoundingClientRect();
      this.#pointAt((event.clientX - box.left) / box.width);
    };
    this.#drawing.onpointerleave = () => this.#pointAt(null);
    const span = el("div.span", this.#start, el("span", "now"));
    const plot = el("div.plot", this.#scale, this.#drawing, span);
    this.element = el(
      "section.card.chart",
      { ariaLabel: title },
      el("h2", title),
      this.#values,
      plot,
    );
  }

  /** Each point has a `time` and the lines' values, where they are known. */
  update(points) {
    const now = points.at(-1)?.time;
    const age = points.length ? now - points[0].time : 0;
    const span = SPANS.find((seconds) => seconds >= age) ?? age;
    this.#start.textContent = span < 60 ? `${span} s ago` : `${Math.round(span / 60)} min ago`;
    this.#points = points.map((point) => ({
      ...point,
      x: 1 - (now - point.time) / span,
    }));
    this.#draw();
  }

  #pointAt(x) {
    this.#pointer = x;
    this.#draw();
  }

  #draw() {
    const values = this.#lines.flatMap(({ key }) => this.#points.map((point) => point[key]));
    const top = roundUp(Math.max(0, ...values.filter(Number.isFinite)));
    const shown = this.#points.find(({ x }) => x >= (this.#pointer ?? 1)) ?? {};
    const grid = `M0 0H${SIZE}M0 ${SIZE / 2}H${SIZE}M0 ${SIZE}H${SIZE}`;
    const isPointedAt = this.#pointer !== null && "x" in shown;
    fill(
      this.#drawing,
      svg("path", { class: "grid", d: grid }),
      this.#lines.map((line) => this.#paths(line, top)),
      isPointedAt && svg("path", { class: "cursor", d: `M${shown.x * SIZE} 0V${SIZE}` }),
    );
    fill(
      this.#scale,
      [top, top / 2, 0].map((value) => el("span", this.#format(value))),
    );
    fill(
      this.#values,
      this.#lines.map(({ key, label, color }) =>
        el("div", el("strong", this.#format(shown[key])), label && el(`span.key.${color}`, label)),
      ),
    );
  }

  /** A line and the area under it, with gaps where a value is unknown. */
  #paths({ key, color }, top) {
    const runs = [[]];
    for (const point of this.#points) {
      if (Number.isFinite(point[key]))
        runs.at(-1).push([point.x * SIZE, (1 - point[key] / top) * SIZE]);
      else runs.push([]);
    }
    return runs
      .filter((run) => run.length)
      .map((run) => {
        const line = `M${run.join("L")}h0`; // h0 makes a lone point a dot
        const area = `${line}V${SIZE}H${run[0][0]}z`;
        return svg(
          "g",
          { class: color },
          svg("path", { class: "area", d: area }),
          svg("path", { class: "line", d: line }),
        );
      });
  }
}

/** The least round number that is no smaller. Its half is round too. */
function roundUp(value) {
  if (value === 0) return 1;
  const unit = 10 ** Math.floor(Math.log10(value));
  return unit * ([1, 2, 4, 6, 8].find((step) => step * unit >= value) ?? 10);
}
