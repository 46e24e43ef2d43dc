// The page of a catalogue that has none of its own: a card for each metric at each kind of scope.

import { daysOf, periodOf, commonPeriod, rangePicker, readPeriod } from "./calendar.js";
import { DAY_MS, TONES, trend } from "./charts.js";
import { matcher, pageOf, pager, search } from "./controls.js";
import { h } from "./dom.js";
import { leftOut, noticeName } from "./project.js";
import * as ui from "./ui.js";
import { compare, heading, isNumber, isRecord, Label, leaves, total } from "./values.js";

const PAGE_SIZE = 25;
const MAX_TIMELINES = 6;
// Whole numbers under these names are not amounts, so their sum would mean nothing.
const NO_AMOUNT = /(^|[^a-z])(year|id|min|minimum|max|maximum|mean|median|avg|average|rate|ratio|share|percent|distinct|unique)([^a-z]|$)/;

const kindOf = ({ scope }) => scope.split(":")[0];
const argumentsOf = ({ scope }) => scope.split(":").slice(1).map((it) => it.replaceAll("%3A", ":").replaceAll("%25", "%"));
const periodIn = (selection) => readPeriod(argumentsOf(selection).join("/"));
const nameOf = (path) => path.join(" · ");

export default async function draw(page) {
  const groups = [...Map.groupBy(page.selections, (it) => `${it.metric}@${kindOf(it)}`)].map(([key, selections]) => {
    const view = (page.state[key] ??= { table: {} });
    const change = (changes) => {
      Object.assign(view, changes);
      page.redraw();
    };
    const Card = !argumentsOf(selections[0]).length ? WholeCard : selections.every(periodIn) ? PeriodsCard : ScopesCard;
    return new Card({ page, selections, view, change, title: `${heading(selections[0].metric)} · ${kindOf(selections[0])}` });
  });
  if (!groups.length) return ui.note("There are no statistics here that you may read.");
  const cards = groups.toSorted((a, b) => (b instanceof PeriodsCard) - (a instanceof PeriodsCard));
  const blocks = Map.groupBy(await page.query(groups.flatMap((it) => it.wanted)), (it) => `${it.metric}@${kindOf(it)}`);
  const blocksOf = ({ selections: [first] }) => (blocks.get(`${first.metric}@${kindOf(first)}`) ?? []).map(withoutNotice);
  // A metric with its own periods has a better trend than its checkpoints would give.
  const dated = new Set(cards.filter((it) => it instanceof PeriodsCard).map((it) => it.selections[0].metric));
  const undated = cards.filter((it) => it instanceof WholeCard && !dated.has(it.selections[0].metric));
  const timelines = await Promise.all(undated.slice(0, MAX_TIMELINES).map((it) => it.timeline(blocksOf(it))));
  return cards.map((it) => [it.draw(blocksOf(it)), timelines[undated.indexOf(it)]]);
}

function withoutNotice(block) {
  const { [noticeName(block.values)]: _, ...values } = block.values;
  return leftOut(block) ? { ...block, values } : block;
}

/** The paths of all values, in an order that no data can change. One that was shown once stays. */
function columnsOf(records, view = {}) {
  view.columns ??= new Map();
  for (const record of records) for (const [path] of leaves(record)) view.columns.set(JSON.stringify(path), path);
  return [...view.columns.values()].sort((a, b) => a.map((it, index) => compare(it, b[index] ?? "")).find(Boolean) ?? -1);
}

const valueAt = (record, path) => path.reduce((inner, name) => (isRecord(inner) && Object.hasOwn(inner, name) ? inner[name] : undefined), record);

/** Named records as rows. The first column of amounts is also drawn as bars. */
function recordTable(first, names, records, columns, options) {
  const rows = records.map((record) => columns.map((path) => valueAt(record, path)));
  const drawn = columns.findIndex((path, index) => isAmount(path, rows.map((row) => row[index])));
  const most = total("max", rows.map((row) => row[drawn]));
  const barOf = (row) => ui.bar([{ label: nameOf(columns[drawn]), value: row[drawn] ?? 0, tone: "blue" }], most);
  const hasBars = drawn >= 0 && columns.length <= 3;
  const cells = rows.map((row, index) => [...(names ? [names[index]] : []), ...row, ...(hasBars ? [barOf(row)] : [])]);
  return ui.table([...(names ? [first] : []), ...columns.map(nameOf), ...(hasBars ? [""] : [])], cells, options);
}

