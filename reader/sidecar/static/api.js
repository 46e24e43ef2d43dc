// The routes under one address, as one token's holder.

const ANSWER_MS = 180_000;
// The sidecar sends a comment every 5 seconds, so a longer silence is a dead connection.
const SILENCE_MS = 12_000;

export class Refusal extends Error {
  constructor(status, { error, message }) {
    super(message ?? `The server answered with status ${status}.`);
    this.status = status;
    this.code = error;
  }
}

export class Unreachable extends Error {
  constructor() {
    super("The server cannot be reached.");
  }
}

// Sums are exact at any size, which a JavaScript number is not.
function exactly(key, value, context) {
  const isHuge = Number.isInteger(value) && !Number.isSafeInteger(value);
  return isHuge && /^-?\d+$/.test(context?.source) ? BigInt(context.source) : value;
}

const lost = () => Promise.reject(new Unreachable());

export class Api {
  constructor(base, token, signal) {
    this.base = base;
    this.token = token;
    this.signal = signal;
  }

  async send(route, { body, headers, signal = this.signal } = {}) {
    const response = await fetch(this.base + route, {
      method: body ? "POST" : "GET",
      headers: { Authorization: `Bearer ${this.token}`, ...headers },
      body: body && JSON.stringify(body),
      signal,
    }).catch(lost);
    if (!response.ok) throw new Refusal(response.status, await response.json().catch(() => ({})));
    return response;
  }

  /** The answer, and the milliseconds that the sidecar says it took. */
  async timed(route, body) {
    const signal = AbortSignal.any([this.signal, AbortSignal.timeout(ANSWER_MS)]);
    const response = await this.send(route, { body, signal });
    const ms = Number(/dur=([\d.]+)/.exec(response.headers.get("server-timing"))?.[1]);
    return { answer: JSON.parse(await response.text().catch(lost), exactly), ms };
  }

  async json(route, body) {
    return (await this.timed(route, body)).answer;
  }

  async file(route, body) {
    return (await this.send(route, { body })).blob().catch(lost);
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
