// Signs in, draws the catalogue's page, and draws it again whenever an event says to.

import { Api, Refusal } from "./api.js";
import * as cataloguePage from "./page.js";
import * as ui from "./ui.js";

const MIN_REDRAW_MS = 250;
const MAX_RETRY_MS = 10_000;
// A checkpoint changes no current answer, so no event announces one.
const HISTORY_MS = 10_000;
const ANY_REVISION = "~";

const [title, badge, actions, problem, form, page] = ["title", "badge", "actions", "problem", "sign-in", "page"]
  .map((id) => document.getElementById(id));
const pause = (ms) => new Promise((resume) => setTimeout(resume, ms));
const timeOf = (revision) => 1000 * Number(revision.split(".")[0]);
const explain = (error) => (error instanceof Refusal ? error.message : `The page could not be updated (${error.message}).`);

class Dashboard {
  state = {};
  histories = new Map();
  asOf = "";
  wanted = "";
  scopesWanted = "";
  isConnected = null;

  constructor(project, token) {
    this.project = project;
    this.ending = new AbortController();
    this.api = new Api(project, token, this.ending.signal);
    this.redraw();
    this.listen();
  }

  get isOpen() {
    return !this.ending.signal.aborted;
  }

  get lacksScopes() {
    return !this.scopes || this.scopesWanted > this.scopes.as_of;
  }

  hear({ revision, scope }) {
    const mayChangeScopes = scope !== "family" || !cataloguePage.scopesFollowSettings;
    if (mayChangeScopes && revision > this.scopesWanted) this.scopesWanted = revision;
    this.redraw(revision);
  }

  /** One drawing runs at a time, and a revision that it already shows causes no other. */
  async redraw(revision = ANY_REVISION) {
    if (revision > this.wanted) this.wanted = revision;
    if (this.isDrawing) return;
    this.isDrawing = true;
    for (let failures = 0; this.isOpen && (this.wanted > this.asOf || this.lacksScopes); ) {
      const started = performance.now();
      this.wanted = "";
      try {
        await this.draw();
        failures = 0;
      } catch (error) {
        this.fail(error, ++failures);
      }
      const elapsed = performance.now() - started;
      await pause(Math.min(MAX_RETRY_MS, Math.max(elapsed, MIN_REDRAW_MS * 2 ** failures)));
    }
    this.isDrawing = false;
  }

  async draw() {
    if (this.lacksScopes) {
      this.scopesWanted = "";
      this.scopes = await this.api.json("scopes");
    }
    const { scopes } = this;
    const bundles = [];
    const content = await cataloguePage.default({
      ...scopes,
      ui,
      state: this.state,
      redraw: () => this.redraw(),
      query: async (selections) => {
        const answered = await this.api.bundles(selections);
        bundles.push(...answered);
        return answered.flatMap((bundle) => bundle.blocks);
      },
      history: (block) => this.history(block, bundles),
    });
    if (!this.isOpen) return;
    this.asOf = bundles.map((bundle) => bundle.as_of).sort()[0] ?? scopes.as_of;
    this.bundles = bundles;
    title.textContent = scopes.labels[""] ?? this.project;
    document.title = `${title.textContent} · Truetally`;
    for (const button of actions.querySelectorAll("[data-format]")) button.hidden = !scopes.is_admin;
    ui.update(page, ui.element("main", {}, omissions(bundles), content));
    this.showProblem(null);
  }

  /** A block's values at each checkpoint, and then now. */
  async history({ metric, scope, values }, bundles) {
    const key = JSON.stringify([metric, scope]);
    if (!(performance.now() - this.histories.get(key)?.readAt < HISTORY_MS)) {
      this.histories.set(key, { items: await this.api.history([{ metric, scope }]), readAt: performance.now() });
    }
    const points = this.histories.get(key).items
      .map((item) => ({ time: Date.parse(item.observed_at), values: item.blocks?.[0]?.values ?? null }));
    const now = Math.max(...bundles.map((it) => Date.parse(it.observed_at)), ...points.map((it) => it.time));
    return [...points, { time: now, values }];
  }

