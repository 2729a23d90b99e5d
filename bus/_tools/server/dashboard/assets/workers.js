// The running workers, and each agent's mail.

import { h } from "./dom.js";
import { duration, now } from "./format.js";
import { get } from "./http.js";
import { chosenTenant, pageAddress } from "./live.js";
import { amount, command, empty, heading, table, when } from "./widgets.js";

const health = ({ is_live }) =>
  h("span.badge", { class: is_live ? "good" : "bad" }, is_live ? "alive" : "not answering");

function workerTable(rows) {
  if (!rows.length) {
    return empty(
      "No worker is running",
      h("p", "Messages are kept until one starts."),
      command("postbus worker MODULE:BUS"),
    );
  }
  const cells = (row) => [
    h("span.id", row.worker),
    health(row),
    row.pid === null ? "over HTTP" : `${row.host}, pid ${row.pid}`,
    row.agents.join(", "),
    amount(row.running),
    when(row.started_at),
    when(row.last_seen),
  ];
  const columns = ["Worker", "Health", "Process", "Agents", "#Running", "Started", "Last seen"];
  return [
    table(
      "Workers",
      columns,
      rows.map((row) => ({ key: row.worker, cells: cells(row) })),
    ),
    rows.some((row) => !row.is_live) &&
      h(
        "p.faint",
        "Any live worker takes over from one that does not answer. So does ",
        h("code", "postbus sweep"),
        ".",
      ),
  ];
}

function limits({ concurrency, rate_count, rate_seconds }) {
  const parts = [concurrency && `${concurrency} at once`, rate_count && `${rate_count} per ${duration(rate_seconds)}`];
  return parts.filter(Boolean).join(", ") || h("span.faint", "none");
}

function agentTable(rows) {
  const cells = (row) => [
    h("b", row.agent),
    row.workers && !row.unserved
      ? row.workers
      : h("span.badge", { class: row.unserved ? "bad" : "plain" }, row.workers ? "none for some types" : "no worker"),
    amount(row.running),
    amount(row.backlog),
    row.since ? duration((now() - Date.parse(row.since)) / 1000) : h("span.faint", "–"),
    amount(row.later),
    row.dead ? h("a", { href: pageAddress("dead-letters") }, amount(row.dead)) : amount(0),
    limits(row),
  ];
  const counts = ["#Workers", "#Running", "#Backlog", "#Oldest wait", "#Not yet due", "#Dead letters"];
  const columns = ["Agent", ...counts, "Limits"];
  return table(
    "Agents",
    columns,
    rows.map((row) => ({ key: row.agent, cells: cells(row) })),
  );
}

export const workers = () => ({
  title: "Workers",
  load: () => get("dashboard/workers"),
  view: (data) => [
    heading("Workers", chosenTenant() && "Workers serve all tenants, so the tenant filter does not apply here."),
    h("section.card", workerTable(data.workers)),
    data.agents.length > 0 && [h("div.heading", h("h2", "Agents")), h("section.card", agentTable(data.agents))],
  ],
});
