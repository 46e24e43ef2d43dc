// A rollup's screen: a range and filters, which the address keeps, above the answer to them.

import { Api, Refusal } from "./api.js";
import { daysOf, rangePicker, shift, startOf } from "./calendar.js";
import { DAY_MS } from "./charts.js";
import { field, select } from "./controls.js";
import { h } from "./dom.js";
import { decode, labelOf, Result } from "./results.js";
import { writeAddress } from "./session.js";
import * as ui from "./ui.js";
import { compare, format, heading, isRecord } from "./values.js";

// A filter's choice in the address: one of these two, "=" and Extended JSON, or "~" and typed text.
const ANY = "*";
const AS_DEFINED = "";
const CHOICES_MS = 30_000;
const VIEW_FIELDS = ["measure", "sort", "descending", "filter", "page"];
// The longest example that each range stands for, in days.
const DEFAULT_RANGES = [[1.5, "today"], [10, "7d"], [45, "30d"], [135, "90d"], [550, "12m"], [Infinity, "all"]];

const toJson = (value) => JSON.stringify(value, (_, it) => (typeof it === "bigint" ? { $numberLong: `${it}` } : it));
const dateOf = (time) => ({ $date: { $numberLong: `${time}` } });

export class RollupScreen {
  views = new Map();

  /** `rollups` are those that the token may read. */
  static async open(name, rollups, address, token, signal) {
    const rollup = rollups.find((it) => it.name === name) ?? rollups.find((it) => it.name === name.trim());
    if (!rollup) throw new Refusal(404, {});
    const api = new Api(`api/rollups/${encodeURIComponent(rollup.name)}/`, token, signal);
    return Object.assign(new RollupScreen(), { rollup, api, address: { ...address, rollup: rollup.name }, title: heading(rollup.name) });
  }

  get timeZone() {
    return this.rollup.time_zone;
  }

  /** The viewer's, or the preset that is nearest in length to the example's own. */
  get range() {
    const days = (this.rollup.time.example_seconds ?? Infinity) / (DAY_MS / 1000);
    return this.address.range ?? this.fallbackRange ?? DEFAULT_RANGES.find(([most]) => days <= most)[1];
  }

  choiceOf({ field, is_in_example }) {
    return this.address[`by.${field}`] || (is_in_example ? AS_DEFINED : ANY);
  }

  match() {
    const conditions = this.rollup.by.filter((it) => this.choiceOf(it) !== AS_DEFINED).map((it) => [it.field, conditionOf(this.choiceOf(it))]);
    if (!this.rollup.time) return Object.fromEntries(conditions);
    const [first, last] = daysOf(this.range, this.timeZone);
    const range = {
      ...(first && { $gte: dateOf(startOf(first, this.timeZone)) }),
      // With both ends open, this still keeps out whatever is not a date, as the example does.
      ...(last ? { $lt: dateOf(startOf(shift(last, 1), this.timeZone)) } : !first && { $gte: dateOf(-(2 ** 53) + 1) }),
    };
    return Object.fromEntries([[this.rollup.time.field, range], ...conditions]);
  }

  choose(changes) {
    Object.assign(this.address, changes);
    for (const view of this.views.values()) view.page = 0;
    this.save();
    this.redraw();
  }

  /** The state of one table and its chart. A facet's has the facet's name before it in the address. */
  viewOf(facet) {
    const prefix = facet === null ? "" : `facet.${facet}.`;
    if (!this.views.has(prefix)) this.views.set(prefix, Object.fromEntries(VIEW_FIELDS.map((it) => [it, this.address[prefix + it]])));
    return this.views.get(prefix);
  }

  save() {
    for (const [prefix, view] of this.views) for (const name of VIEW_FIELDS) this.address[prefix + name] = view[name] || null;
    writeAddress(this.address);
  }

  async draw() {
    const match = this.match();
    const isStillWanted = () => toJson(match) === toJson(this.match());
    const [{ answer, ms }] = await Promise.all([this.api.timed("query", { match }).catch((error) => this.refused(error)), this.readChoices()]);
    if (!isStillWanted()) return null;
    if (answer.problem) return { ...this.last, content: [this.filters(), ui.warning(answer.problem)], title: this.title, files: [] };
    const parts = this.partsOf(decode(answer.documents));
    // Data that has stopped coming would otherwise open on an empty page.
    if (!this.last && this.rollup.time && !this.address.range && this.range !== "all" && parts.every((it) => !it.result.rows.length)) {
      this.fallbackRange = "all";
      return this.draw();
    }
    this.last = { asOf: answer.as_of, liveReason: answer.fallback_reason };
    const file = (label, format) => [label, `${this.rollup.name}.${format}`, () => this.api.file(`export?format=${format}`, { match })];
    const content = [this.filters(this.timing(match, ms)), this.cards(parts)];
    return { ...this.last, content, title: this.title, files: [file("Download CSV", "csv"), file("JSON", "json")] };
  }

  /** Where the view itself is refused, its controls must stay, so that it can be changed. */
  refused(error) {
    if (![413, 422].includes(error.status)) throw error;
    return { answer: { problem: error.message } };
  }

