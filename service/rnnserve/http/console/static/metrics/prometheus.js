// Reads /metrics.

const SAMPLE = /^rnnserve_(\w+)(?:\{(.*)\})? (\S+)$/gm;
const LABEL = /(\w+)="([^"]*)"/g; // no label of ours has a quote in it

// The routes that probes, scrapers and this console call by themselves. They are no traffic.
const HOUSEKEEPING = new Set([
  "console",
  "docs",
  "list_cells",
  "list_streams",
  "live",
  "metrics",
  "module",
  "openapi",
  "ready",
  "server_live",
  "server_ready",
  "show_cell",
  "show_live",
  "status",
]);

/** The key of the whole server's totals. No model's name has a space. */
export const ALL = "All models";

/** `latency` maps a bound in seconds to the count of the requests that took at most that long. */
export function emptyTotals() {
  return { requests: 0, errors: 0, steps: 0, streams: 0, latency: new Map(), failures: [] };
}

/** Gives the totals of each model by its name, and their sum under ALL. */
export function parseMetrics(text) {
  const totals = new Map([[ALL, emptyTotals()]]);
  for (const [, metric, labelText = "", value] of text.matchAll(SAMPLE)) {
    const pairs = Array.from(labelText.matchAll(LABEL), (match) => match.slice(1));
    const labels = Object.fromEntries(pairs);
    add(totals.get(ALL), metric, labels, Number(value));
    if (!labels.cell) continue;
    if (!totals.has(labels.cell)) totals.set(labels.cell, emptyTotals());
    add(totals.get(labels.cell), metric, labels, Number(value));
  }
  return totals;
}

function add(totals, metric, { cell, route, status, le }, value) {
  if (metric === "requests_total" && !HOUSEKEEPING.has(route)) {
    totals.requests += value;
    if (Number(status) >= 400) {
      totals.errors += value;
      totals.failures.push({ cell, route, status, count: value });
    }
  } else if (metric === "request_duration_seconds_bucket" && cell) {
    // Only the routes that run a model have a cell here.
    const bound = le === "+Inf" ? Infinity : Number(le);
    totals.latency.set(bound, (totals.latency.get(bound) ?? 0) + value);
  } else if (metric === "batch_size_sum") {
    totals.steps += value;
  } else if (metric === "streams" || metric === "live_streams") {
    totals.streams += value;
  }
}

/** Of the requests between two readings, interpolated as Prometheus does. NaN if there is none. */
export function quantile(share, before, after) {
  const countUpTo = (bound) => (after.get(bound) ?? 0) - (before.get(bound) ?? 0);
  const rank = share * countUpTo(Infinity);
  if (rank <= 0) return NaN;
  let lower = 0;
  for (const upper of after.keys()) {
    if (upper === Infinity) break;
    if (countUpTo(upper) >= rank) {
      const within = (rank - countUpTo(lower)) / (countUpTo(upper) - countUpTo(lower));
      return lower + within * (upper - lower);
    }
    lower = upper;
  }
  return lower;
}
