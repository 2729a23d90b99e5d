// Keeps the open page current. A page is { title, load(), view(data) }, and perhaps close().

import { h, show } from "./dom.js";
import { address } from "./http.js";

const POLL = 3000;
const SOONEST = 300;

let current = null;

/** What the server last said about the whole bus, and about this visitor. */
export const bus = { may_write: false };

export const parameter = (name) => new URLSearchParams(location.search).get(name);

/** Filters live in the address, so that a view can be reloaded or passed on. */
export function setParameters(changes) {
  const parameters = { ...Object.fromEntries(new URLSearchParams(location.search)), ...changes };
  history.replaceState(null, "", address(location.pathname, parameters));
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
  let failure = null;
  try {
    [visit.data] = await Promise.all([visit.page.load(), visit.loadBus()]);
  } catch (error) {
    failure = error;
  }
  if (visit !== current) return;
  report(failure, visit.data !== null);
  redraw();
  Object.assign(visit, { isLoading: false, endedAt: performance.now(), took: performance.now() - began });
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

function report(failure, hasData) {
  const banner = document.getElementById("trouble");
  if (!failure) return show(banner);
  if (!hasData) show(document.getElementById("page"));
  const isSignedOut = failure.status === 401;
  const again = failure.status === 0 || failure.status >= 500 ? " Trying again." : "";
  show(
    banner,
    h(
      "p",
      isSignedOut
        ? ["You are signed out. ", h("button", { onclick: () => location.reload() }, "Sign in")]
        : failure.message,
      hasData && " What you see may be out of date.",
      again,
    ),
  );
}

document.addEventListener("visibilitychange", () => document.hidden || refresh());
