// The page of a catalogue that has none of its own: a card for each metric at each kind of scope.

const PAGE_SIZE = 50;
const MAX_ROWS = 500;
const MAX_TIMELINES = 6;

const isRecord = (value) => value !== null && typeof value === "object" && !Array.isArray(value);
const spaced = (name) => name.replace(/[-_]/g, " ");

export default async function draw(page) {
  const groups = [...Map.groupBy(page.selections, (it) => `${it.metric}@${it.scope.split(":")[0]}`)];
  if (!groups.length) return page.ui.note("There are no statistics here that you may read.");
  const shown = groups.flatMap(([key, all]) => all.slice(startOf(page, key, all)).slice(0, PAGE_SIZE));
  const blocks = Map.groupBy(await page.query(shown), (it) => `${it.metric}@${it.scope.split(":")[0]}`);
  const cards = [];
  let timelines = 0;
  for (const [key, all] of groups) {
    const [block] = blocks.get(key);
    const title = `${spaced(block.metric)} · ${spaced(block.scope.split(":")[0])}`;
    if (block.scope.includes(":")) {
      cards.push(page.ui.card(title, pager(page, key, all), scopeTable(page, blocks.get(key))));
    } else {
      cards.push(page.ui.card(title, values(page.ui, block.values)));
      if (numbersOf(page.ui, block.values).length && timelines++ < MAX_TIMELINES) cards.push(await timeline(page, key, block));
    }
  }
  return cards;
}

function startOf({ state }, key, all) {
  return state[key] < all.length ? state[key] : 0;
}

function pager(page, key, all) {
  if (all.length <= PAGE_SIZE) return null;
  const start = startOf(page, key, all);
  const end = Math.min(start + PAGE_SIZE, all.length);
  const choices = [start > 0 && [start - PAGE_SIZE, "Previous"], [start, `${start + 1}–${end} of ${all.length}`], end < all.length && [end, "Next"]];
  return page.ui.tabs(choices.filter(Boolean), start, remember(page, key));
}

function remember({ state, redraw }, key) {
  return (choice) => {
    state[key] = choice;
    redraw();
  };
}

/** [name, value] for everything in nested records. */
function leaves(record, prefix = "") {
  return Object.entries(record)
    .filter(([name, value]) => prefix || name !== "unclassified" || !isRecord(value))
    .flatMap(([name, value]) => (isRecord(value) ? leaves(value, `${prefix}${name} · `) : [[prefix + name, value]]));
}

function numbersOf(ui, record) {
  return leaves(record).filter(([, value]) => ui.isNumber(value)).map(([name]) => name);
}

function values(ui, record) {
  const isRows = (value) => Array.isArray(value) && value.length > 0 && value.every(isRecord);
  const entries = Object.entries(record).filter(([name]) => name !== "unclassified");
  const shapes = new Set(entries.map(([, value]) => isRecord(value) && Object.keys(value).join()));
  if (shapes.size === 1 && !shapes.has(false) && !entries.some(([, row]) => Object.values(row).some(isRecord))) {
    return chartTable(ui, entries.map(([key, row]) => [["", key], ...leaves(row)]));
  }
  const plain = entries.filter(([, value]) => !isRecord(value) && !isRows(value));
  return [
    plain.length > 0 && ui.figures(plain),
    entries.map(([name, value]) => {
      if (isRows(value)) return ui.part(name, chartTable(ui, value.map((row) => leaves(row))));
      if (!isRecord(value)) return null;
      const isRow = Object.values(value).every(isRecord);
      const rows = isRow
        ? Object.entries(value).map(([key, row]) => [["", key], ...leaves(row)])
        : leaves(value).map(([key, leaf]) => [["", key], ["value", leaf]]);
      return ui.part(name, chartTable(ui, rows));
    }),
    !entries.length && ui.note("Nothing has been counted yet."),
  ];
}

function scopeTable({ ui, labels }, blocks) {
  const nameOf = ({ scope }) => labels[scope] ?? scope.slice(scope.indexOf(":") + 1).replaceAll("%3A", ":").replaceAll("%25", "%");
  return chartTable(ui, blocks.map((block) => [["", nameOf(block)], ...leaves(block.values)]));
}

/** Each row is a list of [column, value]. The first column of numbers is also drawn as bars. */
function chartTable(ui, allRows) {
  const rows = allRows.slice(0, MAX_ROWS).map((row) => new Map(row));
  const columns = [...new Set(rows.flatMap((row) => [...row.keys()]))];
  const label = columns.find((name) => rows.every((row) => ui.isNumber(row.get(name))));
  const most = Math.max(...rows.map((row) => Number(row.get(label))));
  const barOf = (row) => (label === undefined ? [] : [ui.bar([{ label, value: row.get(label), tone: "blue" }], most)]);
  const cells = rows.map((row) => [...columns.map((name) => row.get(name)), ...barOf(row)]);
  return [
    ui.table(label === undefined ? columns : [...columns, label], cells),
    allRows.length > MAX_ROWS && ui.note(`The first ${MAX_ROWS} of ${ui.format(allRows.length)} rows. The download has all.`),
  ];
}

async function timeline(page, key, block) {
  const names = numbersOf(page.ui, block.values).slice(0, 12);
  const label = names.includes(page.state[key]) ? page.state[key] : names[0];
  const series = { label, tone: "blue", value: (record) => new Map(leaves(record)).get(label) };
  return page.ui.card(
    `${spaced(block.metric)} over time`,
    page.ui.tabs(names.map((name) => [name, name]), label, remember(page, key)),
    page.ui.timeline(await page.history(block), [series]),
  );
}
