// The handlers that wait for a person: an assistant's tool call, or any ctx.wait_for.

import { decide, reply, sendJson } from "./answers.js";
import { h } from "./dom.js";
import { get } from "./http.js";
import { parameter, refresh, setParameters } from "./live.js";
import { folded, json, stored } from "./values.js";
import { action, command, empty, heading, pager, search, taskLink, when } from "./widgets.js";

function question({ agent, signal, tool, prompt }) {
  if (prompt !== null) return `It is ${agent}'s turn to speak`;
  return [agent, tool === null ? " waits for " : " asks to call ", h("code", tool ?? signal)];
}

function subject(wait) {
  if (wait.prompt !== null) return h("pre", wait.prompt);
  if (wait.tool === null) return h("p.reason.id", `${wait.type} ${wait.payload_preview}`);
  return wait.arguments === null
    ? stored({ kind: "arguments", id: wait.task_id, name: wait.signal })
    : json(wait.arguments);
}

export function waitCard(wait) {
  const key = `${wait.delivery_id} ${wait.step}`;
  const place = { kind: "step", id: wait.task_id, message_id: wait.message_id, agent: wait.agent, key: wait.key };
  const step = (name) => [h("h3", `Step ${name}`), stored({ ...place, name })];
  const context = () => [
    h("h3", wait.type),
    stored({ kind: "payload", id: wait.message_id }),
    wait.steps_before.map(step),
  ];
  return h(
    "article.wait",
    { key },
    h(
      "header",
      h(
        "div",
        h("h2", question(wait)),
        h(
          "p.faint",
          taskLink(wait.task_id),
          " · asked ",
          when(wait.asked_at),
          wait.wake_at && [" · times out ", when(wait.wake_at)],
        ),
      ),
      h(
        "div.buttons",
        wait.prompt === null
          ? [action("Approve…", () => decide(wait, true), "primary"), action("Reject…", () => decide(wait, false))]
          : action("Reply…", () => reply(wait), "primary"),
        action("Other value…", () => sendJson(wait)),
      ),
    ),
    subject(wait),
    folded(`wait ${key}`, "Message and latest steps", context),
  );
}

export function approvals() {
  let offset = 0;
  const nothing = () =>
    parameter("q")
      ? empty("No wait matches", h("p", h("a", { href: "approvals" }, "Clear the search")))
      : empty(
          "Nobody is waiting for you",
          h("p", "A tool call that needs approval shows here, and so does a handler in:"),
          command('await ctx.wait_for("decision")'),
        );

  async function load() {
    const data = await get("dashboard/approvals", { q: parameter("q"), offset });
    return data.items.length || !offset ? data : ((offset = 0), load());
  }

  return {
    title: "Approvals",
    load,
    view: ({ items, total, size }) => [
      heading("Approvals", "Handlers that wait for a signal, the longest first."),
      h(
        "div.filters",
        search(
          "Search tasks, agents and signals",
          parameter("q"),
          (q) => ((offset = 0), setParameters({ q }), refresh()),
        ),
      ),
      h("section.card.list", items.length ? items.map(waitCard) : nothing()),
      pager(offset, size, total, (to) => ((offset = to), refresh())),
    ],
  };
}
