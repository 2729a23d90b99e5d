// Who answered, repaired or steered what, and when.

import { h } from "./dom.js";
import { address, get } from "./http.js";
import { chosenTenant, offset, pageAddress, parameter, refresh, setParameters } from "./live.js";
import { choice, empty, heading, search, table, taskLink } from "./widgets.js";

const KINDS = [
  ["", "All"],
  ["answers", "Answers and signals"],
];

const cells = ({ at, actor, event, detail }) => [
  h("time", { datetime: at }, new Date(at).toLocaleString()),
  actor ?? h("span.faint", "not recorded"),
  event,
  h("span.prose", detail),
];

const nobody = () => empty("Nobody has stepped in", h("p", "Answers, signals, repairs and changes of control show here."));

export const interventions = ({ log, task_id }) =>
  log.length
    ? [
        table(
          "What people did",
          ["When", "Who", "What", "Detail"],
          log.map((record) => ({ cells: cells(record) })),
        ),
        h("article", h("a", { href: pageAddress("history", { q: task_id.slice(0, 200) }) }, "The whole records")),
      ]
    : nobody();

function row(record) {
  const { at, place, is_signal, task_id } = record;
  const whole = h("a", { href: address("dashboard/record", { at, place, is_signal }), download: true }, "Download");
  return { key: `${is_signal} ${place}`, cells: [...cells(record), taskLink(task_id), whole] };
}

export function history() {
  const change = (parameters) => (setParameters({ offset: null, ...parameters }), refresh());
  const step = (label, to, isOff) => h("button", { disabled: isOff, onclick: () => change({ offset: to || null }) }, label);
  return {
    title: "History",
    load: () =>
      get("dashboard/history", {
        q: parameter("q"),
        answers: parameter("only") === "answers",
        offset: offset(),
        tenant: chosenTenant(),
      }),
    view: ({ items, size, has_more }) => [
      heading("History", "What people did, the latest first."),
      h(
        "div.filters",
        search("Search people, tasks and answers", parameter("q"), (q) => change({ q })),
        choice("Kinds of record", KINDS, parameter("only") ?? "", (only) => change({ only: only || null })),
      ),
      h(
        "section.card.list",
        items.length
          ? table("History", ["When", "Who", "What", "Detail", "Task", "Whole record"], items.map(row))
          : parameter("q")
            ? empty("No record matches")
            : nobody(),
      ),
      (has_more || offset() > 0) &&
        h("div.pager", step("Newer", Math.max(0, offset() - size), !offset()), step("Older", offset() + size, !has_more)),
    ],
  };
}
