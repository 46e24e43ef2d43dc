// Days, periods and the range picker. A day is text such as "2026-03-01".

import { DAY_MS } from "./charts.js";
import { field, select } from "./controls.js";

const HOUR_MS = 3_600_000;
const DAY = { month: "short", day: "numeric" };
const DATE = { year: "numeric", ...DAY };
const CLOCK = { hour: "numeric", minute: "2-digit" };

// Longest first: a period's usual length, and how one is written in full and on an axis.
const PERIODS = {
  year: { ms: 365.2425 * DAY_MS, full: { year: "numeric" } },
  quarter: { ms: 91.310625 * DAY_MS, full: { year: "numeric", month: "short" } },
  month: { ms: 30.436875 * DAY_MS, full: { year: "numeric", month: "short" } },
  week: { ms: 7 * DAY_MS, full: DATE, brief: DAY },
  day: { ms: DAY_MS, full: DATE, brief: DAY },
  hour: { ms: HOUR_MS, full: { ...DATE, ...CLOCK }, brief: { ...DAY, ...CLOCK } },
  minute: { ms: 60_000, full: { ...DATE, ...CLOCK }, brief: CLOCK },
  second: { ms: 1000, full: { ...DATE, ...CLOCK, second: "2-digit" }, brief: { ...CLOCK, second: "2-digit" } },
};

/** How to space and write times of one period, as `trend` takes it. */
export function periodOf(name, timeZone = "UTC", binSize = 1) {
  const { ms, full, brief = full } = PERIODS[name];
  const writer = (options) => new Intl.DateTimeFormat(undefined, { ...options, timeZone }).format;
  return { periodMs: ms * binSize, slackMs: ms / 4, spell: writer(full), spellBriefly: writer(brief) };
}

const WRITTEN_PERIODS = { 7: "month", 10: "day", 13: "hour", 16: "minute" };
const ISO = /^\d{4}-\d\d(-\d\d([T ]\d\d(:\d\d(:\d\d(\.\d+)?)?)?(Z|\+00:00)?)?)?$/;

/** The time and the period of text such as "2026-03" or "2026-03-01T09", read as UTC. Otherwise null. */
export function readPeriod(text) {
  if (typeof text !== "string" || !ISO.test(text)) return null;
  const plain = text.replace(" ", "T").replace(/Z|\+00:00/, "");
  const time = Date.parse(`${plain}${"0000-01-01T00:00:00".slice(plain.length)}Z`);
  return Number.isNaN(time) ? null : { time, period: WRITTEN_PERIODS[plain.length] ?? "second" };
}

/** The zone's clock at that time, as "2026-03-01T09:30:00". */
export function clockAt(time, timeZone = "UTC") {
  if (timeZone === "UTC") return new Date(time).toISOString().slice(0, -5);
  return new Date(time).toLocaleString("sv", { timeZone }).replace(" ", "T");
}

/** The longest period, up to a day, that all of these times begin. */
export function commonPeriod(times, timeZone) {
  const clocks = times.slice(0, 500).map((it) => clockAt(it, timeZone));
  const endings = { day: "T00:00:00", hour: ":00:00", minute: ":00", second: "" };
  return Object.keys(endings).find((period) => clocks.every((it) => it.endsWith(endings[period])));
}

export const shift = (day, days) => new Date(Date.parse(day) + days * DAY_MS).toISOString().slice(0, 10);

/** The instant at which a day begins in a zone. */
export function startOf(day, timeZone) {
  const midnight = Date.parse(day);
  const offsetAt = (time) => Date.parse(`${clockAt(time, timeZone)}Z`) - time;
  // The clocks may change that night, so the offsets of the days on either side are both tried.
  const starts = [-DAY_MS, DAY_MS].map((it) => midnight - offsetAt(midnight + it)).sort((a, b) => a - b);
  return starts.find((it) => clockAt(it, timeZone).startsWith(day)) ?? midnight;
}

const monday = (day) => shift(day, -((new Date(day).getUTCDay() + 6) % 7));
const firstOfMonth = (day) => `${day.slice(0, 8)}01`;
const lastDays = (count) => (today) => [shift(today, 1 - count), today];

// Each gives the first and the last day, from today.
const PRESETS = {
  today: ["Today", lastDays(1)],
  yesterday: ["Yesterday", (today) => [shift(today, -1), shift(today, -1)]],
  "7d": ["Last 7 days", lastDays(7)],
  "30d": ["Last 30 days", lastDays(30)],
  "90d": ["Last 90 days", lastDays(90)],
  "12m": ["Last 12 months", (today) => [firstOfMonth(shift(firstOfMonth(today), -320)), today]],
  "last-week": ["Last week", (today) => [shift(monday(today), -7), shift(monday(today), -1)]],
  month: ["This month", (today) => [firstOfMonth(today), today]],
  "last-month": ["Last month", (today) => [firstOfMonth(shift(firstOfMonth(today), -1)), shift(firstOfMonth(today), -1)]],
  year: ["This year", (today) => [`${today.slice(0, 4)}-01-01`, today]],
  all: ["All time", () => ["", ""]],
};

export const todayIn = (timeZone) => clockAt(Date.now(), timeZone).slice(0, 10);

/** A range is a preset's key or "FIRST..LAST". This gives both days, and "" for an open end. */
export function daysOf(range, timeZone) {
  if (Object.hasOwn(PRESETS, range)) return PRESETS[range][1](todayIn(timeZone));
  const [first, last] = `${range}`.split("..");
  return [first, last].map((it) => (readPeriod(it)?.period === "day" && it >= "1000" && it < "9999" ? it : ""));
}

export function rangePicker(range, timeZone, choose) {
  const [first, last] = daysOf(range, timeZone);
  const choices = [...Object.entries(PRESETS).map(([key, [label]]) => [key, label]), ["custom", "Custom"]];
  const chosen = Object.hasOwn(PRESETS, range) ? range : "custom";
  return [
    select("Range", choices, chosen, (key) => choose(key === "custom" ? `${first}..${last}` : key)),
    field("From", { type: "date", value: first, max: last || null }, (day) => choose(`${day}..${last}`)),
    field("To", { type: "date", value: last, min: first || null }, (day) => choose(`${first}..${day}`)),
  ];
}
