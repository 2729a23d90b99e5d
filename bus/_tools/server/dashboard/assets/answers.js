// The dialogs that answer a waiting handler.

import { checkedJson, confirm, field, jsonField } from "./dialog.js";
import { h } from "./dom.js";
import { clipped, counted } from "./format.js";
import { post } from "./http.js";
import { json } from "./values.js";

function answer(wait, verb, body, valueOf, kind) {
  const others = counted(wait.rivals, "other handler of this task waits", "other handlers of this task wait");
  confirm({
    title: `${verb}: ${clipped(wait.tool ?? wait.signal, 80)} in ${clipped(wait.task_id, 80)}`,
    body: [
      body,
      wait.rivals > 0 && h("p.note", `${others} for the same signal. Any one of them may take this answer.`),
    ],
    verb,
    kind,
    act: async (values) => {
      await post("dashboard/answer", { delivery_id: wait.delivery_id, step: wait.step, value: valueOf(values) });
      return `Sent the answer to ${clipped(wait.task_id, 80)}.`;
    },
  });
}

export function decide(wait, approved) {
  const body = [
    wait.arguments !== null && [h("p", "The call's arguments:"), json(wait.arguments)],
    h("p", `${wait.agent} gets the value `, h("code", `{"approved": ${approved}}`), "."),
    !approved && wait.tool !== null && field("A reason for the assistant, if any", h("input", { name: "reason" })),
  ];
  const valueOf = ({ reason }) => JSON.stringify({ approved, reason: reason || undefined });
  answer(wait, approved ? "Approve" : "Reject", body, valueOf, approved ? "primary" : "danger");
}

export function reply(wait) {
  const body = field(`What ${wait.agent} says`, h("textarea", { name: "text", rows: 6, required: true }));
  answer(wait, "Reply", body, ({ text }) => JSON.stringify(text));
}

export function sendJson(wait) {
  const body = jsonField("The value, as JSON", "value", "", `${wait.agent} gets it as the signal ${wait.signal}.`);
  answer(wait, "Send", body, ({ value }) => checkedJson(value));
}
