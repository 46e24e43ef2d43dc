// An aggregation's documents as a chart that suits their shape, with their totals and a table.

import { commonPeriod, periodOf, readPeriod } from "./calendar.js";
import { bars, TONES, trend } from "./charts.js";
import * as ui from "./ui.js";
import { compare, Decimal, format, heading, isNumber, isRecord, Label, leaves, total } from "./values.js";

const MAX_BARS = 15;
const MAX_CHARTED_PERIODS = 20_000;
const DATE_PARTS = [/^(year|y)$/i, /^(month|m)$/i, /^(day|dayOfMonth|d)$/i, /^(hour|h)$/i];

// Extended JSON's wrappers, by their one field.
const WRAPPED = {
  $date: (it) => new Date(typeof it === "string" ? it : Number(it.$numberLong)),
  $numberDecimal: (it) => (Number.isFinite(Number(it)) ? new Decimal(it) : Number(it)),
  $numberDouble: Number,
  $numberLong: BigInt,
  $oid: String,
  $uuid: String,
  $binary: ({ base64 }) => [...atob(base64)].map((it) => it.charCodeAt(0).toString(16).padStart(2, "0")).join(""),
};

export function decode(value) {
  if (Array.isArray(value)) return value.map(decode);
  if (!isRecord(value)) return value;
  const entries = Object.entries(value);
  if (entries.length === 1 && Object.hasOwn(WRAPPED, entries[0][0])) return WRAPPED[entries[0][0]](entries[0][1]);
  return Object.fromEntries(entries.map(([name, it]) => [name, decode(it)]));
}

/** A group's key is a name, even where it is a number. */
export function labelOf(value) {
  if (value == null) return new Label("(none)", "\uffff");
  if (value instanceof Date) return new Label(Number.isNaN(+value) ? `${value}` : value.toISOString(), +value);
  return isNumber(value) ? new Label(`${value.text ?? value}`, value) : new Label(format(value) || "(empty)");
}

/** { label, role, values } for each field. `described` are the fields that the sidecar knows of. */
function columnsOf(documents, described) {
  const rows = documents.map((it) => new Map(leaves(it).map(([path, value]) => [path.join("."), value])));
  const known = new Map(described.map((it) => [it.path, it]));
  const present = new Set(rows.flatMap((row) => [...row.keys()]));
  // The pipeline's order, and then the alphabet's, so that no change of the data moves a column.
  const paths = [...[...known.keys()].filter((it) => present.has(it)), ...[...present].filter((it) => !known.has(it)).sort(compare)];
  const columns = paths.map((path) => {
    const values = rows.map((row) => row.get(path));
    const isKey = /^_id(\.|$)/.test(path) || (!values.some(isNumber) && values.some((it) => typeof it === "string"));
    const { role, name = path.replace(/^_id\./, ""), period, bin_size: binSize } = known.get(path) ?? {};
    return { name, label: heading(name.replaceAll(".", " · ")), role: role ?? (isKey ? "key" : "other"), period, binSize, values };
  });
  const isTelling = (it) => it.role !== "key" || it.values.some((value) => value != null) || (rows.length > 1 && it.name !== "_id");
  return columns.filter(isTelling).toSorted((a, b) => (b.role === "key") - (a.role === "key"));
}

/** The keys that together are a time, with each row's time, or null if there are none. */
function timeAxis(keys, timeZone) {
  const allAre = (test) => (it) => it.values.some(test) && it.values.every((value) => value == null || test(value));
  const dates = keys.find(allAre((it) => it instanceof Date && !Number.isNaN(+it)));
  if (dates) {
    const times = dates.values.map((it) => it?.getTime());
    const period = dates.period ?? commonPeriod(times.filter(Number.isFinite), timeZone);
    return { keys: [dates], label: dates.label, times, period, ...periodOf(period, timeZone, dates.binSize) };
  }
  // Times that are spelt out are already those of the pipeline's own zone.
  const written = keys.find(allAre(readPeriod));
  if (written) {
    const times = written.values.map((it) => readPeriod(it)?.time);
    const finest = readPeriod(written.values.find(Boolean)).period;
    const period = written.period ?? (["month", "day", "hour"].includes(finest) ? finest : commonPeriod(times.filter(Number.isFinite)));
    return { keys: [written], label: heading(period), times, period, ...periodOf(period, "UTC", written.binSize) };
  }
  const found = DATE_PARTS.map((pattern) => keys.find((it) => pattern.test(it.name) && allAre(Number.isInteger)(it)));
  const parts = found.slice(0, [...found, undefined].indexOf(undefined));
  if (parts.length < 2) return null;
  const timeAt = (index) => Date.UTC(...parts.map((it, place) => it.values[index] - (place === 1)));
  const period = ["month", "day", "hour"][parts.length - 2];
  const times = parts[0].values.map((year, index) => (year == null ? undefined : timeAt(index)));
  return { keys: parts, label: heading(period), times, period, ...periodOf(period) };
}

export class Result {
  /** `table` is the sidecar's description. `view` keeps the table's state and the chart's `measure`, and `onview` is told of a change. */
  constructor(documents, table, { timeZone, view, onview, redraw }) {
    Object.assign(this, { view, onview, redraw, isLimited: table?.is_limited });
    this.rows = documents.map((_, index) => index);
    const columns = columnsOf(documents, table?.columns ?? []);
    const keys = columns.filter((it) => it.role === "key");
    this.axis = timeAxis(keys, timeZone);
    this.timeZone = timeZone;
    this.categories = keys.filter((it) => !this.axis?.keys.includes(it));
    this.others = columns.filter((it) => it.role !== "key");
    this.measures = this.others.filter((it) => it.values.some(isNumber));
    this.measure = this.measures.find((it) => it.name === view.measure) ?? this.measures[0];
  }