  fail(error, failures) {
    if (!this.isOpen) return;
    if (error.status === 401) return signOut(error.message);
    this.scopes = null;
    // A scope can vanish between the list and the query, which the next drawing mends.
    if (error.status !== 404 || failures > 1) this.showProblem(explain(error));
  }

  async listen() {
    for (let lastId, failures = 0; this.isOpen; failures++) {
      while (document.hidden) {
        await new Promise((resume) => document.addEventListener("visibilitychange", resume, { once: true }));
      }
      try {
        for await (const event of this.api.events(lastId)) {
          failures = 0;
          this.showConnection(true);
          if (event.data) this.hear(JSON.parse(event.data));
          // A first connection tells nothing of what came before it.
          else if (!lastId) this.hear({ revision: event.id, scope: "project" });
          lastId = event.id ?? lastId;
        }
      } catch (error) {
        if (this.isOpen && [401, 404].includes(error.status)) signOut(error.message);
      }
      if (this.isOpen) this.showConnection(false);
      await pause(Math.min(MAX_RETRY_MS, 250 * 2 ** failures) * (1 + Math.random()));
    }
  }

  showConnection(isConnected) {
    this.isConnected = isConnected;
    this.showBadge();
  }

  showProblem(message) {
    say(message);
    page.classList.toggle("outdated", Boolean(message));
    this.showBadge();
  }

  showBadge() {
    badge.hidden = !this.bundles?.length;
    if (badge.hidden) return;
    const live = this.bundles.find((bundle) => bundle.read_source !== "Materialized");
    const when = new Date(timeOf(this.asOf)).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "medium" });
    const isCut = this.isConnected === false;
    badge.className = `badge ${isCut ? "amber" : live ? "blue" : "green"}`;
    badge.textContent = [live ? `Live (${live.fallback_reason})` : "Stored", `as of ${when}`, isCut && "reconnecting"]
      .filter(Boolean).join(" · ");
  }

  async download(format) {
    try {
      const file = await (await this.api.send(`export?format=${format}`)).blob();
      const href = URL.createObjectURL(file);
      ui.element("a", { href, download: `${this.project}-statistics.${format}` }).click();
      setTimeout(() => URL.revokeObjectURL(href), 60_000);
    } catch (error) {
      say(explain(error));
    }
  }
}

function omissions(bundles) {
  const counts = bundles.flatMap((bundle) => bundle.blocks).map((block) => block.values.unclassified?.count ?? 0);
  const most = counts.reduce((a, b) => Math.max(a, b), 0);
  return most > 0 && ui.warning(`Some figures leave out documents that fit no category: at least ${ui.format(most)}. An admin's query names them.`);
}

function say(message) {
  problem.hidden = !message;
  problem.textContent = message ?? "";
}

let dashboard = null;

function show(project, token, message) {
  dashboard?.ending.abort();
  dashboard = project && token ? new Dashboard(project, token) : null;
  if (token) sessionStorage.setItem("truetally-token", token);
  else sessionStorage.removeItem("truetally-token");
  // The token leaves the address bar, so that a copied link does not carry it.
  history.replaceState(null, "", project ? `#${new URLSearchParams({ project })}` : location.pathname);
  form.elements.project.value = project ?? "";
  form.elements.token.value = dashboard ? "" : (token ?? "");
  form.hidden = Boolean(dashboard);
  actions.hidden = !dashboard;
  badge.hidden = true;
  title.textContent = "Statistics";
  document.title = "Truetally";
  page.replaceChildren(dashboard ? ui.note("Loading…") : "");
  say(message);
}

function signOut(message) {
  show(dashboard.project, null, message);
}

function showFromAddress() {
  const given = new URLSearchParams(location.hash.slice(1));
  show(given.get("project"), given.get("token") ?? sessionStorage.getItem("truetally-token"));
}

form.onsubmit = (event) => {
  event.preventDefault();
  show(form.elements.project.value, form.elements.token.value.trim().replace(/^Bearer\s+/i, ""));
};
actions.onclick = ({ target }) => {
  if (target.dataset.format) dashboard.download(target.dataset.format);
  if (target.id === "sign-out") signOut();
};
window.onhashchange = showFromAddress;
showFromAddress();
