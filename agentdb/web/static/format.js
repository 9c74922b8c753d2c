// Numbers and times as text. Times are shown and typed in the browser's own zone.

export const ZONE = Intl.DateTimeFormat().resolvedOptions().timeZone;

const isMissing = (value) => value === null || value === undefined;

/** @param {number | null | undefined} number */
export const count = (number) => (isMissing(number) ? "unknown" : Number(number).toLocaleString("en"));

/**
 * @param {number} number
 * @param {string} one
 */
export const counted = (number, one, many = `${one}s`) => `${count(number)} ${number === 1 ? one : many}`;

export const score = (value) => (isMissing(value) ? "" : Number(value).toFixed(2));

export function dollars(cost, isEstimated = false) {
  if (isMissing(cost)) return "unknown";
  return cost === 0 ? "$0" : `${isEstimated ? "about " : ""}$${cost.toFixed(cost >= 0.0001 ? 4 : 6)}`;
}

export const dollarsSpent = (sums) => dollars(sums.cost_usd, sums.estimated_cost_usd > 0);

export function duration(ms) {
  if (isMissing(ms)) return "";
  return ms < 1000 ? `${Math.round(ms)} ms` : `${(ms / 1000).toFixed(ms < 10000 ? 2 : 1)} s`;
}

/** @param {string | number | Date | null} time */
export function clock(time) {
  const date = new Date(time ?? Number.NaN);
  if (Number.isNaN(date.getTime())) return String(time ?? "");
  const shifted = new Date(date.getTime() - date.getTimezoneOffset() * 60_000);
  return shifted.toISOString().slice(0, 19).replace("T", " ");
}

export const dayOf = (time) => clock(time).slice(0, 10);

/** @param {Date} date */
export const midnight = (date, daysLater = 0) =>
  new Date(date.getFullYear(), date.getMonth(), date.getDate() + daysLater);

/**
 * A typed day or time as UTC. Spans such as 24h, and mistakes, are left to the server.
 * @param {string | undefined} typed
 */
export function instantOf(typed, isEndOfDay = false) {
  const text = (typed ?? "").trim().toLowerCase();
  const daysAgo = ["today", "yesterday"].indexOf(text);
  if (daysAgo >= 0) return midnight(new Date(), Number(isEndOfDay) - daysAgo).toISOString();
  const [, day, time] = text.match(/^(\d{4}-\d\d-\d\d)(?:[ t](\d\d:\d\d(?::\d\d(?:\.\d+)?)?))?$/) ?? [];
  const date = new Date(`${day}T${time ?? "00:00"}`);
  if (!day || dayOf(date) !== day) return typed;
  return (isEndOfDay && !time ? midnight(date, 1) : date).toISOString();
}
