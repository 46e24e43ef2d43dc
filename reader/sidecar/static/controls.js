// Buttons and fields. Each takes its present value, and a function that is told the new one.

import { h } from "./dom.js";
import { format } from "./values.js";

const button = (label, onclick, attributes) => h("button", { type: "button", onclick, ...attributes }, label);

/** `choices` are [key, label]. */
export function tabs(choices, chosen, choose) {
  const tab = ([key, label]) => button(label, () => choose(key), { "aria-pressed": key === chosen });
  return choices.length > 1 && h("div", { class: "tabs" }, choices.map(tab));
}

/** `choices` are [key, label], and their keys are text. */
export function select(label, choices, chosen, choose) {
  const options = choices.map(([value, text]) => h("option", { value }, text));
  const list = h("select", { "aria-label": label, value: chosen, onchange: ({ target }) => choose(target.value) }, options);
  return h("label", {}, h("span", {}, label), list);
}

export function field(label, attributes, change) {
  return h("label", {}, h("span", {}, label), h("input", { ...attributes, onchange: ({ target }) => change(target.value) }));
}

/** A filter, beside how many of `all` things it leaves. */
export function search(text, { found, all, noun }, change) {
  const count = found === all ? `${format(all)} ${noun}` : `${format(found)} of ${format(all)} ${noun}`;
  const label = `Filter ${noun}`;
  const box = h("input", { type: "search", value: text, placeholder: label, "aria-label": label, oninput: ({ target }) => change(target.value) });
  return h("div", { class: "search" }, box, h("p", { class: "note", role: "status" }, count));
}

const folded = (text) => text.normalize("NFKD").replace(/\p{M}/gu, "").toLowerCase();

/** A test for the texts that hold `wanted`, whatever their case and accents. */
export function matcher(wanted = "") {
  const part = folded(wanted.trim());
  return (text) => !part || folded(text).includes(part);
}

/** The rows of the wanted page, or of the last one if the list has shrunk. */
export function pageOf(rows, wanted, size) {
  const last = Math.max(0, Math.ceil(rows.length / size) - 1);
  const page = Math.max(0, Math.min(Math.trunc(wanted) || 0, last));
  return { page, last, start: page * size, all: rows.length, rows: rows.slice(page * size, (page + 1) * size) };
}

/** Both buttons are always there, so that neither moves under the pointer. */
export function pager({ page, last, start, all, rows }, turn) {
  return h(
    "div",
    { class: "pager" },
    h("p", { class: "note" }, all ? `${format(start + 1)}–${format(start + rows.length)}` : ""),
    button("Previous", () => turn(page - 1), { disabled: page === 0 }),
    button("Next", () => turn(page + 1), { disabled: page === last }),
  );
}
