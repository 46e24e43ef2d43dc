// What surrounds a page: its title, badge, notices and download buttons.

import { h, update } from "./dom.js";

const [title, badge, notices, actions] = ["title", "badge", "notices", "actions"].map((id) => document.getElementById(id));
export const main = document.getElementById("page");

// Why an answer was counted live, in a viewer's words. It is exact either way.
const REASONS = [
  [/^LiveRequested$/, "as asked"],
  [/^(NotEnabled|Missing|NoRollup|UnsupportedPipeline)$/, "not stored yet"],
  [/SwitchOff$/, "stored counts are switched off"],
  [/^Shadow$/, "stored counts are on trial"],
  [/^(Stale|Rebuilding|SourceChanged)$/, "stored counts are being rebuilt"],
  [/^(Incompatible|UncountedDocuments)$/, "stored counts do not fit the data"],
  [/CapacityExceeded$/, "too large to store"],
  [/^(FamilyFenced|PendingWrites)$/, "a change is under way"],
  [/^Stream/, "stored counts are catching up"],
];

const messages = new Map();

/** Each topic has at most one message, which stays until that topic clears it. */
export function notify(topic, message) {
  if (message) messages.set(topic, message);
  else messages.delete(topic);
  update(notices, [...new Set(messages.values())].map((it) => h("p", { class: "warning", role: "alert" }, it)));
}

export function showTitle(text) {
  title.textContent = text ?? "Statistics";
  document.title = text ? `${text} · Truetally` : "Truetally";
}

export function timeOf(revision) {
  const date = new Date(1000 * Number(revision.split(".")[0]));
  const isToday = date.toDateString() === new Date().toDateString();
  return date.toLocaleString(undefined, { dateStyle: isToday ? undefined : "medium", timeStyle: "medium" });
}

/** `doubt` says why the figures may be old. Without one, the badge says how they were counted. */
export function showBadge({ asOf, liveReason }, doubt) {
  const reason = REASONS.find(([pattern]) => pattern.test(liveReason))?.[1];
  const source = liveReason ? `Counted live${reason ? ` (${reason})` : ""}` : "Stored";
  badge.className = `badge ${doubt ? "amber" : liveReason ? "blue" : "green"}`;
  badge.textContent = `${doubt ?? source} · as of ${timeOf(asOf)}`;
  badge.hidden = false;
}

/** `files` are [label, name, a function that fetches it]. */
export function offer(files) {
  update(actions, files.map(([label, ...file]) => h("button", { type: "button", onclick: () => download(...file) }, label)));
}

async function download(name, fetchFile) {
  notify("download", null);
  try {
    const href = URL.createObjectURL(await fetchFile());
    h("a", { href, download: name }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60_000);
  } catch (error) {
    notify("download", `The download failed. ${error.message}`);
  }
}

export function clear() {
  messages.clear();
  for (const part of [notices, actions, main]) part.replaceChildren();
  main.className = "";
  badge.hidden = true;
  showTitle(null);
}
