// What a waiting handler asks, and the dialogs that answer it. Card and dialog show the same.

import { confirm, field } from "./dialog.js";
import { h } from "./dom.js";
import { clipped, number } from "./format.js";
import { valueForm } from "./forms.js";
import { address, post } from "./http.js";
import { tenantLink } from "./tenants.js";
import { json } from "./values.js";
import { action, badge, taskLink, when } from "./widgets.js";

export function title({ agent, name, question }) {
  if (question === "turn") return `It is ${agent}'s turn to speak`;
  return question === "approval" ? `${agent} asks for approval` : `${agent} waits for ${name}`;
}

export function standing(wait) {
  const tenant = tenantLink(wait.tenant, "approvals");
  return h(
    "p.faint",
    taskLink(wait.task_id),
    " ",
    badge(wait.status),
    tenant && [" · tenant ", tenant],
    " · asked ",
    when(wait.asked_at),
    wait.wake_at && [" · times out ", when(wait.wake_at)],
  );
}

export function asked(wait) {
  const whole = address("dashboard/question", { task: wait.task_id, id: wait.wait_id });
  const cut = (text, length) =>
    [...text].length < length &&
    h(
      "p.note",
      `This is only the start of ${number(length)} characters. `,
      h("a", { href: whole, download: true }, "Download it whole"),
    );
  return h(
    "div.asked",
    wait.prompt === null
      ? h("p.reason.id", `${wait.type} ${wait.payload_preview}`, wait.is_payload_cut && " … (cut: the message has more)")
      : [h("p.prose", wait.prompt), cut(wait.prompt, wait.prompt_length)],
    wait.details !== null && [json(wait.details), cut(wait.details, wait.details_length)],
    wait.earlier_answer && [h("p.note", "An earlier question was answered, which does not count for this one:"), h("pre", wait.earlier_answer)],
    wait.set_aside && [h("p.note", "This was sent, and set aside:"), h("pre", wait.set_aside)],
  );
}

function ask(wait, verb, { body, read }, kind) {
  confirm({
    title: `${verb}: ${title(wait)}`,
    body: [standing(wait), asked(wait), body],
    verb,
    kind,
    act: async (values) => {
      await post(`api/waits/${wait.wait_id}/answer`, `{"value": ${read(values)}}`);
      return `Sent the answer to ${clipped(wait.task_id, 80)}.`;
    },
  });
}

const decision = (approved) => ({
  body: field("Your reason, if any", h("input", { name: "reason", autocomplete: "off" })),
  read: ({ reason }) => JSON.stringify({ approved, reason: reason || undefined }),
});

const constant = (wait, text) => ({ body: h("p", `${wait.agent} gets the value `, h("code", text), "."), read: () => text });

const turn = (wait) => ({
  body: field(`What ${wait.agent} says`, h("textarea", { name: "text", rows: 6, required: true })),
  read: ({ text }) => JSON.stringify(text),
});

/** A button that sends a fixed value exists only where the wait says what that value means. */
export function answerButtons(wait) {
  const button = (label, verb, form, look, kind) => action(`${label}…`, () => ask(wait, verb, form(), kind), look);
  if (wait.question === "approval")
    return [
      button("Approve", "Approve", () => decision(true), "primary"),
      button("Reject", "Reject", () => decision(false), null, "danger"),
    ];
  if (wait.schema !== null && JSON.parse(wait.schema).type === "boolean")
    return [
      button("Yes", "Yes", () => constant(wait, "true"), "primary"),
      button("No", "No", () => constant(wait, "false"), null, "danger"),
    ];
  return [
    wait.question === "turn"
      ? button("Reply", "Reply", () => turn(wait), "primary")
      : button("Answer", "Send", () => valueForm(wait.schema, "The answer"), "primary"),
    wait.schema !== null && button("As JSON", "Send", () => valueForm(null, "The answer")),
  ];
}
