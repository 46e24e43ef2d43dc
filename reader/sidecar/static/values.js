// Numbers and names: how they are written, ordered and added up.

/** A value that is shown as `text` and sorted by `order`. */
export class Label {
  constructor(text, order = text) {
    this.text = text;
    this.order = order;
  }
}

/** A Decimal128, with all of its digits. */
export class Decimal {
  constructor(text) {
    this.text = text;
  }

  valueOf() {
    return Number(this.text);
  }
}

export const isNumber = (value) => typeof value === "number" || typeof value === "bigint" || value instanceof Decimal;
export const isRecord = (value) => value != null && Object.getPrototypeOf(value) === Object.prototype;

const NATURAL = new Intl.Collator(undefined, { numeric: true });
const SMALL = new Intl.NumberFormat(undefined, { maximumSignificantDigits: 3 });

/** A way to write numbers that lines these up: with decimals or separators if any needs them. */
export function writerFor(numbers) {
  const minimumFractionDigits = numbers.length > 1 && numbers.some((it) => !Number.isInteger(Number(it))) ? 2 : 0;
  // Four digits alone get no separator, so that a year reads as one.
  const useGrouping = numbers.some((it) => Math.abs(Number(it)) >= 10_000) ? "always" : "min2";
  const usual = new Intl.NumberFormat(undefined, { minimumFractionDigits, maximumFractionDigits: 2, useGrouping });
  const isSmall = (size) => size > 0 && size < (minimumFractionDigits ? 0.1 : 1);
  return (number) => (isSmall(Math.abs(Number(number))) ? SMALL : usual).format(number.text ?? number);
}

const [writeAlone, writeWithCents] = [writerFor([]), writerFor([0.5, 0.5])];

export function format(value) {
  if (value == null) return "–";
  if (value instanceof Label) return value.text;
  if (isNumber(value)) return (Math.abs(Number(value)) >= 1000 && Number(value) % 1 ? writeWithCents : writeAlone)(value);
  if (Array.isArray(value)) return value.map((it) => format(it)).join(", ");
  if (isRecord(value)) return `{${Object.entries(value).map(([name, it]) => `${name}: ${format(it)}`).join(", ")}}`;
  return `${value}`;
}

export const percent = (value) => (value == null ? "–" : `${format(value)}%`);

/** "revenue_cents" and "revenueCents" as "Revenue cents". */
export function heading(name) {
  const words = name.replace(/(?<=[a-z])[A-Z](?=[a-z])/g, (it) => ` ${it.toLowerCase()}`).replace(/[-_]+/g, " ").trim();
  return words.charAt(0).toUpperCase() + words.slice(1);
}

const NUMERAL = /^-?\d+(\.\d+)?$/;

/** Numbers by size, also where they are written as text, and then text as people sort it. */
export function compare(one, other) {
  const [a, b] = [one, other].map((it) => (it instanceof Label ? it.order : it));
  const [isA, isB] = [a, b].map((it) => isNumber(it) || (typeof it === "string" && NUMERAL.test(it)));
  if (isA && isB) return Math.sign(Number(a) - Number(b)) || NATURAL.compare(`${a.text ?? a}`, `${b.text ?? b}`);
  return isB - isA || NATURAL.compare(format(a), format(b));
}

/** `how` is "sum", "min" or "max". Whatever is not a number is left out, as MongoDB does. */
export function total(how, values) {
  const numbers = values.filter(isNumber);
  if (how === "sum") return sum(numbers);
  const sign = how === "min" ? -1 : 1;
  return numbers.reduce((best, it) => (sign * compare(it, best) > 0 ? it : best), numbers[0]);
}

/** Exact for whole numbers and decimals of any size. */
function sum(numbers) {
  const parts = numbers.map((it) => (typeof it === "number" && !Number.isSafeInteger(it) ? null : /^(-?\d+)\.?(\d*)$/.exec(it.text ?? it)));
  if (parts.includes(null)) return numbers.reduce((all, it) => all + Number(it), 0);
  const places = parts.reduce((most, it) => Math.max(most, it[2].length), 0);
  const scaled = parts.reduce((all, [, whole, fraction]) => all + BigInt(whole + fraction.padEnd(places, "0")), 0n);
  return places ? new Decimal(`${scaled}E-${places}`) : scaled;
}

/** [path, value] for everything in nested records. */
export function leaves(record, path = []) {
  return Object.entries(record).flatMap(([name, value]) => (isRecord(value) ? leaves(value, [...path, name]) : [[[...path, name], value]]));
}
