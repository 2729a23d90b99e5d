// The dialog that forks a task.

import { checkedJson, confirm, field } from "./dialog.js";
import { h } from "./dom.js";
import { post, taskApi } from "./http.js";
import { pageAddress } from "./live.js";

const lines = (text) => text.split("\n").filter(Boolean);

export function fork({ task_id, messages }) {
  const steps = messages.flatMap((message) => message.deliveries).flatMap((delivery) => delivery.steps);
  const names = new Set(steps.filter((step) => step.kind !== "retry").map((step) => step.name));
  // One id for the dialog, so that a second press after a lost answer makes no second fork.
  const id = Array.from(crypto.getRandomValues(new Uint8Array(16)), (byte) => byte.toString(16).padStart(2, "0")).join("");
  const area = (name, rows) => h("textarea", { name, rows, spellcheck: "false" });
  confirm({
    title: `Fork ${task_id}?`,
    body: [
      h("p", "A new task reuses the work before the step, and runs the rest. This one stays as it is."),
      field(
        "From",
        h(
          "select",
          { name: "from_step" },
          h("option", { value: "" }, "The start"),
          [...names].map((name) => h("option", { value: name }, name)),
        ),
      ),
      field("Another first message", area("payload", 4), "Its payload, as JSON. Leave it empty to keep the message."),
      field("Unsafe steps to repeat", area("repeat", 1), "One name on each line. Their effects happen a second time."),
    ],
    verb: "Fork the task",
    act: async ({ from_step, payload, repeat }) => {
      const fields = JSON.stringify({ from_step: from_step || null, task_id: id, repeat: lines(repeat) });
      const body = payload.trim() ? `{"payload":${checkedJson(payload)},${fields.slice(1)}` : fields;
      const { notes } = await post(taskApi(task_id, "fork"), body);
      const link = h("a", { href: pageAddress("task", { id }) });
      document.body.append(link);
      link.click(); // the page's own navigation, which keeps the notes on show
      link.remove();
      return ["This is the fork.", ...notes].join(" ");
    },
  });
}
