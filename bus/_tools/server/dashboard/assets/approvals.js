// The handlers that wait for a person: in ctx.approve or ctx.wait_for, an assistant's tool call, or a Person.

import { answerButtons, asked, standing, title } from "./answers.js";
import { h } from "./dom.js";
import { get } from "./http.js";
import { chosenTenant, offset, pageAddress, parameter, refresh, setParameters } from "./live.js";
import { discard } from "./remedies.js";
import { folded, stored } from "./values.js";
import { action, command, empty, heading, pager, search } from "./widgets.js";

const giveUp = ({ type, message_id, agent, key }) =>
  discard(`Discard ${type} for ${agent}`, { message_id, agent, key, pending: true });

export function waitCard(wait) {
  const key = wait.wait_id;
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
      h("div", h("h2", title(wait)), standing(wait)),
      h("div.buttons", wait.is_over ? action("Discard…", () => giveUp(wait)) : answerButtons(wait)),
    ),
    asked(wait),
    wait.is_over && h("p.note", "Its task has ended, so it takes no answer."),
    folded(`wait ${key}`, "Message and latest steps", context),
  );
}

export function approvals() {
  const nothing = () =>
    parameter("q")
      ? empty("No wait matches", h("p", h("a", { href: pageAddress("approvals") }, "Clear the search")))
      : empty(
          "Nobody is waiting for you",
          h("p", "A tool call that needs approval shows here, and so does a handler in:"),
          command('await ctx.approve("Refund 20 EUR?")'),
        );

  async function load() {
    const data = await get("dashboard/approvals", { q: parameter("q"), offset: offset(), tenant: chosenTenant() });
    return data.items.length || !offset() ? data : (setParameters({ offset: null }), load());
  }

  return {
    title: "Approvals",
    load,
    view: ({ items, total, size }) => [
      heading(
        "Approvals",
        "Handlers that wait for an answer, the longest first.",
        h("a", { href: pageAddress("history", { only: "answers" }) }, "Earlier answers"),
      ),
      h(
        "div.filters",
        search(
          "Search questions, tasks and agents",
          parameter("q"),
          (q) => (setParameters({ q, offset: null }), refresh()),
        ),
      ),
      h("section.card.list", items.length ? items.map(waitCard) : nothing()),
      pager(offset(), size, total, (to) => (setParameters({ offset: to || null }), refresh())),
    ],
  };
}
