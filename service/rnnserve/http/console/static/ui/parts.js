// The parts that pages are made of.

import { el, fill, svg } from "./dom.js";

const ICONS = {
  download: "M12 4v11m-4.5-4.5L12 15l4.5-4.5M5 20h14",
  microphone: "M9 6a3 3 0 0 1 6 0v5a3 3 0 0 1-6 0zM5.5 11a6.5 6.5 0 0 0 13 0M12 17.5V21",
  pause: "M8.5 5v14M15.5 5v14",
  play: "M7.5 5v14L19 12z",
  stop: "M6.5 6.5h11v11h-11z",
  upload: "M12 15V4M7.5 8.5L12 4l4.5 4.5M5 20h14",
};

export function icon(name) {
  const attributes = { class: "icon", viewBox: "0 0 24 24", "aria-hidden": "true" };
  return svg("svg", attributes, svg("path", { d: ICONS[name] }));
}

export function heading(title, subtitle, ...actions) {
  const text = el("div", el("h1", title), el("p.muted", subtitle));
  return el("div.heading", text, el("div.actions", actions));
}

export function card(title, ...content) {
  return el("section.card", el("h2", title), content);
}

export function emptyState(title, text, ...rest) {
  return el("section.card.empty", el("h2", title), el("p.muted", text), rest);
}

export function badge(text, style = "") {
  return el(`span.badge${style}`, text);
}

export function field(label, control, hint) {
  const labelled = el("label", el("span", label), control);
  return el("div.field", labelled, hint && el("small.muted", hint));
}

/** On a narrow screen each row becomes a block, whose cells carry their column's name. */
export function table(columns, rows) {
  const cell = (content, index) => {
    const element = el("td", el("div", content));
    element.dataset.column = columns[index];
    return element;
  };
  return el(
    "table",
    el(
      "thead",
      el(
        "tr",
        columns.map((name) => el("th", { scope: "col" }, name)),
      ),
    ),
    el(
      "tbody",
      rows.map((row) => el("tr", row.map(cell))),
    ),
  );
}

/** A place for an error's message. It takes no room while it is empty. */
export class ErrorLine {
  element = el("p.notice.error", { role: "alert" });

  show(error) {
    // A screen reader would announce the same text again.
    if (this.element.textContent !== error.message) fill(this.element, error.message);
  }

  clear() {
    fill(this.element);
  }

  /** Runs `action`, and shows what it throws. */
  async guard(action) {
    this.clear();
    try {
      await action();
    } catch (error) {
      this.show(error);
    }
  }
}
