// One project's routes, as one token's holder.

const MAX_SELECTIONS = 100;
const HISTORY_LIMIT = 50;
const MAX_HISTORY_BLOCKS = 1000;
// The sidecar sends a comment every 15 seconds, so a longer silence is a dead connection.
const SILENCE_MS = 45_000;

export class Refusal extends Error {
  constructor(status, { error, message }) {
    super(message ?? `The sidecar answered with status ${status}.`);
    this.status = status;
    this.code = error;
  }
}

// Sums are exact at any size, which a JavaScript number is not.
function exactly(key, value, context) {
  const isHuge = Number.isInteger(value) && !Number.isSafeInteger(value);
  return isHuge && /^-?\d+$/.test(context?.source) ? BigInt(context.source) : value;
}

export class Api {
  constructor(project, token, signal) {
    this.base = `api/projects/${encodeURIComponent(project)}/statistics/`;
    this.token = token;
    this.signal = signal;
  }

  async send(route, { body, headers, signal = this.signal } = {}) {
    const response = await fetch(this.base + route, {
      method: body ? "POST" : "GET",
      headers: { Authorization: `Bearer ${this.token}`, ...headers },
      body: body && JSON.stringify(body),
      signal,
    });
    if (!response.ok) throw new Refusal(response.status, await response.json().catch(() => ({})));
    return response;
  }

  async json(route, body) {
    const signal = AbortSignal.any([this.signal, AbortSignal.timeout(4 * SILENCE_MS)]);
    return JSON.parse(await (await this.send(route, { body, signal })).text(), exactly);
  }

  /** One bundle for each hundred selections. */
  async bundles(selections) {
    const bundles = [];
    for (let start = 0; start < selections.length; start += MAX_SELECTIONS) {
      const body = { selections: selections.slice(start, start + MAX_SELECTIONS), consumer: "dashboard" };
      bundles.push(await this.json("current/query", body));
    }
    return bundles;
  }

  /** Every checkpoint, oldest first. */
  async history(selections) {
    const limit = Math.min(HISTORY_LIMIT, Math.floor(MAX_HISTORY_BLOCKS / selections.length));
    const items = [];
    let cursor = null;
    do {
      const page = await this.json("history/query", { selections, limit, cursor });
      items.push(...page.items);
      cursor = page.next_cursor;
    } while (cursor);
    return items.reverse();
  }

  /** Yields the fields of each frame. EventSource cannot send a token. */
  async *events(lastId) {
    const silence = new AbortController();
    const signal = AbortSignal.any([this.signal, silence.signal]);
    const watch = () => setTimeout(() => silence.abort(), SILENCE_MS);
    let timer = watch();
    // A browser allows a site only six connections, so a hidden tab gives its own up.
    document.addEventListener("visibilitychange", () => silence.abort(), { signal });
    try {
      const headers = lastId ? { "Last-Event-ID": lastId } : {};
      const response = await this.send("events", { headers, signal });
      const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
      for (let text = "", read; !(read = await reader.read()).done; ) {
        clearTimeout(timer);
        timer = watch();
        const frames = (text + read.value).split("\n\n");
        text = frames.pop();
        yield* frames.map(fieldsOf);
      }
    } finally {
      clearTimeout(timer);
      silence.abort();
    }
  }
}

function fieldsOf(frame) {
  return Object.fromEntries([...frame.matchAll(/^(\w+): (.*)$/gm)].map((line) => line.slice(1)));
}
