// Reads /metrics for as long as the console is open, and keeps the latest rates.

import { client, session } from "../server.js";
import { ALL, emptyTotals, parseMetrics, quantile } from "./prometheus.js";

const WINDOW_SECONDS = 300;
const PERIOD_MS = 2000;

/**
 * `points` has an entry for each reading: its `time`, and the rates since the one before, by
 * model. `totals` is the latest reading, or `error` says why it failed. Each reading fires "change".
 */
export const metrics = Object.assign(new EventTarget(), { points: [], totals: null, error: null });

export async function watchMetrics() {
  let before = null;
  for (;;) {
    before = session && !document.hidden ? await read(before) : null;
    await new Promise((resolve) => setTimeout(resolve, PERIOD_MS));
  }
}

async function read(before) {
  let reading = null;
  try {
    const totals = parseMetrics(await client.request("GET", "/metrics"));
    reading = { time: Date.now() / 1000, totals };
    metrics.totals = totals;
    metrics.error = null;
    const recent = metrics.points.filter(({ time }) => time >= reading.time - WINDOW_SECONDS);
    metrics.points = [...recent, { time: reading.time, rates: ratesBetween(before, reading) }];
  } catch (error) {
    metrics.error = error;
  }
  metrics.dispatchEvent(new Event("change"));
  return reading;
}

function ratesBetween(before, after) {
  const rates = new Map();
  const hasRestarted = before?.totals.get(ALL).requests > after.totals.get(ALL).requests;
  for (const [name, now] of after.totals) {
    if (!before || hasRestarted) {
      rates.set(name, { streams: now.streams });
      continue;
    }
    const then = before.totals.get(name) ?? emptyTotals();
    const perSecond = (counter) => (now[counter] - then[counter]) / (after.time - before.time);
    rates.set(name, {
      requests: perSecond("requests"),
      errors: perSecond("errors"),
      steps: perSecond("steps"),
      streams: now.streams,
      median: quantile(0.5, then.latency, now.latency),
      p99: quantile(0.99, then.latency, now.latency),
    });
  }
  return rates;
}
