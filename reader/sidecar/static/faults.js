// Loads a catalogue's page, and says in which file and line it went wrong.

import { Refusal, Unreachable } from "./api.js";

const ADDRESS = new URL("page.js", import.meta.url).href;
const IMPORT = /^\s*(?:import|export|\})(?:[^"'`]*\bfrom)?\s*["']([^"']+)["']/;
const ENTRY = /\bexport\s+default\b|\bas\s+default\b/;

class PageFault extends Error {}

async function readSource() {
  const response = await fetch(ADDRESS).catch(() => Promise.reject(new Unreachable()));
  if (!response.ok) throw new Refusal(response.status, await response.json().catch(() => ({})));
  const [, name = "page.js"] = /filename\*=UTF-8''(.+)/.exec(response.headers.get("content-disposition")) ?? [];
  return { name: decodeURIComponent(name), lines: (await response.text()).split("\n") };
}

/** `findLine` is given the lines of the page, and counts from 1. */
async function fault(problem, findLine) {
  const { name, lines } = await readSource();
  const line = await findLine(lines);
  return new PageFault(`${name}${line ? `, line ${line}` : ""}: ${problem.replace(/\.?$/, ".")}`);
}

const entryLine = (lines) => lines.findIndex((it) => ENTRY.test(it)) + 1;

/** The innermost line of the page that the error passed through. */
function lineOf(error) {
  const inStack = `${error?.stack}`.split(`${ADDRESS}:`)[1];
  if (inStack) return parseInt(inStack, 10);
  if (error?.fileName === ADDRESS) return error.lineNumber;
  // Chromium gives a syntax error's place only to the listeners of uncaught errors.
  let line = 0;
  const listen = (event) => {
    event.preventDefault();
    event.stopImmediatePropagation();
    if (event.filename === ADDRESS) line = event.lineno;
  };
  addEventListener("error", listen, { capture: true, once: true });
  reportError(error);
  return line;
}

/** A browser names no line for a module that it cannot fetch. */
async function missingImport() {
  for (const [index, line] of (await readSource()).lines.entries()) {
    const [, name] = IMPORT.exec(line) ?? [];
    if (name && !(/^\.?\.?\//.test(name) && (await import(name).then(() => true, () => false)))) {
      return fault(`"${name}" cannot be imported. A page is one file, and is given all that it needs.`, () => index + 1);
    }
  }
  return null;
}

/** The error as the viewer is told it. The sidecar's refusals are not the page's fault. */
export async function located(error) {
  if ([PageFault, Refusal, Unreachable].some((kind) => error instanceof kind)) return error;
  const line = lineOf(error);
  return fault(`${error}`, (lines) => line || entryLine(lines));
}

export async function loadPage() {
  const page = await import(ADDRESS).catch(async (error) => {
    throw (await missingImport()) ?? (await located(error));
  });
  if (typeof page.default === "function") return page;
  throw await fault("The page must export a function as its default.", (lines) => entryLine(lines) || 1);
}

export async function drawPage(page, given) {
  let content;
  try {
    content = await page.default(given);
  } catch (error) {
    throw await located(error);
  }
  if (content === undefined) throw await fault("The page's function returned nothing. Return its elements.", entryLine);
  const parts = [content].flat(Infinity);
  if (parts.some((it) => it instanceof Promise)) throw await fault("The page returned a promise among its elements. Await it.", entryLine);
  if (parts.some((it) => it instanceof Object && !(it instanceof Node))) throw await fault("The page returned an object that is no element.", entryLine);
  return content;
}

/** Tells of errors in the page's handlers and timers, which no drawing would catch. */
export function watchPage(signal, tell) {
  const hear = async (error) => `${error?.stack}`.includes(ADDRESS) && tell((await located(error)).message);
  addEventListener("error", (event) => hear(event.error), { signal });
  addEventListener("unhandledrejection", (event) => hear(event.reason), { signal });
}