  get isFigures() {
    return this.rows.length === 1 && !this.axis && !this.categories.length;
  }

  /** The one document's values, or the totals of many. */
  figures() {
    if (this.isFigures) return ui.figures(this.others.map((it) => [it.label, this.cell(it.values[0])]));
    const totalled = this.measures.filter((it) => it.role !== "other");
    const scope = this.isLimited ? ` of these ${format(this.rows.length)}` : "";
    return totalled.length > 0 && ui.figures(totalled.map((it) => [it.label + scope, total(it.role, it.values)]));
  }

  /** What the chart is of, as "Revenue by day". */
  get title() {
    const keys = [this.axis?.period, ...this.categories.map((it) => it.label.toLowerCase())].filter(Boolean);
    return `${this.measure?.label} by ${keys.join(" and ")}`;
  }

  chart() {
    if (!this.measure || (!this.axis && !this.categories.length)) return null;
    const choose = (name) => {
      this.view.measure = name;
      this.redraw();
    };
    const tabs = ui.tabs(this.measures.map((it) => [it.name, it.label]), this.measure.name, choose);
    return [tabs, this.axis ? this.overTime() : this.byCategory()];
  }

  nameAt(row, keys) {
    return keys.map((it) => labelOf(it.values[row]).text).join(" · ");
  }

  /** Rows by the values of these keys, which may differ in type alone. */
  groupBy(rows, keys) {
    const identity = (row) => JSON.stringify(keys.map(({ values }) => [typeof values[row], labelOf(values[row]).text]));
    return [...Map.groupBy(rows, identity).values()];
  }

  /** A series for each of the largest groups of `keys`, with its value at each place. */
  seriesOf(keys, places) {
    const { values, label, role } = this.measure;
    const placeOf = new Map(places.flatMap((rows, place) => rows.map((row) => [row, place])));
    const groups = this.groupBy([...placeOf.keys()], keys).map((rows) => ({ rows, size: Number(total("sum", rows.map((it) => values[it]))) }));
    const drawn = groups.sort((a, b) => b.size - a.size).slice(0, TONES.length);
    const named = drawn.map(({ rows }) => ({ rows, label: this.nameAt(rows[0], keys) || label })).sort((a, b) => compare(a.label, b.label));
    const series = named.map(({ rows, label }, index) => {
      const byPlace = Map.groupBy(rows, (row) => placeOf.get(row));
      const valueOf = (found = []) => (found.length === 1 ? values[found[0]] : found.length && role !== "other" ? total(role, found.map((it) => values[it])) : null);
      return { label, tone: TONES[index], values: places.map((_, place) => valueOf(byPlace.get(place))).map((it) => (isNumber(it) ? it : null)) };
    });
    return { series, note: groups.length > drawn.length && ui.note(`The chart shows the ${drawn.length} largest of ${format(groups.length)} series. The table has all.`) };
  }

  overTime() {
    const { times } = this.axis;
    const dated = this.rows.filter((row) => Number.isFinite(times[row])).sort((a, b) => times[a] - times[b]);
    const places = [...Map.groupBy(dated, (row) => times[row]).values()];
    if (places.length > MAX_CHARTED_PERIODS) return ui.note("There are too many periods for a chart. Choose a shorter range.");
    const { series, note } = this.seriesOf(this.categories, places);
    return [trend(places.map(([row]) => times[row]), series, { ...this.axis, isSum: this.measure.role === "sum" }), note];
  }

  byCategory() {
    const [first, ...rest] = this.categories;
    // Keys that merely describe the first one, such as its name, are part of its label.
    const isOneEach = this.groupBy(this.rows, [first]).length === this.rows.length;
    const [across, within] = isOneEach ? [this.categories, []] : [[first], rest];
    const sizeOf = (rows) => Number(total("sum", rows.map((it) => this.measure.values[it])));
    const all = this.groupBy(this.rows, across);
    const isScale = first.values.some(isNumber) && all.length <= 2 * MAX_BARS;
    const places = isScale
      ? all.sort(([a], [b]) => compare(labelOf(first.values[a]), labelOf(first.values[b])))
      : all.map((rows) => [rows, sizeOf(rows)]).sort((a, b) => b[1] - a[1]).slice(0, MAX_BARS).map(([rows]) => rows);
    const { series, note } = this.seriesOf(within, places);
    const chart = bars(places.map(([row]) => this.nameAt(row, across)), series, { isStacked: this.measure.role === "sum" });
    return [chart, note, all.length > places.length && ui.note(`The chart shows the ${places.length} largest of ${format(all.length)}. The table has all.`)];
  }

  cell(value) {
    if (!(value instanceof Date) || Number.isNaN(+value)) return value;
    return new Label(value.toLocaleString(undefined, { timeZone: this.timeZone }), +value);
  }

  /** In the pipeline's order, but the latest first where the rows are periods. */
  table() {
    const { axis, categories, others } = this;
    const timeAt = (row) => (Number.isFinite(axis.times[row]) ? new Label(axis.spell(axis.times[row]), axis.times[row]) : labelOf(null));
    const cells = this.rows.map((row) => [
      ...(axis ? [timeAt(row)] : []),
      ...categories.map((it) => labelOf(it.values[row])),
      ...others.map((it) => this.cell(it.values[row])),
    ]);
    if (axis) cells.sort((a, b) => compare(b[0], a[0]) || (categories.length && compare(a[1], b[1])));
    const columns = [...(axis ? [axis] : []), ...categories, ...others];
    const totals = columns.map((it) => (["sum", "min", "max"].includes(it.role) && this.measures.includes(it) ? it.role : null));
    return ui.table(columns.map((it) => it.label), cells, { totals, view: this.view, onview: this.onview });
  }
}
