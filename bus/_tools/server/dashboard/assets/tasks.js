// The list of tasks, with search and filters.

import { cancelAll } from "./controls.js";
import { h } from "./dom.js";
import { clipped, duration, money, now } from "./format.js";
import { getExactly } from "./http.js";
import { chosenTenant, pageAddress, parameter, refresh, setParameters } from "./live.js";
import { CANCELLABLE, REASONS, STATUSES, spoken } from "./statuses.js";
import { ofShownTenant, tenantLine } from "./tenants.js";
import { action, badge, choice, command, empty, heading, search, table, taskLink, when } from "./widgets.js";

const AGES = [
  ["", "Any time"],
  ["1", "Last hour"],
  ["24", "Last 24 hours"],
  ["168", "Last 7 days"],
];

const CHILDREN = [
  ["", "with children"],
  ["true", "roots only"],
];

function outcome({ status, error, result, result_bytes, progress, finished_at }) {
  if (error) return h("span.reason", clipped(error, 300));
  if (result !== null) return h("span.reason.id", clipped(JSON.stringify(result), 300));
  if (progress !== null && !finished_at) return h("span.reason.id.faint", clipped(JSON.stringify(progress), 300));
  return h("span.faint", result_bytes > 4 ? "A large result" : REASONS[status]);
}

function row(task) {
  const took = ((task.finished_at ? Date.parse(task.finished_at) : now()) - Date.parse(task.created_at)) / 1000;
  const cost = Number(task.cost) > 0 && money(task.cost);
  return {
    key: task.task_id,
    cells: [
      [
        taskLink(task.task_id),
        task.parent_id && h("p.faint", "child of ", taskLink(task.parent_id)),
        tenantLine(task.tenant, "tasks"),
      ],
      task.type,
      badge(task.status),
      outcome(task),
      when(task.created_at),
      duration(took),
      cost,
    ],
  };
}

export function tasks() {
  const earlier = () => history.state?.earlier ?? []; // the cursors of the pages before this one
  const go = (changes, cursors) => (setParameters(changes, { earlier: cursors }), refresh());
  const filter = (changes) => go({ ...changes, cursor: null }, []);
  const given = (name, options) => options.find(([value]) => value === parameter(name))?.[0] ?? "";
  const statuses = [["", "all"], ...STATUSES.map((status) => [status, spoken(status)])];

  const hidesChildren = () => parameter("roots") === "true";

  function selection() {
    const hours = given("hours", AGES);
    const since = hours && new Date(now() - hours * 3600e3).toISOString();
    const roots = hidesChildren() || null;
    return { status: given("status", statuses), q: parameter("q"), since, roots, tenant: chosenTenant() };
  }

  const load = () => getExactly("api/tasks", { ...selection(), cursor: parameter("cursor"), limit: 50 });

  function cancelling(items) {
    const { status } = selection();
    const isOffered = items.length > 0 && CANCELLABLE.includes(status);
    // The address gets a search only after a pause in the typing.
    const typed = () => document.querySelector(".filters [type=search]").value.trim();
    const label = status === "completed" ? "Cancel their outstanding work…" : `Cancel ${status} tasks…`;
    return isOffered && action(label, () => cancelAll({ ...selection(), q: typed() }));
  }

  const filters = () =>
    h(
      "div.filters",
      search("Search ids, types, results and errors", parameter("q"), (q) => filter({ q })),
      choice("Status", statuses, given("status", statuses), (status) => filter({ status })),
      h(
        "select",
        { "aria-label": "Started", onchange: ({ target }) => filter({ hours: target.value }) },
        AGES.map(([value, label]) => h("option", { value, selected: value === given("hours", AGES) }, label)),
      ),
      choice("Children", CHILDREN, hidesChildren() ? "true" : "", (roots) => filter({ roots })),
    );

  const nothing = () =>
    ["q", "status", "hours", "roots", "cursor"].some(parameter)
      ? empty("No task matches", h("p", h("a", { href: pageAddress("tasks") }, "Clear the search and filters")))
      : empty(
          `There are no tasks${ofShownTenant()} yet`,
          h("p", "A task is one job, with all the messages that follow from it."),
          command("postbus publish TYPE JSON --start"),
        );

  function pages(next) {
    const cursor = parameter("cursor");
    if (!next && !cursor) return null;
    const newer = () => go({ cursor: earlier().at(-1) }, earlier().slice(0, -1));
    const older = () => next === parameter("cursor") || go({ cursor: next }, [...earlier(), cursor]);
    // An address that was passed on does not say which page came before it.
    const isWayBackKnown = !cursor || earlier().at(-1) !== undefined;
    return h(
      "div.pager",
      h("button", { disabled: !cursor, onclick: newer }, isWayBackKnown ? "Newer" : "Newest"),
      h("button", { disabled: !next, onclick: older }, "Older"),
    );
  }

  const columns = ["Task", "Began with", "Status", "Result, error or progress", "Started", "#Duration", "#Cost"];
  return {
    title: "Tasks",
    load,
    view: ({ items, next_cursor }) => [
      heading("Tasks", null, cancelling(items)),
      filters(),
      h("section.card", items.length ? table("Tasks", columns, items.map(row)) : nothing()),
      pages(next_cursor),
    ],
  };
}
