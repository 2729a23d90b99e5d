// One task: why it is where it is, and all that happened in it.

import { control } from "./controls.js";
import { h } from "./dom.js";
import { fork } from "./fork.js";
import { clipped, duration, money, now, number } from "./format.js";
import { interventions } from "./history.js";
import { get } from "./http.js";
import { pageAddress, parameter, redraw, refresh, setParameters } from "./live.js";
import { outline } from "./outline.js";
import { STATUSES } from "./statuses.js";
import { stream } from "./stream.js";
import { cost, states, transcript } from "./task-tabs.js";
import { tenantLink } from "./tenants.js";
import { timeline } from "./timeline.js";
import { byStatus, children, undos } from "./tree.js";
import { verdict } from "./verdict.js";
import { action, badge, choice, empty, facts, heading, pager, taskLink, when } from "./widgets.js";

const TABS = [
  ["timeline", "Timeline"],
  ["children", "Children"],
  ["states", "State"],
  ["transcript", "Transcript"],
  ["cost", "Cost"],
  ["log", "What people did"],
];
const PAGED = { children, states, transcript };

const spent = (whole, own, written) => [written(whole), own < whole && h("span.faint", ` (its own: ${written(own)})`)];

function header(task) {
  const counts = byStatus(task.children.counts);
  const { task_id: id, status, finished_at, created_at } = task;
  const took = ((finished_at ? Date.parse(finished_at) : now()) - Date.parse(created_at)) / 1000;
  return [
    heading(
      [h("span.id", clipped(id, 200)), " ", badge(status)],
      null,
      action("Fork…", () => fork(task)),
      task.is_active && !task.is_paused && action("Pause…", () => control(task, "pause")),
      task.may_cancel && action("Cancel…", () => control(task, "cancel")),
    ),
    facts(
      ["Tenant", tenantLink(task.tenant, "tasks")],
      ["Parent", task.parent_id && taskLink(task.parent_id)],
      ["Began with", task.messages[0]?.type],
      ["Started", when(created_at)],
      [finished_at ? "Took" : "Open for", duration(took)],
      ["Deadline", when(task.deadline)],
      ["Messages", number(task.messages.length)],
      ["Children", task.children.total && h("a", { href: pageAddress("task", { id, tab: "children" }) }, counts)],
      ["Tokens", task.tokens && spent(task.tokens, task.own_tokens, number)],
      ["Cost", Number(task.cost) && spent(task.cost, task.own_cost, money)],
      ["Progress", task.progress_preview && h("span.id", task.progress_preview)],
    ),
  ];
}

export function task() {
  const id = parameter("id") ?? "";
  const events = stream(id);
  const deliveries = timeline();
  const tab = () => TABS.find(([name]) => name === parameter("tab"))?.[0] ?? "timeline";
  const childStatus = () => STATUSES.find((status) => status === parameter("status")) ?? "";
  let offset = 0;

  async function load() {
    const name = tab();
    const [found, page] = await Promise.all([
      get("dashboard/task", { id, q: deliveries.sought() }),
      name in PAGED && get(`dashboard/${name}`, { id, offset, status: childStatus() }),
    ]).catch((error) => (error.status === 404 ? [{ task: null }] : Promise.reject(error)));
    events.follow(["running", "waiting"].includes(found.task?.status));
    return { task: found.task && { ...found.task, outline: outline(found.task.messages) }, page: { ...page, name } };
  }

  function open(name) {
    offset = 0;
    setParameters({ tab: name === "timeline" ? null : name, status: null });
    redraw();
    if (name in PAGED) refresh();
  }

  function reveal(row) {
    open("timeline");
    deliveries.reveal(row);
    document.querySelector(".delivery[aria-expanded=true]")?.focus();
    document.querySelector(".inspector")?.scrollIntoView({ block: "nearest" });
  }

  function body({ task: found, page }) {
    const name = tab();
    if (name === "timeline") return [deliveries.view(found), undos(found, reveal)];
    const card = (content) => h("section.card.list", { key: name }, content);
    if (!(name in PAGED)) return card(name === "cost" ? cost(found) : interventions(found));
    if (page.name !== name) return h("p.loading", "Loading…");
    const choose = (status) => ((offset = 0), setParameters({ status }), refresh());
    const content = name === "children" ? children(page, childStatus(), choose) : PAGED[name](page, id);
    return [card(content), pager(offset, page.size, page.total, (to) => ((offset = to), refresh()))];
  }

  const tabs = (found) => TABS.filter(([name]) => name !== "children" || found.children.total || name === tab());

  const missing = () => [
    heading("No such task"),
    h(
      "section.card",
      empty(
        ["There is no task ", h("span.id", clipped(id, 200))],
        h("p", "It may have been pruned. ", h("a", { href: pageAddress("tasks") }, "Search the tasks")),
      ),
    ),
  ];

  return {
    title: clipped(id, 60) || "Task",
    parent: "tasks",
    load,
    close: events.close,
    view: (data) =>
      data.task
        ? [
            header(data.task),
            verdict(data.task, reveal),
            events.view(data.task),
            h("div.tabs", choice("Views of the task", tabs(data.task), tab(), open)),
            body(data),
          ]
        : missing(),
  };
}