  async readChoices() {
    if (!this.rollup.by.length || performance.now() - this.choicesReadAt < CHOICES_MS) return;
    this.choices = (await this.api.json("values")).fields;
    this.choicesReadAt = performance.now();
  }

  /** The one table of a pipeline, or one for each facet. */
  partsOf(documents) {
    const { tables } = this.rollup;
    const redraw = () => {
      this.save();
      this.redraw();
    };
    const part = (facet, rows) => {
      const options = { timeZone: this.timeZone, view: this.viewOf(facet), onview: () => this.save(), redraw };
      return { facet, result: new Result(rows, tables.find((it) => it.facet === facet), options) };
    };
    if (tables[0].facet === null || documents.length !== 1) return [part(null, documents)];
    // Stages after the $facet may have turned some of its lists into single values.
    const { lists = [], singles } = Object.groupBy(Object.entries(documents[0]), ([, it]) => (Array.isArray(it) && it.every(isRecord) ? "lists" : "singles"));
    return [...(singles ? [part("totals", [Object.fromEntries(singles)])] : []), ...lists.map(([facet, rows]) => part(facet, rows))];
  }

  cards(parts) {
    if (parts.every((it) => !it.result.rows.length)) return ui.wideCard("No results", ui.note("Nothing matches this range and these filters."));
    if (parts[0].facet === null) {
      const [{ result }] = parts;
      const chart = result.chart();
      return [result.figures(), chart && ui.wideCard(result.title, chart), !result.isFigures && ui.wideCard("Table", result.table())];
    }
    const [figures, tables] = [true, false].map((wanted) => parts.filter((it) => it.result.isFigures === wanted));
    return [
      figures.map(({ facet, result }) => (figures.length > 1 ? ui.card(heading(facet), result.figures()) : result.figures())),
      tables.map(({ facet, result }) => ui.card(heading(facet), result.rows.length ? [result.chart(), result.table()] : ui.note("Nothing matches."))),
    ];
  }

  filters(timing) {
    const range = this.rollup.time && rangePicker(this.range, this.timeZone, (chosen) => this.choose({ range: chosen }));
    const zone = this.rollup.time && ui.note(`Days are in ${this.timeZone}.`);
    return h("div", { class: "filters" }, range, this.rollup.by.map((it) => this.filter(it)), h("div", { class: "asides" }, timing, zone));
  }

  /** A list of the field's values, or a box to type one in if they are too many. */
  filter(by) {
    const [label, chosen] = [heading(by.field.replaceAll(".", " ")), this.choiceOf(by)];
    const choose = (choice) => this.choose({ [`by.${by.field}`]: choice });
    const values = this.choices?.find((it) => it.field === by.field)?.values;
    if (!values) {
      const placeholder = by.is_in_example ? "As defined" : "All";
      return field(label, { type: "search", placeholder, value: chosen.slice(1) }, (text) => choose(text && `~${text}`));
    }
    const listed = values.map((it) => [`=${toJson(it)}`, labelOf(decode(it))]).sort((a, b) => compare(a[1], b[1]));
    const choices = [...(by.is_in_example ? [[AS_DEFINED, "As defined"]] : []), [ANY, "All"], ...listed.map(([key, it]) => [key, it.text])];
    if (!choices.some(([key]) => key === chosen)) choices.push([chosen, chosen.slice(1)]);
    return select(label, choices, chosen, choose);
  }

  /** How long the answer took and, where the sidecar allows it, how long the pipeline itself takes. */
  timing(match, ms) {
    const key = toJson(match);
    if (this.rollup.may_run_live && this.live?.key !== key) {
      const live = (this.live = { key });
      const timed = this.api.timed("query", { match, live: true });
      timed.then((it) => (live.ms = it.ms), () => (live.hasFailed = true)).then(() => this.redraw());
    }
    const spell = (it) => h("b", {}, `${format(Number(it.toPrecision(it < 100 ? 2 : 3)))} ms`);
    const beside = this.live && !this.live.hasFailed && [" · the live pipeline takes ", this.live.ms ? spell(this.live.ms) : "…"];
    return ms >= 0 && h("p", { class: "note timing" }, "Answered in ", spell(ms), beside);
  }
}

function conditionOf(choice) {
  if (choice === ANY) return { $nin: [] };
  const text = choice.slice(1);
  try {
    if (choice.startsWith("=")) return { $eq: JSON.parse(text) };
  } catch {
    // An address that was edited by hand: it is taken as typed text.
  }
  // Typed text stands for every value that is written that way.
  const typed = text.trim();
  const readings = [
    /^-?\d{1,18}$/.test(typed) ? { $numberLong: typed } : /^-?\d*\.\d+$/.test(typed) && { $numberDouble: typed },
    /^-?\d{0,16}\.\d{1,16}$/.test(typed) && { $numberDecimal: typed },
    /^[0-9a-f]{24}$/i.test(typed) && { $oid: typed },
    /^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$/i.test(typed) && { $uuid: typed },
  ];
  return { $in: [text, typed, ...readings.filter(Boolean), ...(/^(true|false)$/.test(typed) ? [typed === "true"] : [])] };
}