function isAmount(path, values) {
  const words = heading(path.at(-1)).toLowerCase();
  return !NO_AMOUNT.test(words) && values.some(isNumber) && values.every((it) => it == null || typeof it === "bigint" || Number.isInteger(it));
}

/** A scope without arguments: its values as figures and tables. */
class WholeCard {
  constructor(given) {
    Object.assign(this, given, { wanted: given.selections });
  }

  draw([{ values }]) {
    return ui.card(this.title, Object.keys(values).length ? this.contentOf(values) : ui.note("Nothing has been counted yet."));
  }

  contentOf(record) {
    const isRows = (value) => Array.isArray(value) && value.length > 0 && value.every(isRecord);
    const shapes = new Set(Object.values(record).map((it) => isRecord(it) && !Object.values(it).some(isRecord) && Object.keys(it).sort().join()));
    if (shapes.size === 1 && !shapes.has(false)) return categories(record);
    const entries = Object.entries(record);
    const plain = entries.filter(([, value]) => !isRecord(value) && !isRows(value));
    if (plain.length > 12 && plain.length === entries.length) return categories(record);
    const listed = (rows) => recordTable("", null, rows, [...new Map(rows.flatMap((it) => leaves(it)).map(([path]) => [nameOf(path), path])).values()]);
    return [
      plain.length > 0 && ui.figures(plain),
      entries.map(([name, value]) => (isRows(value) ? ui.part(name, listed(value)) : isRecord(value) && ui.part(name, categories(value)))),
    ];
  }

  async timeline([block]) {
    const paths = columnsOf([block.values]).filter((path) => isNumber(valueAt(block.values, path))).slice(0, 12);
    const points = paths.length ? await this.page.history(block) : [];
    if (points.length < 2) return null;
    const path = paths.find((it) => nameOf(it) === this.view.measure) ?? paths[0];
    return ui.card(
      `${heading(block.metric)} at each checkpoint`,
      ui.tabs(paths.map((it) => [nameOf(it), nameOf(it)]), nameOf(path), (measure) => this.change({ measure })),
      ui.timeline(points, [{ label: nameOf(path), tone: "blue", value: (values) => valueAt(values, path) }]),
    );
  }
}

function categories(record) {
  const names = Object.keys(record).sort(compare);
  const records = names.map((name) => (isRecord(record[name]) ? record[name] : { value: record[name] }));
  return recordTable("Name", names, records, columnsOf(records));
}

/** Scopes of any number, of which only one page is asked for. */
class ScopesCard {
  constructor(given) {
    Object.assign(this, given);
    const named = this.selections.map((selection) => ({ selection, name: this.page.labels[selection.scope] ?? this.nameFor(selection) }));
    const matches = matcher(this.view.filter);
    this.found = named.filter((it) => matches(it.name)).sort((a, b) => this.order(a, b));
    this.shown = pageOf(this.found, this.view.page, PAGE_SIZE);
    this.wanted = this.shown.rows.map((it) => it.selection);
  }

  nameFor(selection) {
    return argumentsOf(selection).join(" / ");
  }

  /** By name, and the latest first where an argument is a date. */
  order(a, b) {
    const [ours, theirs] = [a, b].map((it) => it.name.split(" / "));
    return ours.map((it, index) => (readPeriod(it) ? -1 : 1) * compare(it, theirs[index])).find(Boolean) ?? 0;
  }

