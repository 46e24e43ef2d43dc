// Keeps a screen current: draws it, draws it again when an event says to, and says when it cannot.

import { Refusal, Unreachable } from "./api.js";
import { isInUse, update } from "./dom.js";
import * as frame from "./frame.js";

const MIN_REDRAW_MS = 250;
const MAX_RETRY_MS = 5000;
const SLOW_MS = 2000;
const ANY_REVISION = "~";

const pause = (ms) => new Promise((resume) => setTimeout(resume, ms));
const backoff = (failures) => Math.min(MAX_RETRY_MS, MIN_REDRAW_MS * 2 ** failures);
const OUTAGE = "The database cannot be reached.";
const CUT = new Unreachable().message;

/**
 * A screen has an `api`, may `hear(event)`, and has `draw()`, which gives
 * { content, title, files, asOf, liveReason }, or null if the viewer has asked for another view.
 * `leave` is called with the refusal once the token no longer gives access.
 */
export class Live {
  shown = null;
  wanted = "";
  // Why changes cannot be heard of, and why the last drawing failed.
  deafness = null;
  failure = null;
  isListening = false;
  isSlow = false;

  constructor(screen, signal, leave) {
    Object.assign(this, { screen, signal, leave });
    screen.redraw = () => {
      this.hurry?.();
      this.redraw();
    };
    this.redraw();
    this.listen();
  }

  get isOpen() {
    return !this.signal.aborted;
  }

  /** One drawing runs at a time, and a revision that it already shows causes no other. */
  async redraw(revision = ANY_REVISION) {
    if (revision > this.wanted) this.wanted = revision;
    if (this.isDrawing) return;
    this.isDrawing = true;
    for (let failures = 0; this.isOpen && (this.wanted > (this.shown?.asOf ?? "") || this.screen.isBehind); ) {
      const started = performance.now();
      const hurried = new Promise((resume) => (this.hurry = resume));
      this.wanted = "";
      failures = (await this.draw(failures)) ? 0 : failures + 1;
      if (failures) this.wanted = ANY_REVISION;
      await Promise.race([hurried, pause(Math.max(Math.min(MAX_RETRY_MS, performance.now() - started), backoff(failures)))]);
    }
    this.isDrawing = false;
  }

  async draw(failures) {
    const timer = setTimeout(() => this.report({ isSlow: true }), SLOW_MS);
    try {
      const drawing = await this.screen.draw();
      while (this.isOpen && isInUse(frame.main)) await pause(50);
      if (this.isOpen && drawing) this.show(drawing);
      return true;
    } catch (error) {
      // A scope can vanish between the list and the query, which the next drawing mends.
      if (error.status === 401) this.end(error);
      else if (error.status !== 404 || failures) this.report({ failure: describe(error), isSlow: false });
      return false;
    } finally {
      clearTimeout(timer);
    }
  }

  show({ content, title, files, ...shown }) {
    update(frame.main, content);
    frame.showTitle(title);
    frame.offer(files);
    this.report({ shown: shown.asOf ? shown : null, failure: null, isSlow: false });
  }

  async listen() {
    for (let lastId, failures = 0; this.isOpen; failures++) {
      while (document.hidden) {
        await new Promise((resume) => document.addEventListener("visibilitychange", resume, { once: true }));
      }
      let deafness = null;
      try {
        for await (const { id, data } of this.screen.api.events(lastId)) {
          if (!this.isListening) this.report({ isListening: true, deafness: null });
          if (data) this.hear(JSON.parse(data));
          // A first connection tells nothing of what came before it.
          else if (!lastId) this.hear({ revision: id, scope: "project" });
          [lastId, failures] = [id ?? lastId, 0];
        }
      } catch (error) {
        if ([401, 404].includes(error.status)) this.end(error);
        if (!document.hidden) deafness = error instanceof Refusal ? describe(error) : CUT;
      }
      this.report({ isListening: false, deafness });
      await pause(backoff(failures) * (0.5 + Math.random()));
    }
  }

  hear(event) {
    if (event.scope === "outage") return this.report({ deafness: OUTAGE });
    this.screen.hear?.(event);
    if (event.scope !== "recovered") return this.redraw(event.revision);
    this.report({ deafness: null });
    return this.screen.redraw();
  }

  end(refusal) {
    if (this.isOpen) this.leave(refusal);
  }

  /** The badge is green only while a change would be heard of and drawn. */
  report(facts) {
    Object.assign(this, facts);
    if (!this.isOpen) return;
    const trouble = this.failure ?? this.deafness;
    const age = this.shown ? ` These figures are from ${frame.timeOf(this.shown.asOf)}, and may be out of date.` : "";
    frame.notify("page", trouble && trouble + age);
    frame.main.classList.toggle("outdated", Boolean(trouble));
    if (!this.shown) return trouble && frame.main.replaceChildren();
    const doubt = trouble ? "Not up to date" : this.isSlow ? "Updating" : this.isListening ? null : "Connecting";
    return frame.showBadge(this.shown, doubt);
  }
}

function describe(error) {
  if (["ServerUnreachable", "StatisticsBundleSnapshotUnavailable"].includes(error.code)) return OUTAGE;
  // These come from a proxy whose sidecar is away.
  return [502, 503, 504].includes(error.status) && !error.code ? CUT : error.message;
}
