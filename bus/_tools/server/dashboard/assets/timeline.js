// A task's deliveries in the order of publishing, each with a bar for when it queued, ran and waited.

import { inspector } from "./delivery.js";
import { h, svg } from "./dom.js";
import { clipped, duration, now, number } from "./format.js";
import { graph } from "./graph.js";
import { redraw, refresh } from "./live.js";
import { tone } from "./statuses.js";
import { role } from "./tree.js";
import { badge, choice, empty, pager, search } from "./widgets.js";

const PAGE = 100;
const MOST_MARKS = 30;
const FILTERS = {
  all: () => true,
  unfinished: (row) => row.ended === null,
  "with trouble": (row) => row.isTroubled,
};

function bar(row, first, last) {
  const at = (time) => Math.max(0, Math.min(99.5, (100 * (time - first)) / Math.max(last - first, 1)));
  const span = (kind, from, to) =>
    svg(`rect.${kind}`, { x: `${at(from)}%`, width: `${Math.max(at(to) - at(from), 0.5)}%` });
  const end = row.ended ?? last;
  const { steps = [], failures = [] } = row.delivery;
  const waits = steps.filter((step) => step.kind !== "step" && step.kind !== "flush").slice(-MOST_MARKS);
  const own = (instant) => Math.max(Date.parse(instant), row.published);
  return svg(
    "svg.bar",
    { "aria-hidden": "true" },
    span("queued", row.published, row.started ?? end),
    row.started && span(`ran.${tone(row.status)}`, row.started, end),
    waits
      .filter((step) => !(Date.parse(step.finished_at) < row.published))
      .map((step) => span("ran.wait", own(step.started_at), Date.parse(step.finished_at) || end)),
    failures.slice(-MOST_MARKS).map(({ failed_at }) => span("mark.bad", Date.parse(failed_at), Date.parse(failed_at))),
  );
}

/** Tells whether a row holds the text. `matching` are the messages in whose whole payloads the server found it. */
function holding(text, matching) {
  const pattern = new RegExp(text.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&").replace(/\s+/g, "\\s+"), "iu");
  const found = new Set(matching);
  return (row) => {
    const { message, delivery } = row;
    const { steps = [], failures = [] } = delivery;
    const parts = [
      `${message.type} to ${delivery.agent ?? "no agent"} ${message.payload_preview}`,
      message.message_id,
      row.status,
      delivery.key,
      ...failures.map(({ error }) => `${delivery.agent}: ${error}`),
      ...steps.flatMap(({ name, error, result_preview }) => [name, error, result_preview]),
    ];
    return found.has(message.message_id) || parts.some((part) => part && pattern.test(part));
  };
}

const correctionOf = ({ replacedBy, delivery }, rows) =>
  rows.find((row) => row.message.message_id === replacedBy && row.delivery.agent === delivery.agent);

export function timeline() {
  const state = { filter: "all", text: "", node: null, offset: 0, open: null, aim: null };
  const change = (changes) => (Object.assign(state, { offset: 0 }, changes), redraw());
  let watched = null; // the key of the open row, while its payload stands

  /** The changes that bring a row into view, and open it. */
  function focusOn(row) {
    const box = document.querySelector("input[type=search]");
    if (box) box.value = "";
    return { filter: "all", text: "", node: state.node && row.node.key, open: row.key, aim: row.key };
  }

  /** When the open message is corrected, the corrected one opens in its place. */
  function followCorrection(rows) {
    let open = rows.find((row) => row.key === state.open);
    const correction = open?.replacedBy && open.key === watched && correctionOf(open, rows);
    if (correction) Object.assign(state, focusOn((open = correction)));
    watched = open?.replacedBy ? null : open?.key;
  }

  function replaced(row, rows) {
    const correction = row.replacedBy && correctionOf(row, rows);
    const button = h("button", { onclick: () => change(focusOn(correction)) }, "Show the corrected message");
    return correction && h("p.replaced", "This payload was corrected. ", button);
  }

  function line(task, row, first, last) {
    const isOpen = row.key === state.open;
    const part = role(task, row);
    const { message, delivery } = row;
    return h(
      "li",
      { key: row.key },
      h(
        "button.delivery",
        {
          "aria-expanded": `${isOpen}`,
          onclick: () => change({ open: isOpen ? null : row.key, offset: state.offset }),
        },
        h(
          "span.what",
          h("b", clipped(message.type, 80)),
          ` to ${delivery.agent ?? "no agent"} `,
          part && h("i.role", `${part} `),
          h("span.faint.id", message.payload_preview),
        ),
        badge(row.status),
        bar(row, first, last),
        h("span.number.faint", duration(((row.ended ?? now()) - row.published) / 1000)),
      ),
      isOpen && [replaced(row, task.outline.rows), inspector(task, row)],
    );
  }

  function view(task) {
    const { rows, nodes } = task.outline;
    if (!rows.length) return h("section.card", empty("Its messages are no longer stored"));
    followCorrection(rows);
    const holds = state.text ? holding(state.text, task.matching) : () => true;
    const near = rows.filter((row) => (!state.node || row.node.key === state.node) && holds(row));
    const found = near.filter(FILTERS[state.filter]);
    const place = found.findIndex((row) => row.key === state.aim);
    if (place >= 0) state.offset = place - (place % PAGE);
    state.aim = null;
    if (state.offset >= found.length) state.offset = 0;
    const first = rows[0].published;
    const last = rows.reduce((most, row) => Math.max(most, row.ended ?? now()), first);
    const options = Object.entries(FILTERS).map(([name, test]) => [
      name,
      `${name} ${number(near.filter(test).length)}`,
    ]);

    function chooseNode(node) {
      const inside = rows.filter((row) => row.node.key === node);
      change({ node, open: inside.length === 1 ? inside[0].key : null });
    }

    return [
      h("section.card", graph(nodes, state.node, chooseNode)),
      h(
        "div.filters",
        search("Search the timeline", state.text, (text) => (change({ text }), refresh())),
        choice("Deliveries", options, state.filter, (filter) => change({ filter })),
        state.node && h("button", { onclick: () => change({ node: null }) }, "Show every box"),
      ),
      h(
        "section.card.timeline",
        h(
          "div.axis.faint",
          h("span", "Message"),
          h("span", "Status"),
          h("span.ends", h("span", "start"), h("span", `+${duration((last - first) / 1000)}`)),
          h("span.number", "Took"),
        ),
        found.length
          ? h(
              "ol",
              found.slice(state.offset, state.offset + PAGE).map((row) => line(task, row, first, last)),
            )
          : empty("No delivery matches"),
      ),
      pager(state.offset, PAGE, found.length, (offset) => change({ offset })),
    ];
  }

  return {
    view,
    sought: () => state.text,
    reveal: (row) => change({ ...focusOn(row), node: row.node.key, filter: row.isTroubled ? "with trouble" : "all" }),
  };
}
