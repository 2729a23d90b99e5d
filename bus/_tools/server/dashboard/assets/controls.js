// The dialogs that steer tasks.

import { confirm, field } from "./dialog.js";
import { h } from "./dom.js";
import { counted, money, number } from "./format.js";
import { get, post, taskApi } from "./http.js";
import { spoken } from "./statuses.js";
import { ofShownTenant } from "./tenants.js";

// Each has its verb, its effect, and that on a task which has ended.
const CONTROLS = {
  pause: ["Pause", "Nothing more of it starts until it is resumed.", "None of its outstanding work starts until it is resumed."],
  resume: ["Resume", "Its deliveries run again.", "Its outstanding work goes on."],
  cancel: [
    "Cancel",
    "Its handlers are stopped, and its steps that have an undo are undone. This is final: a cancelled task cannot be replayed.",
    "Its outstanding work is stopped, for good.",
  ],
};

export function control({ task_id: id, status, has_ended, children }, name) {
  const [verb, effect, effectIfEnded] = CONTROLS[name];
  confirm({
    title: `${verb} ${has_ended ? "the outstanding work of " : ""}${id}?`,
    body: h(
      "p",
      has_ended ? `${effectIfEnded} The task stays ${spoken(status)}.` : effect,
      children.total > 0 && " This reaches its descendants too.",
    ),
    verb: `${verb} the ${has_ended ? "work" : "task"}`,
    kind: name === "cancel" ? "danger" : "primary",
    act: async () => {
      const change = await post(taskApi(id, name));
      return has_ended ? `Done. The task stays ${spoken(change.status)}.` : `The task's status is now: ${change.status}.`;
    },
  });
}

/** Cancels the tasks that the dialog listed, and of those only the ones that still have the status. */
export function cancelAll(filters) {
  const { status } = filters;
  const haveEnded = status === "completed";
  const work = haveEnded ? "the outstanding work of " : "";
  let listed = null;
  confirm({
    title: `Cancel ${work}the ${status} tasks${ofShownTenant()}${filters.q || filters.since || filters.roots ? " that match" : ""}?`,
    body: [
      filters.q && h("p", "The search is ", h("b.id", filters.q), "."),
      haveEnded
        ? h("p", "Their unfinished deliveries and descendants are stopped, for good. They stay completed.")
        : h("p", "Their handlers and descendants are stopped. This is final: a cancelled task cannot be replayed."),
    ],
    verb: haveEnded ? "Cancel this work" : "Cancel these tasks",
    kind: "danger",
    preview: async () => {
      const { task_ids, is_cut } = await get("dashboard/cancellable", filters);
      listed = task_ids;
      if (!listed.length) return h("p", haveEnded ? "None has work outstanding." : `No ${status} task is left to cancel.`);
      return [
        haveEnded
          ? h("p", `Work is outstanding in ${counted(listed.length, "task")}:`)
          : h("p", `${counted(listed.length, "task")} would be cancelled, if still ${status}:`),
        h(
          "ul.listing",
          { tabindex: 0, "aria-label": "Tasks to cancel" },
          listed.map((id) => h("li.id", id)),
        ),
        is_cut && h("p.note", "There are more. These are the newest."),
        status === "failed" && h("p.faint", "Those that a handler ended with ctx.fail stay failed, and are listed only if they have work outstanding."),
      ];
    },
    act: async () => {
      if (!listed) throw new Error("The tasks are not listed yet, so nothing was cancelled.");
      const { items } = await post("api/cancel", { task_ids: listed, status });
      const left = items.filter((item) => !item.changed).length;
      const rest = left ? ` Left ${number(left)} alone, as ${haveEnded ? "nothing is outstanding" : `no longer ${status}`}.` : "";
      return `Cancelled ${work}${counted(items.length - left, "task")}.${rest}`;
    },
  });
}

export const BUDGET_PARTS = {
  messages: { label: "Messages", written: number, step: 1 },
  tokens: { label: "Tokens", written: number, step: 1 },
  cost: { label: "Cost", written: money, step: "any" },
};

export function setBudget({ task_id, budget }) {
  const fields = Object.entries(BUDGET_PARTS).map(([name, { label, written, step }]) => {
    const { spent, limit, forgiven = 0 } = budget[name];
    const range = { min: step === 1 ? 1 : 0, step, required: limit !== null };
    return field(
      spent === null ? label : `${label} (${written(spent - forgiven)} spent${forgiven ? " since it was stopped" : ""})`,
      h("input", { name, type: "number", value: limit, placeholder: limit === null && "No limit", ...range }),
    );
  });
  confirm({
    title: `Set the budget of ${task_id}`,
    body: [h("p", "Each limit is a total, and counts from the task's start."), fields],
    verb: "Set the budget",
    act: async (values) => {
      // Someone else may have set the other limits since the dialog opened.
      const limits = Object.entries(values)
        .filter(([name, value]) => value && (budget[name].limit === null || Number(value) !== Number(budget[name].limit)))
        .map(([name, value]) => [name, Number(value)]);
      if (!limits.length) throw new Error("Change at least one limit.");
      const { paused_because } = await post(taskApi(task_id, "budget"), Object.fromEntries(limits));
      if (paused_because) throw new Error(`The budget is set, but the task is paused. ${paused_because}`);
      return "The budget is set.";
    },
  });
}

export function setPrice({ unpriced_model: model }) {
  const amount = (name) =>
    field(`A million ${name} tokens`, h("input", { name, type: "number", min: 0, step: "any", required: true }));
  confirm({
    title: `State the price of ${model}`,
    body: [h("p", "It holds for every task, and for the calls that had no price."), amount("input"), amount("output")],
    verb: "Set the price",
    act: async ({ input, output }) => {
      await post("api/prices", { model, input: Number(input), output: Number(output) });
      return "The price is set.";
    },
  });
}
