// Lines and bars, drawn by Chart.js.

import "./vendor/chart-4.6.4.umd.min.js";
import { element, h } from "./dom.js";
import { format } from "./values.js";

export const TONES = ["blue", "green", "amber", "rose", "violet", "cyan", "brown", "sky"];
export const DAY_MS = 86_400_000;

const MAX_TICKS = 7;
// Over a longer span, a label needs its year.
const BRIEF_TICKS_MS = 300 * DAY_MS;
const TICK_WIDTH = 130;
const COMPACT = new Intl.NumberFormat(undefined, { notation: "compact", maximumSignificantDigits: 4 });
const darkness = matchMedia("(prefers-color-scheme: dark)");

class Plot extends HTMLElement {
  repaint = () => this.show(this.content);

  connectedCallback() {
    this.replaceChildren(element("canvas"));
    darkness.addEventListener("change", this.repaint);
    this.repaint();
  }

  disconnectedCallback() {
    darkness.removeEventListener("change", this.repaint);
    this.chart?.destroy();
    this.chart = null;
  }

  /** `content` makes a Chart.js configuration, given a way to look up the theme's colours. */
  show(content) {
    this.content = content;
    const config = content((name) => this.colour(name));
    if (this.chart?.config.type !== config.type) {
      this.chart?.destroy();
      this.chart = new Chart(this.firstChild, config);
      return;
    }
    // A series that the viewer has hidden stays hidden.
    const { datasets } = this.chart.data;
    const hidden = new Set(datasets.filter((_, index) => !this.chart.isDatasetVisible(index)).map((it) => it.label));
    for (const it of config.data.datasets) it.hidden = hidden.has(it.label) && config.data.datasets.length > 1;
    Object.assign(this.chart, { data: config.data, options: config.options });
    this.chart.update();
  }

  colour(name) {
    this.firstChild.style.color = `var(--${name})`;
    return getComputedStyle(this.firstChild).color;
  }
}

customElements.define("tally-chart", Plot);
Chart.defaults.font.family = "system-ui, sans-serif";

function plot(description, content, style) {
  return Object.assign(h("tally-chart", { role: "img", "aria-label": description, style }), { content });
}

function commonOptions(colour, series, title) {
  const label = ({ dataset, raw }) => ` ${dataset.label}: ${format(raw.exact)}`;
  const labels = { color: colour("quiet"), usePointStyle: true, boxWidth: 6, boxHeight: 6, padding: 14 };
  return {
    animation: false,
    maintainAspectRatio: false,
    plugins: {
      legend: { display: series.length > 1, position: "bottom", align: "start", labels },
      tooltip: { usePointStyle: true, boxWidth: 8, boxHeight: 8, callbacks: { title, label } },
    },
  };
}

function valueAxis(colour, series) {
  const isWhole = series.every((it) => it.values.every((value) => Number.isInteger(Number(value ?? 0))));
  const callback = (value, _, all) => (all.some((it) => Math.abs(it.value) >= 10_000) ? COMPACT.format(value) : format(value));
  const ticks = { color: colour("quiet"), maxTicksLimit: 6, maxRotation: 0, precision: isWhole ? 0 : undefined, callback };
  return { beginAtZero: true, border: { display: false }, grid: { color: colour("line"), tickLength: 0 }, ticks: { ...ticks, padding: 8 } };
}

const numberOf = (value) => (value == null ? null : Number(value));

/**
 * `times` are in milliseconds, oldest first. `series` are { label, tone, values }, with a value or
 * null for each time, and no line crosses a null. `spell` writes a time, and `ticks` may be labelled.
 */
