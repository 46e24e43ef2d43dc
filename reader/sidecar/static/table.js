// A table that sorts, filters, pages and adds up its rows without asking the sidecar again.

import { matcher, pageOf, pager, search } from "./controls.js";
import { element, h, update } from "./dom.js";
import { compare, format, isNumber, total, writerFor } from "./values.js";

const TOTAL_TITLES = { sum: "Sum", min: "Smallest", max: "Largest" };

/**
 * A cell is a value or an element. The options are:
 * `noun`, what the rows are; `pageSize`; `totals`, with "sum", "min", "max" or null for each column;
 * `view`, an object that keeps { sort, descending, filter, page }, and `onview`, called when it changes;
 * `isPart`, for rows that are one page of a list that the caller pages.
 */
export function table(columns, rows, options = {}) {
  const node = h("tally-table");
  node.content = { columns, rows, noun: "rows", pageSize: 15, ...options };
  return node;
}

class Table extends HTMLElement {
  ownView = {};

  get view() {
    return this.content.view ?? this.ownView;
  }

  connectedCallback() {
    this.show(this.content);
  }

  show(content) {
    this.content = content;
    this.shapes = content.columns.map((_, index) => shapeOf(content.rows.map((row) => row[index])));
    this.draw();
  }

  change(view) {
    Object.assign(this.view, { page: 0 }, view);
    this.content.onview?.();
    this.draw();
  }

  chosenRows() {
    const { columns, rows } = this.content;
    const { filter, sort, descending } = this.view;
    const matches = matcher(filter);
    const textOf = (cell) => (cell instanceof Node ? cell.textContent : format(cell));
    const found = rows.filter((row) => !filter || row.some((cell) => !isNumber(cell) && matches(textOf(cell))));
    const index = columns.indexOf(sort);
    if (index < 0) return found;
    // Empty cells come last in either direction.
    const order = (a, b) => (a == null) - (b == null) || (descending ? compare(b, a) : compare(a, b));
    return found.sort((a, b) => order(a[index], b[index]));
  }

  draw() {
    const { columns, rows, noun, pageSize, totals, isPart } = this.content;
    const found = this.chosenRows();
    const shown = pageOf(found, this.view.page, isPart ? rows.length || 1 : pageSize);
    const isLong = !isPart && (rows.length > pageSize || Boolean(this.view.filter));
    const counts = { found: found.length, all: rows.length, noun };
    const head = h("thead", {}, h("tr", {}, columns.map((name, index) => this.header(name, this.shapes[index]))));
    const body = element("tbody", {}, shown.rows.map((row) => h("tr", {}, row.map((it, index) => this.cell(it, index)))));
    const foot = totals?.some(Boolean) && rows.length > 1 && h("tfoot", {}, this.totalsOf(found));
    const tools = isLong && [
      search(this.view.filter ?? "", counts, (filter) => this.change({ filter })),
      pager(shown, (page) => this.change({ page })),
    ];
    update(this, h("div", { class: "tools" }, tools), h("div", { class: "scroll" }, h("table", {}, head, body, foot)));
  }

  header(name, { kind, width }) {
    const { sort, descending } = this.view;
    const isSorted = sort === name;
    const onclick = () => this.change({ sort: name, descending: isSorted ? !descending : kind === "number" });
    const label = kind === "drawing" || !name || this.content.isPart ? name : h("button", { type: "button", onclick }, name);
    const order = isSorted ? (descending ? "descending" : "ascending") : null;
    // Widths come from every row, so that turning a page moves no column.
    return h("th", { scope: "col", class: kind, "aria-sort": order, style: { width } }, label);
  }

  cell(value, index, title) {
    const { kind, write = format } = this.shapes[index] ?? {};
    const text = value instanceof Node ? null : (isNumber(value) ? write : format)(value);
    const exact = isNumber(value) && !Number.isInteger(Number(value)) ? `${value.text ?? value}` : null;
    return h("td", { class: kind, title: title ?? exact }, text === null ? value : h("bdi", {}, text));
  }

  totalsOf(rows) {
    const cells = this.content.totals.map((how, index) => {
      if (how) return this.cell(total(how, rows.map((row) => row[index])), index, TOTAL_TITLES[how]);
      return this.cell(index ? "" : "Total", index);
    });
    return h("tr", {}, cells);
  }
}

function shapeOf(cells) {
  if (cells.some((it) => it instanceof Element && it.matches(".bar"))) return { kind: "drawing", width: "" };
  const numbers = cells.filter(isNumber);
  if (!numbers.length) return { kind: "text", width: "" };
  const write = writerFor(numbers);
  const longest = Math.max(...["min", "max"].map((how) => write(total(how, numbers)).length));
  return { kind: "number", write, width: `${longest + 2}ch` };
}

customElements.define("tally-table", Table);
