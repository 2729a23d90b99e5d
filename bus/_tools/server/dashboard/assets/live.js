// Keeps the open page current. A page is { title, load(), view(data) }, and perhaps close() and its `parent`'s name.
// load() gets something to await if it needs `bus` to say who the visitor is.

import { h, show } from "./dom.js";
import { address } from "./http.js";

const POLL = 3000;
const SOONEST = 300;
const PATIENCE = 5000;

let current = null;

/** What the server last said about the whole bus, and about this visitor. */
export const bus = { may_write: false };

export const parameter = (name) => new URLSearchParams(location.search).get(name);

export const chosenTenant = () => parameter("tenant") || null;

/** Every link to a page is made here, so that it keeps the tenant filter. */
export const pageAddress = (page, parameters) => address(page || "./", { ...parameters, tenant: chosenTenant() });

export const offset = () => Math.max(0, parseInt(parameter("offset")) || 0);

/** Filters live in the address, so that a view can be reloaded or passed on. `state` outlasts Back and a reload. */
export function setParameters(changes, state = history.state) {
  const parameters = { ...Object.fromEntries(new URLSearchParams(location.search)), ...changes };
  history.replaceState(state, "", address(location.pathname, parameters));
}

export function open(page, loadBus) {
  if (current) {
    clearTimeout(current.timer);
    current.page.close?.();
  }
  current = { page, loadBus, data: null, took: 0, endedAt: 0 };
  document.title = `${page.title} · Postbus`;
  show(document.getElementById("page"), h("p.loading", "Loading…"));
  return refresh();
}

export function redraw() {
  if (current.data) show(document.getElementById("page"), current.page.view(current.data));
}

/** Loads the page again at once. One load runs at a time, and a call meanwhile causes one more. */
export async function refresh() {
  const visit = current;
  clearTimeout(visit.timer);
  visit.isStale = visit.isLoading;
  if (visit.isLoading) return;
  visit.isLoading = true;
  visit.isNudged = false;
  const began = performance.now();
  // A stopped server keeps its connections open, so nothing fails.
  const silence = setTimeout(() => visit === current && warn("The server does not answer, or is slow."), PATIENCE);
  let failure = null;
  let hadStopped = false;
  try {
    const counts = visit.loadBus().then(() => (hadStopped = performance.now() - began > PATIENCE));
    [visit.data] = await Promise.all([visit.page.load(bus.now ? null : counts), counts]);
  } catch (error) {
    failure = error;
  }
  clearTimeout(silence);
  if (visit !== current) return;
  report(failure);
  redraw();
  const endedAt = performance.now();
  Object.assign(visit, { isLoading: false, endedAt, took: hadStopped ? 0 : endedAt - began });
  if (visit.isStale) return refresh();
  schedule(visit);
}

/** Tells the page that something changed, so that it loads sooner. */
export function nudge() {
  if (current.isNudged) return;
  current.isNudged = true;
  if (!current.isLoading) schedule(current);
}

// A costly page rests in proportion, so that watching a busy bus does not add to its load.
function schedule(visit) {
  clearTimeout(visit.timer);
  const rest = visit.isNudged ? Math.max(SOONEST, 4 * visit.took) : Math.max(POLL, 10 * visit.took);
  const delay = visit.endedAt + Math.min(rest, 30000) - performance.now();
  visit.timer = setTimeout(() => document.hidden || refresh(), delay);
}

function warn(cause, outlook) {
  show(document.getElementById("trouble"), h("p", cause, current.data && " What you see may be out of date.", outlook));
}

function report(failure) {
  if (!failure) return show(document.getElementById("trouble"));
  if (!current.data) show(document.getElementById("page"), unshown(failure));
  const signIn = () => h("button", { onclick: () => location.reload() }, "Sign in");
  if (failure.status === 401) warn(["You are signed out. ", signIn()]);
  else if (failure.status === 0 || failure.status >= 500) warn(failure.message, " Trying again.");
  else if (current.data) warn(failure.message);
  else show(document.getElementById("trouble"));
}

function unshown({ status, message }) {
  const isBadAddress = status === 422 || status === 404 || (status === 403 && chosenTenant() !== null);
  const start = current.page.parent ? pageAddress(current.page.parent) : location.pathname;
  return [
    h("h1", isBadAddress ? "This address is not right" : "This page cannot be shown"),
    h(
      "section.card",
      h("div.empty", h("h2", message), isBadAddress && h("p", h("a", { href: start }, "Start afresh"))),
    ),
  ];
}

document.addEventListener("visibilitychange", () => document.hidden || refresh());
