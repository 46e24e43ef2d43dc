// A project's screen: gives the catalogue's page its scopes, blocks and history.

import { Api } from "./api.js";
import { drawPage, loadPage, watchPage } from "./faults.js";
import { notify } from "./frame.js";
import * as ui from "./ui.js";
import { isRecord } from "./values.js";

const MAX_SELECTIONS = 100;
const HISTORY_LIMIT = 50;
// A checkpoint changes no current answer, so no event announces one.
const HISTORY_MS = 10_000;

/** Where a block tells of documents that fit no category. A category may have the usual name. */
export const noticeName = (values) => ("unclassified_documents" in values ? "unclassified_documents" : "unclassified");

/** How many documents fit no category. */
export function leftOut({ lifecycle, values }) {
  const notice = values[noticeName(values)];
  const isNotice = isRecord(notice) && Object.keys(notice).every((it) => ["count", "examples"].includes(it));
  return (lifecycle === "Incompatible" && isNotice && notice.count) || 0;
}

export class ProjectScreen {
  state = {};
  histories = new Map();
  scopesWanted = "";

  /** Raises the sidecar's refusal unless the token gives access. */
  static async open(id, token, signal) {
    const api = new Api(`api/projects/${encodeURIComponent(id)}/statistics/`, token, signal);
    const screen = Object.assign(new ProjectScreen(), { id, api, scopes: await api.json("scopes") });
    watchPage(signal, (message) => notify("handler", message));
    return screen;
  }

  get title() {
    return this.scopes.labels[""] ?? this.id;
  }

  get isBehind() {
    return this.scopesWanted > this.scopes.as_of;
  }

  hear({ revision, scope }) {
    const mayChangeScopes = scope !== "family" || !this.page?.scopesFollowSettings;
    if (mayChangeScopes && revision > this.scopesWanted) this.scopesWanted = revision;
  }

  async draw() {
    if (this.isBehind || this.hasFailed) {
      this.scopesWanted = "";
      this.hasFailed = true;
      this.scopes = await this.api.json("scopes");
    }
    this.hasFailed = true;
    this.page ??= await loadPage();
    const bundles = [];
    const content = await drawPage(this.page, {
      ...this.scopes,
      ui,
      state: this.state,
      redraw: () => this.redraw(),
      query: (selections) => this.query(selections, bundles),
      history: (block) => this.history(block, bundles),
    });
    this.hasFailed = false;
    const file = (label, format) => [label, `${this.id}-statistics.${format}`, () => this.api.file(`export?format=${format}`)];
    return {
      content: [omissions(bundles), content],
      title: this.title,
      files: this.scopes.may_export ? [file("Download CSV", "csv"), file("JSON", "json")] : [],
      asOf: bundles.map((it) => it.as_of).sort()[0] ?? this.scopes.as_of,
      liveReason: bundles.find((it) => it.fallback_reason)?.fallback_reason,
    };
  }

  /** One bundle for each hundred selections, which are also added to `bundles`. */
  async query(selections, bundles) {
    const blocks = [];
    for (let start = 0; start < selections.length; start += MAX_SELECTIONS) {
      const body = { selections: selections.slice(start, start + MAX_SELECTIONS), consumer: "dashboard" };
      const bundle = await this.api.json("current/query", body);
      bundles.push(bundle);
      blocks.push(...bundle.blocks);
    }
    return blocks;
  }

  /** A block's values at each checkpoint, and then now. */
  async history({ metric, scope, values }, bundles) {
    const key = JSON.stringify([metric, scope]);
    if (!(performance.now() - this.histories.get(key)?.readAt < HISTORY_MS)) {
      this.histories.set(key, { items: await this.checkpoints({ metric, scope }), readAt: performance.now() });
    }
    const points = this.histories.get(key).items.map((it) => ({ time: Date.parse(it.observed_at), values: it.blocks?.[0]?.values ?? null }));
    const now = Math.max(...bundles.map((it) => Date.parse(it.observed_at)), ...points.map((it) => it.time));
    return [...points, { time: now, values }];
  }

  /** Oldest first. */
  async checkpoints(selection) {
    const items = [];
    let cursor = null;
    do {
      const page = await this.api.json("history/query", { selections: [selection], limit: HISTORY_LIMIT, cursor });
      items.push(...page.items);
      cursor = page.next_cursor;
    } while (cursor);
    return items.reverse();
  }
}

function omissions(bundles) {
  const most = bundles.flatMap((bundle) => bundle.blocks).reduce((most, block) => Math.max(most, leftOut(block)), 0);
  return most > 0 && ui.warning(`Some figures leave out documents that fit no category: at least ${ui.format(most)}. An admin's query names them.`);
}