export function lines(times, series, { spell, spellTick = spell, ticks = times }) {
  const isAlone = (values, index) => values[index - 1] == null && values[index + 1] == null;
  const dataset = (colour, { label, tone, values }) => ({
    label,
    data: values.map((value, index) => ({ x: times[index], y: numberOf(value), exact: value })),
    borderColor: colour(tone),
    backgroundColor: colour(tone),
    borderWidth: times.length > 200 ? 1.25 : 2,
    pointRadius: values.map((_, index) => (times.length <= 16 || isAlone(values, index) ? 2.5 : 0)),
    clip: 6,
    fill: series.length === 1 && { target: "origin", above: colour(tone).replace(")", ", 0.1)"), below: "transparent" },
  });
  const afterBuildTicks = (axis) => {
    const gaps = Math.max(1, Math.min(MAX_TICKS, Math.floor(axis.chart.width / TICK_WIDTH)));
    const step = Math.max(1, Math.ceil((ticks.length - 1) / gaps));
    axis.ticks = ticks.filter((_, index) => (ticks.length - 1 - index) % step === 0).map((value) => ({ value }));
  };
  const margin = times[0] === times.at(-1) ? DAY_MS : 0;
  return plot(`${series.map((it) => it.label).join(", ")} over time`, (colour) => ({
    type: "line",
    data: { datasets: series.map((it) => dataset(colour, it)) },
    options: {
      ...commonOptions(colour, series, ([item]) => spell(item.parsed.x)),
      interaction: { mode: "index", intersect: false },
      scales: {
        x: {
          type: "linear",
          min: times[0] - margin,
          max: times.at(-1) + margin,
          afterBuildTicks,
          border: { color: colour("line") },
          grid: { drawOnChartArea: false, color: colour("line") },
          ticks: { color: colour("quiet"), maxRotation: 0, callback: (time) => spellTick(time) },
        },
        y: valueAxis(colour, series),
      },
    },
  }));
}

/** One bar for each label and series. `isStacked` suits values that can be added up. */
export function bars(labels, series, { isStacked = false } = {}) {
  const dataset = (colour, { label, tone, values }) => ({
    label,
    data: values.map((value, index) => ({ x: numberOf(value), y: index, exact: value })),
    backgroundColor: colour(tone),
    borderRadius: 3,
    maxBarThickness: 22,
  });
  function shorten(index) {
    const most = Math.floor(this.chart.width / 22);
    return labels[index].length > most ? `${labels[index].slice(0, most - 1)}…` : labels[index];
  }
  const height = 70 + labels.length * (isStacked ? 30 : 18 + 12 * series.length);
  const config = (colour) => ({
    type: "bar",
    // Places, since two categories can be written alike.
    data: { labels: labels.map((_, index) => `${index}`), datasets: series.map((it) => dataset(colour, it)) },
    options: {
      ...commonOptions(colour, series, ([item]) => labels[item.dataIndex]),
      indexAxis: "y",
      interaction: { mode: "index", axis: "y", intersect: false },
      scales: {
        x: { ...valueAxis(colour, series), stacked: isStacked },
        y: { stacked: isStacked, border: { display: false }, grid: { display: false }, ticks: { color: colour("text"), autoSkip: false, callback: shorten } },
      },
    },
  });
  return plot(`${series.map((it) => it.label).join(", ")} by category`, config, { height: `${height}px` });
}

/**
 * `lines` for evenly spaced periods, of which the empty ones are missing. A line drops to zero
 * there if its values are sums, and breaks otherwise.
 */
export function trend(times, series, { periodMs, slackMs, isSum, spell, spellBriefly }) {
  const places = times.flatMap((time, index) => {
    const missing = index ? Math.round((time - times[index - 1]) / periodMs) - 1 : 0;
    // The first and the last empty period are enough to draw them all.
    const empty = [times[index - 1] + periodMs, time - periodMs].slice(0, Math.max(0, missing));
    return [...empty.map((it) => ({ time: it })), { time, index }];
  });
  const filled = series.map((it) => ({ ...it, values: places.map(({ index }) => it.values[index] ?? (isSum ? 0 : null)) }));
  const periods = Math.round((times.at(-1) - times[0]) / periodMs);
  const step = Math.max(1, Math.ceil(periods / 1000));
  const starts = new Map(places.map(({ time }) => [Math.round((time - times[0]) / periodMs), time]));
  const tickAt = (period) => starts.get(period) ?? times[0] + period * periodMs;
  const ticks = Array.from({ length: Math.floor(periods / step) + 1 }, (_, index) => tickAt(index * step));
  // Months and days differ in length, so a computed time is named by the period that it falls well inside.
  const named = (spell) => (time) => spell(time + slackMs);
  const spellTick = times.at(-1) - times[0] < BRIEF_TICKS_MS ? spellBriefly : spell;
  return lines(places.map((it) => it.time), filled, { spell: named(spell), spellTick: named(spellTick), ticks });
}
