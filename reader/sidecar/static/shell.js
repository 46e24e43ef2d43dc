// Signs in, and opens the project or the rollup that the address names.

import { Api } from "./api.js";
import { h, update } from "./dom.js";
import * as frame from "./frame.js";
import { Live } from "./live.js";
import { ProjectScreen } from "./project.js";
import { RollupScreen } from "./rollup.js";
import * as session from "./session.js";
import { note } from "./ui.js";
import { heading } from "./values.js";

const RETRY_MS = 3000;

const [form, places, signOut] = ["sign-in", "places", "sign-out"].map((id) => document.getElementById(id));
let visit = new AbortController();

function beginVisit() {
  visit.abort();
  visit = new AbortController();
  frame.clear();
  form.hidden = true;
  signOut.hidden = !session.keptToken();
  return visit.signal;
}

/** A new token replaces the kept one only once the sidecar has accepted it. */
async function open(address, givenToken) {
  const signal = beginVisit();
  session.writeAddress(address);
  let token;
  try {
    token = session.cleanToken(givenToken ?? "") || session.keptToken();
  } catch (damage) {
    return ask(address, damage.message);
  }
  if (!token) return ask(address);
  if (!session.keptToken()) session.keepToken(token);
  frame.main.append(note("Loading…"));
  try {
    return await enter(address, token, signal);
  } catch (error) {
    if (signal.aborted) return null;
    if (error.status === 401 || error.status === 404) return refuse(address, token, error);
    frame.main.replaceChildren();
    frame.notify("page", error.message);
    return setTimeout(() => signal.aborted || open(address, token), RETRY_MS);
  }
}

async function enter(address, token, signal) {
  // A project opens without this list, so its failure matters only if there is no project to open.
  const listing = new Api("api/", token, signal).json("rollups").then((it) => it.items);
  const rollups = address.project && !address.rollup ? await listing.catch(() => []) : await listing;
  if (!signal.aborted) showPlaces(rollups, {});
  const rollup = address.rollup || (address.project ? null : rollups[0]?.name);
  // Beside a rollup, a project is only offered as another page.
  const opening = address.project ? openProject(address.project, token, signal) : null;
  const project = await (rollup ? opening?.catch(() => null) : opening);
  const screen = rollup ? await RollupScreen.open(rollup, rollups, address, token, signal) : project;
  signal.throwIfAborted();

  if (token !== session.keptToken()) session.rememberProject(null);
  session.keepToken(token);
  if (project) session.rememberProject({ id: project.id, title: project.title });
  if (!rollup && screen) session.writeAddress({ project: screen.id });
  showPlaces(rollups, rollup ? { rollup } : { project: screen?.id });
  if (!screen) return ask(address, "This token reads no rollup. To open a project, give its id.");
  signOut.hidden = false;
  frame.showTitle(screen.title);
  return new Live(screen, signal, (refusal) => refuse(address, token, refusal));
}

/** An id may really end in a space, so it is trimmed only if there is no such project. */
function openProject(id, token, signal) {
  const trimmed = id.replace(/^[\s\p{Cf}]+|[\s\p{Cf}]+$/gu, "");
  return ProjectScreen.open(id, token, signal).catch((error) => {
    if (error.status === 404 && trimmed && trimmed !== id) return ProjectScreen.open(trimmed, token, signal);
    throw error;
  });
}

function refuse(address, token, { status, message }) {
  if (status === 404) {
    const what = address.rollup ? `rollup “${address.rollup}”` : `project “${address.project}”`;
    return ask(address, `There is no ${what} that this token may read. Check the name, or ask for access.`);
  }
  if (token === session.keptToken()) forget();
  return ask(address, message);
}

function forget() {
  session.keepToken(null);
  session.rememberProject(null);
  places.replaceChildren();
}

function ask(address, message) {
  beginVisit();
  const { project, token } = form.elements;
  const isSignedIn = Boolean(session.keptToken());
  project.value = address.rollup ? "" : (address.project ?? "");
  Object.assign(token, { value: "", required: !isSignedIn, placeholder: isSignedIn ? "Leave empty to keep the present one" : "" });
  form.hidden = false;
  form.onsubmit = (event) => {
    event.preventDefault();
    const { project: _, ...rollupView } = address;
    open(project.value.trim() ? { project: project.value } : rollupView, token.value);
  };
  frame.notify("page", message);
}

function showPlaces(rollups, here) {
  const project = session.lastProject();
  const all = [...rollups.map(({ name }) => [heading(name), { rollup: name }]), ...(project ? [[project.title, { project: project.id }]] : [])];
  const link = ([label, address]) => {
    const href = session.addressOf(address);
    return h("a", { href, "aria-current": href === session.addressOf(here) ? "page" : null }, label);
  };
  update(places, all.some(([, it]) => session.addressOf(it) !== session.addressOf(here)) && all.map(link));
}

function openFromAddress() {
  // The token leaves the address bar, so that a copied link does not carry it.
  const { token, ...address } = session.readAddress();
  open(address, token);
}

signOut.onclick = () => {
  forget();
  ask(session.readAddress());
};
window.onhashchange = openFromAddress;
openFromAddress();
