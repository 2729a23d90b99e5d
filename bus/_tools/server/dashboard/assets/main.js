// The frame: the bar, the theme and moving between pages.

import { approvals } from "./approvals.js";
import { deadLetters } from "./dead-letters.js";
import { toast } from "./dialog.js";
import { h, show } from "./dom.js";
import { compact, setClock } from "./format.js";
import { history as records } from "./history.js";
import { get, remove } from "./http.js";
import { bus, chosenTenant, open, pageAddress } from "./live.js";
import { map } from "./map.js";
import { overview } from "./overview.js";
import { task } from "./task.js";
import { tasks } from "./tasks.js";
import { tenantControl } from "./tenants.js";
import { forgetValues } from "./values.js";
import { workers } from "./workers.js";

const PAGES = { "": overview, tasks, task, "dead-letters": deadLetters, approvals, history: records, map, workers };
const THEMES = ["auto", "light", "dark"];

const nameOf = (url) => url.pathname.split("/").at(-1);

function drawBar() {
  const here = nameOf(location) === "task" ? "tasks" : nameOf(location);
  const link = (name, label, count, tone) =>
    h(
      "a",
      { href: pageAddress(name), "aria-current": name === here && "page" },
      label,
      count > 0 && h("span.count", { class: tone }, compact(count)),
    );
  const theme = document.documentElement.dataset.theme;
  show(
    document.getElementById("bar"),
    h("a.brand", { href: pageAddress("") }, h("img", { src: "assets/icon.svg", alt: "", width: 24, height: 24 }), "Postbus"),
    h(
      "nav",
      { "aria-label": "Pages" },
      link("", "Overview"),
      link("tasks", "Tasks"),
      link("dead-letters", "Dead letters", bus.dead_letters, "bad"),
      link("approvals", "Approvals", bus.approvals, "warn"),
      link("history", "History"),
      link("map", "Map"),
      bus.now && !bus.tenant && link("workers", "Workers", bus.workers, "plain"),
    ),
    h(
      "div.tools",
      tenantControl(go),
      bus.now && !bus.may_write && h("span.badge.plain", "Read-only"),
      bus.actor && h("span.faint", { key: "who", title: "What you do goes on record under this name." }, bus.actor),
      bus.may_sign_out && h("button.quiet", { key: "out", onclick: signOut }, "Sign out"),
      h("button.quiet", { onclick: () => setTheme(THEMES[(THEMES.indexOf(theme) + 1) % 3]) }, `Theme: ${theme}`),
    ),
  );
}

function setTheme(theme) {
  localStorage.setItem("postbus-theme", theme);
  document.documentElement.dataset.theme = theme;
  drawBar();
}

async function signOut() {
  try {
    await remove("api/session");
  } catch (error) {
    if (error.status !== 401) return toast(`You are still signed in. ${error.message}`);
  }
  location.reload();
}

async function loadBus() {
  Object.assign(bus, await get("dashboard/bus", { tenant: chosenTenant() }));
  setClock(bus.now);
  drawBar();
}

function visit() {
  document.querySelector("dialog")?.close();
  forgetValues();
  drawBar();
  return open(PAGES[nameOf(location)](), loadBus);
}

function go(url) {
  history.pushState(null, "", url);
  scrollTo(0, 0);
  visit();
}

document.addEventListener("click", (event) => {
  const link = event.target.closest("a[href]");
  if (!link || event.ctrlKey || event.metaKey || event.shiftKey || event.altKey) return;
  if (!Object.hasOwn(PAGES, nameOf(link)) || link.origin !== location.origin) return;
  event.preventDefault();
  if (!link.hash) go(link.href);
  document.getElementById("page").focus({ preventScroll: true });
});

document.addEventListener("keydown", (event) => {
  const search = document.querySelector("input[type=search]");
  if (event.key !== "/" || !search || event.target.matches("input, textarea, select")) return;
  event.preventDefault();
  search.focus();
});

addEventListener("popstate", visit);
visit();
