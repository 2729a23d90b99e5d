// A task's place in its tree: its children, its joins and its undo messages.

import { h } from "./dom.js";
import { clipped, counted, duration, money, now, number } from "./format.js";
import { spoken } from "./statuses.js";
import { badge, choice, empty, table, taskLink, when } from "./widgets.js";

const MOST_UNDOS = 100;

export const byStatus = (counts) =>
  Object.entries(counts)
    .map(([status, count]) => `${number(count)} ${spoken(status)}`)
    .join(", ");

function child({ task_id, type, status, error, progress_preview, created_at, finished_at, tokens, cost }) {
  const took = ((finished_at ? Date.parse(finished_at) : now()) - Date.parse(created_at)) / 1000;
  return {
    key: task_id,
    cells: [
      taskLink(task_id),
      type,
      badge(status),
      error ? h("span.reason", error) : h("span.reason.id", progress_preview),
      duration(took),
      tokens > 0 && number(tokens),
      Number(cost) > 0 && money(cost),
    ],
  };
}

export function children({ items, counts }, status, choose) {
  const total = Object.values(counts).reduce((sum, count) => sum + count, 0);
  if (!total) return empty("It has no children", h("p", "The tasks that it starts with ctx.start show here."));
  const shown = Object.entries(status ? { ...counts, [status]: counts[status] ?? 0 } : counts);
  const options = shown.map(([name, count]) => [name, `${spoken(name)} ${number(count)}`]);
  const columns = ["Task", "Began with", "Status", "Progress or error", "#Duration", "#Tokens", "#Cost"];
  return [
    h("article", h("div.filters", choice("Status", [["", `all ${number(total)}`], ...options], status, choose))),
    items.length ? table("Children", columns, items.map(child)) : empty("No child is here now"),
  ];
}

export const joinSummary = ({ total, at_least, counts }) =>
  `for ${at_least ? `${number(at_least)} of ` : ""}${counted(total, "task")}${counts ? `: ${byStatus(counts)}` : ""}`;

export function awaited({ pending, pending_count }) {
  const more = pending_count > pending.length && ` and ${number(pending_count - pending.length)} more`;
  const links = pending.map((id, index) => [index > 0 && ", ", taskLink(id)]);
  return pending.length > 0 && h("p.awaited", "Yet to end: ", links, more);
}

/** What a delivery has to do with a join or an undo, for its line in the timeline. */
export function role({ undos }, { message, delivery }) {
  const undo = undos.find(({ message_id }) => message_id === message.message_id);
  const join = delivery.steps?.findLast((step) => step.join?.counts)?.join;
  return undo ? `undoes ${clipped(undo.step, 40)}` : join && `waits for ${counted(join.pending_count, "task")}`;
}

export function undos(task, reveal) {
  if (!task.undos.length) return null;
  const line = ({ step, type, status, message_id, published_at, payload_preview }) => {
    const row = message_id && task.outline.rows.find(({ message }) => message.message_id === message_id);
    return {
      cells: [
        h("span.id", clipped(step, 80)),
        h("span.reason", h("b", clipped(type, 80)), " ", h("span.faint.id", payload_preview)),
        badge(status),
        when(published_at),
        row && h("button", { onclick: () => reveal(row) }, "Show"),
      ],
    };
  };
  const first = Math.max(0, task.undos.findIndex(({ status }) => !["done", "discarded"].includes(status)));
  const from = Math.max(0, Math.min(first, task.undos.length - MOST_UNDOS));
  const shown = task.undos.slice(from, from + MOST_UNDOS);
  return h(
    "section.card.list",
    { key: "undos" },
    h(
      "article",
      h("h2", "Undo"),
      h("p.faint", "If the task is cancelled, times out or calls ctx.fail, these go out in this order, each once the last is handled."),
      shown.length < task.undos.length &&
        h("p.faint", `These are ${number(shown.length)} of ${number(task.undos.length)}. postbus show lists all.`),
    ),
    table("Undo messages", ["Step", "Message", "Status", "Published", "Delivery"], shown.map(line)),
  );
}
