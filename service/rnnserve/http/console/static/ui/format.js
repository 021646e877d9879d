// Numbers, times and versions as people read them.

const NONE = "–";
const COMPACT = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const RELATIVE = new Intl.RelativeTimeFormat("en");
const UNITS = Object.entries({ day: 86400, hour: 3600, minute: 60 });

export function number(value) {
  return Number.isFinite(value) ? COMPACT.format(value) : NONE;
}

export function duration(seconds) {
  if (!Number.isFinite(seconds)) return NONE;
  return seconds < 1 ? `${number(seconds * 1000)} ms` : `${number(seconds)} s`;
}

export function bytes(count) {
  return count < 1e6 ? `${number(count / 1e3)} kB` : `${number(count / 1e6)} MB`;
}

/** As a player shows it: 1:05.3. */
export function clock(seconds) {
  const tenths = Math.round(seconds * 10);
  return `${Math.floor(tenths / 600)}:${((tenths % 600) / 10).toFixed(1).padStart(4, "0")}`;
}

/** "in 3 hours", of a time in seconds since 1970. */
export function fromNow(time) {
  const seconds = time - Date.now() / 1000;
  const [unit, size] = UNITS.find(([, size]) => Math.abs(seconds) >= size) ?? ["second", 1];
  return RELATIVE.format(Math.round(seconds / size), unit);
}

export function shortVersion(version) {
  return version.slice(0, 12);
}
