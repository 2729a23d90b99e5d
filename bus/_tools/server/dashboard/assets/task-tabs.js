// The tabs of a task beside its timeline.

import { h } from "./dom.js";
import { bytes, clipped, money, number } from "./format.js";
import { address } from "./http.js";
import { bus } from "./live.js";
import { BUDGET_PARTS, setBudget, setPrice } from "./controls.js";
import { folded, json, stored } from "./values.js";
import { action, command, empty, table, when } from "./widgets.js";

export function states({ items }) {
  if (!items.length)
    return empty(
      "No agent keeps state for this task",
      h("p", "An agent with state shows here once it has handled one of the task's messages."),
    );
  return items.map(({ agent, tenant, key, updated_at, is_shared }) => {
    const value = () => stored({ kind: "state", agent, tenant, key }, updated_at);
    return h(
      "article",
      { key: `${agent} ${key}` },
      h("h2", agent, " ", h("span.id.faint", clipped(key, 120))),
      h("p.faint", "Updated ", when(updated_at), is_shared && ". Other tasks with this key share it."),
      items.length > 5 ? folded(`state ${agent} ${key}`, "State", value) : value(),
    );
  });
}

export function transcript({ items }, taskId) {
  if (!items.length)
    return empty("This task has no conversation", h("p", "The turns of a team's conversation show here."));
  const whole = ({ conversation, position }) =>
    `${address("dashboard/value", { kind: "turn", id: taskId, key: conversation, name: position })}&whole=true`;
  const turn = (each) =>
    h(
      "li",
      { key: each.position },
      h("div", h("b", each.speaker), h("p.faint", when(each.said_at))),
      h(
        "div",
        h(
          "p.prose",
          each.text,
          each.is_cut && [
            `… (${bytes(each.bytes)}) `,
            h("a", { href: whole(each), download: true }, "Download it whole"),
          ],
        ),
        each.data !== null && json(each.data),
        each.handoff && h("p.faint", `Hands off to ${each.handoff}.`),
      ),
    );
  const conversations = [...Map.groupBy(items, (each) => each.conversation)];
  return conversations.map(([name, turns]) =>
    h("article", { key: name }, h("h2.id.faint", name), h("ol.turns", turns.map(turn))),
  );
}

export function cost(task) {
  const limits = Object.entries(BUDGET_PARTS).flatMap(([name, { label, written }]) => {
    const { spent, limit, forgiven = 0 } = task.budget[name];
    if (limit === null) return [];
    const text = `${label}: ${written(spent - forgiven)} of ${written(limit)}${forgiven ? " since it was stopped" : ""}`;
    return h("label.budget", h("span", text), h("progress", { max: limit, value: spent - forgiven }));
  });
  const mayRunAgain = task.is_active || !(task.is_final || task.status === "completed");
  const rows = task.usage.map((row) => ({ key: row.agent, cells: [row.agent, number(row.tokens), money(row.cost)] }));
  const [tokens, price] = [task.tokens - task.own_tokens, task.cost - task.own_cost];
  if (task.children.total) rows.push({ cells: [h("i", "Its descendants"), number(tokens), money(Math.max(price, 0))] });
  const total = { cells: [h("b", "Total"), h("b", number(task.tokens)), h("b", money(task.cost))] };
  return [
    rows.length || task.tokens || Number(task.cost)
      ? table("Cost by agent", ["Agent", "#Tokens", "#Cost"], [...rows, total])
      : empty(
          "Nothing was spent",
          h("p", "Assistants report what they use, and any handler can:"),
          command("ctx.spend(tokens=1200, cost=0.03)"),
        ),
    task.unpriced_model &&
      h(
        "article",
        h("p", `The cost leaves out ${task.unpriced_model}, which has no known price.`),
        !bus.tenant && action("State the price…", () => setPrice(task)),
      ),
    h(
      "article",
      h("h2", "Budget"),
      limits.length ? limits : h("p.faint", "It has no limits."),
      mayRunAgain && action(limits.length ? "Change the budget…" : "Set a budget…", () => setBudget(task)),
    ),
  ];
}
