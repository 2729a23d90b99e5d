// What needs a person, then how the bus is doing.

import { chart, roundTimeTop } from "./chart.js";
import { h } from "./dom.js";
import { compact, counted, duration, number } from "./format.js";
import { get } from "./http.js";
import { bus, chosenTenant, pageAddress, parameter, redraw, refresh, setParameters } from "./live.js";
import { REASONS, STATUSES, spoken, tone } from "./statuses.js";
import { shownTenant, tenantLine } from "./tenants.js";
import { badge, choice, command, empty, heading, table, taskLink, when } from "./widgets.js";

const SPANS = [
  ["15m", "15 min"],
  ["1h", "1 hour"],
  ["6h", "6 hours"],
  ["24h", "24 hours"],
  ["7d", "7 days"],
];

function alerts({ unserved, unrouted, diverged }) {
  const alert = (level, text, page, label) =>
    h("li", { class: level }, h("span", text), page && h("a", { href: pageAddress(page) }, label));
  return [
    ...unserved.map(({ agent, count, since }) =>
      alert(
        "bad",
        [
          "No running worker takes ",
          counted(count, "message"),
          " for ",
          h("b", agent),
          ". The oldest was due ",
          when(since),
          ".",
        ],
        !bus.tenant && "workers",
        "See workers",
      ),
    ),
    bus.dead_letters > 0 &&
      alert(
        "bad",
        `${counted(bus.dead_letters, "delivery", "deliveries")} failed for good.`,
        "dead-letters",
        "See why, and replay",
      ),
    diverged > 0 &&
      alert(
        "bad",
        `${counted(diverged, "handler")}${bus.dead_letters > 1000 ? " or more" : ""} strayed from stored steps.`,
        "dead-letters",
        "See where",
      ),
    unrouted > 0 && alert("warn", `${counted(unrouted, "message")} reached no agent.`, "map", "See the topics"),
    bus.approvals > 0 &&
      alert(
        "warn",
        `${counted(bus.approvals, "handler waits", "handlers wait")} for an answer.`,
        "approvals",
        "Answer",
      ),
  ].filter(Boolean);
}

const UNDOS = { dead: "An undo failed for good.", unrouted: "No agent takes an undo." };

function pause({ loop_found, over_budget, unpriced_model }) {
  if (loop_found) return `${loop_found} Cancel it, give it a budget of messages, or resume it.`;
  if (unpriced_model) return `Its cost budget needs the price of ${unpriced_model}.`;
  return over_budget ? "Its budget is spent." : "Someone paused it.";
}

function reason(task) {
  const { status, error, undo, has_dead_clean_up, holds_work, unrouted_type, unserved_agent } = task;
  if (undo) return `${UNDOS[undo]} It holds up those after it.`;
  if (has_dead_clean_up) return "A handler's clean-up failed for good.";
  if (unserved_agent) return `No running worker takes its message for ${unserved_agent}.`;
  if (holds_work) return `Its outstanding work is paused. ${pause(task)}`;
  if (error) return error;
  if (unrouted_type) return `No agent takes its message ${unrouted_type}.`;
  return status === "paused" ? pause(task) : REASONS[status];
}

function attention(data) {
  const items = alerts(data);
  const rows = data.stuck.map((task) => ({
    key: task.task_id,
    cells: [
      [taskLink(task.task_id), tenantLine(task.tenant, "./")],
      badge(task.unserved_agent ? "no worker" : task.status),
      h("span.reason", reason(task)),
      when(task.created_at),
    ],
  }));
  if (!items.length && !rows.length) {
    if (data.has_messages)
      return h(
        "section.card.calm",
        h("h2", "Nothing needs you"),
        h("p.faint", "No task is stuck, and no mail lacks a worker."),
      );
    if (shownTenant()) return h("section.card", empty(["Nothing is stored for the tenant ", h("span.id", shownTenant())]));
    const advice = [
      h("p", "Start a worker and a task, and they show here at once."),
      command("postbus worker MODULE:BUS"),
      command("postbus publish TYPE JSON --start"),
    ];
    return h("section.card", empty("Nothing has been published yet", advice));
  }
  const more = data.stuck_count - rows.length;
  return h(
    "section.card.attention",
    h("h2", "Needs attention"),
    items.length > 0 && h("ul.alerts", items),
    rows.length > 0 && table("Stuck tasks", ["Task", "Status", "Why", "Started"], rows),
    more > 0 && h("p.faint", `And ${number(more)} more. The counts and links above lead to them.`),
  );
}

const tiles = (counts) =>
  h(
    "nav.tiles",
    { "aria-label": "Tasks by status" },
    STATUSES.map((status) =>
      h(
        "a.card",
        { href: pageAddress("tasks", { status }), class: counts[status] ? tone(status) : "none" },
        h("b", number(counts[status] ?? 0)),
        h("span", spoken(status)),
      ),
    ),
  );

export function overview() {
  let cursor = null;
  const span = () => SPANS.find(([value]) => value === parameter("span"))?.[0] ?? "1h";

  function charts(series) {
    const style = {
      hour: "2-digit",
      minute: "2-digit",
      hourCycle: "h23",
      weekday: series.step > 600 ? "short" : undefined,
    };
    const shared = {
      cursor,
      point: (index) => index === cursor || ((cursor = index), redraw()),
      timeAt: (index) => new Date(Date.parse(series.first) + index * series.step * 1000).toLocaleString("en", style),
    };
    const line = (name, values, color, isBare) => ({ name, values, tone: color, isBare });
    if (series.started) {
      const lines = [line(`in ${duration(series.step)}`, series.started, "busy")];
      return chart({ title: "Tasks started", format: compact, ...shared, lines });
    }
    const flow = [line("handled", series.handled, "busy"), line("published", series.published, "plain", true)];
    return [
      { title: "Throughput", lines: flow, unit: "/min" },
      { title: "Backlog", lines: [line("due and not started", series.backlog, "wait")] },
      {
        title: "Oldest wait",
        lines: [line("since it was due", series.oldest_wait, "warn")],
        format: duration,
        round: roundTimeTop,
      },
      { title: "Failures", lines: [line("failed attempts", series.failed, "bad")], unit: "/min" },
    ].map((own) => chart({ format: compact, ...shared, ...own }));
  }

  async function loadSeries(visitorIsKnown) {
    await visitorIsKnown;
    return get(shownTenant() ? "dashboard/starts" : "dashboard/series", { span: span(), tenant: chosenTenant() });
  }

  return {
    title: "Overview",
    load: (visitorIsKnown) =>
      Promise.all([get("dashboard/overview", { tenant: chosenTenant() }), loadSeries(visitorIsKnown)]),
    view: ([data, series]) => [
      heading("Overview"),
      tiles(data.tasks),
      attention(data),
      h(
        "div.heading",
        h("h2", "Traffic"),
        choice("Period", SPANS, span(), (value) => (setParameters({ span: value }), refresh())),
      ),
      h("div.charts", charts(series)),
    ],
  };
}
