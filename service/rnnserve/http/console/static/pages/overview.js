// Live rates, latency and errors.

import { Chart } from "../metrics/chart.js";
import { metrics } from "../metrics/history.js";
import { ALL } from "../metrics/prometheus.js";
import { client } from "../server.js";
import { el, fill, link, select } from "../ui/dom.js";
import { duration, number } from "../ui/format.js";
import { isAudio } from "../ui/models.js";
import { ErrorLine, badge, card, field, heading, icon, table } from "../ui/parts.js";
import { noModels } from "./models.js";

const LISTED_FAILURES = 10;

export async function overviewPage({ signal }) {
  const models = await client.models();
  const errors = new ErrorLine();
  const failures = el("div");
  const charts = [
    new Chart("Requests a second", number, [{ key: "requests", color: "first" }]),
    new Chart("Latency", duration, [
      { key: "p99", label: "p99", color: "second" },
      { key: "median", label: "median", color: "first" },
    ]),
    new Chart("Errors a second", number, [{ key: "errors", color: "bad" }]),
    new Chart("Stream steps a second", number, [{ key: "steps", color: "first" }]),
    new Chart("Open streams", number, [{ key: "streams", color: "first" }]),
  ];
  const chosen = select([ALL, ...models.map(({ name }) => name)], ALL, update);

  function update() {
    if (metrics.error)
      errors.show({ message: `The figures have stopped: ${metrics.error.message}` });
    else errors.clear();
    const points = metrics.points.map(({ time, rates }) => ({ time, ...rates.get(chosen.value) }));
    for (const chart of charts) chart.update(points);
    fill(failures, failureTable(metrics.totals?.get(chosen.value)?.failures ?? []));
  }

  metrics.addEventListener("change", update, { signal });
  update();
  return [
    heading("Overview", "What this server is doing right now.", field("Show", chosen)),
    errors.element,
    models.length ? audioInvitation(models.find(isAudio)) : noModels(),
    el(
      "div.charts",
      charts.map((chart) => chart.element),
    ),
    card("Errors since the start", failures),
  ];
}

function audioInvitation(model) {
  if (!model) return null;
  const text = el(
    "div",
    el("h2", `Hear what ${model.name} does`),
    el("p.muted", "Speak into your microphone, or drop a recording."),
  );
  const label = [icon("microphone"), "Try it"];
  return el(
    "section.card.invitation",
    text,
    link(`#/audio/${model.name}`, label, ".button.primary"),
  );
}

function failureTable(failures) {
  if (!failures.length) return el("p.muted", "No request has failed.");
  const worst = failures.toSorted((a, b) => b.count - a.count).slice(0, LISTED_FAILURES);
  const rows = worst.map(({ cell, route, status, count }) => [
    badge(status, status >= 500 ? ".bad" : ""),
    el("code", route),
    cell || "–",
    count.toLocaleString("en"),
  ]);
  return table(["Status", "Route", "Model", "Requests"], rows);
}