  draw(blocks) {
    const records = blocks.map((it) => it.values);
    const counts = { found: this.found.length, all: this.selections.length, noun: "rows" };
    const isLong = this.selections.length > PAGE_SIZE;
    const tools = [
      search(this.view.filter ?? "", counts, (filter) => this.change({ filter, page: 0 })),
      pager(this.shown, (page) => this.change({ page })),
    ];
    const names = this.shown.rows.map((it) => it.name);
    const options = { isPart: isLong, pageSize: PAGE_SIZE, view: isLong ? {} : this.view.table };
    const rows = recordTable(heading(kindOf(this.selections[0])), names, records, columnsOf(records, this.view), options);
    return ui.card(this.title, isLong && h("div", { class: "tools" }, tools), rows);
  }
}

/** Scopes that are days, months or hours: a range of them, with totals and a trend. */
class PeriodsCard {
  constructor(given) {
    Object.assign(this, given);
    const all = this.selections.map((selection) => ({ selection, ...periodIn(selection) })).sort((a, b) => a.time - b.time);
    const written = all[0].period;
    this.period = written === "second" ? commonPeriod(all.map((it) => it.time)) : written;
    this.range = this.view.range ?? this.defaultRange(all.at(-1).time);
    const [first, last] = daysOf(this.range).map(Date.parse);
    this.shown = all.filter(({ time }) => !(time < first || time >= last + DAY_MS));
    this.wanted = this.shown.map((it) => it.selection);
  }

  /** The recent past, or the same length of time up to the latest period if that is older. */
  defaultRange(latest) {
    const { periodMs } = periodOf(this.period);
    if (periodMs > DAY_MS) return "all";
    const days = periodMs < DAY_MS ? 7 : 30;
    const dayOf = (time) => new Date(time).toISOString().slice(0, 10);
    const isRecent = latest <= Date.now() && Date.now() - latest < (days - 1) * DAY_MS;
    return isRecent ? `${days}d` : `${dayOf(latest - (days - 1) * DAY_MS)}..${dayOf(latest)}`;
  }

  draw(blocks) {
    const records = blocks.map((it) => it.values);
    const picker = h("div", { class: "filters" }, rangePicker(this.range, "UTC", (range) => this.choose(range)));
    if (!records.length) return ui.wideCard(this.title, picker, ui.note("Nothing was counted in this range."));
    const columns = columnsOf(records, this.view).map((path) => {
      const values = records.map((it) => valueAt(it, path));
      return { path, values, isSum: isAmount(path, values) };
    });
    const sums = columns.filter((it) => it.isSum);
    const names = this.shown.map(({ selection, time }) => new Label(argumentsOf(selection)[0], time));
    const rows = names.map((name, index) => [name, ...columns.map((it) => it.values[index])]).reverse();
    const options = { noun: `${this.period}s`, view: this.view.table, totals: [null, ...columns.map((it) => (it.isSum ? "sum" : null))] };
    return ui.wideCard(
      this.title,
      picker,
      sums.length > 0 && sums.length <= 12 && ui.figures(sums.map((it) => [nameOf(it.path), total("sum", it.values)])),
      this.chart(columns.filter((it) => it.values.some(isNumber))),
      ui.table([heading(kindOf(this.selections[0])), ...columns.map((it) => nameOf(it.path))], rows, options),
    );
  }

  choose(range) {
    this.view.table.page = 0;
    this.change({ range });
  }

  /** One measure at a time, with a line for each category that has it. */
  chart(columns) {
    const measures = Map.groupBy(columns, (it) => it.path.at(-1));
    const measure = measures.has(this.view.measure) ? this.view.measure : measures.keys().next().value;
    if (measure === undefined) return null;
    const drawn = measures.get(measure).slice(0, TONES.length);
    const series = drawn.map(({ path, values }, index) => ({ label: nameOf(path.slice(0, -1)) || measure, tone: TONES[index], values }));
    return [
      ui.tabs([...measures.keys()].slice(0, 24).map((it) => [it, heading(it)]), measure, (chosen) => this.change({ measure: chosen })),
      trend(this.shown.map((it) => it.time), series, { ...periodOf(this.period), isSum: drawn.every((it) => it.isSum) }),
      measures.get(measure).length > drawn.length && ui.note(`The chart shows ${drawn.length} of ${measures.get(measure).length} categories. The table has all.`),
    ];
  }
}
