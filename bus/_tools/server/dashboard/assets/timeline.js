// A task's deliveries in the order of publishing, each with a bar for when it queued, ran and waited.

import { inspector } from "./delivery.js";
import { h, svg } from "./dom.js";
import { clipped, duration, now, number } from "./format.js";
import { graph } from "./graph.js";
import { redraw } from "./live.js";
import { tone } from "./statuses.js";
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
  return svg(
    "svg.bar",
    { "aria-hidden": "true" },
    span("queued", row.published, row.started ?? end),
    row.started && span(`ran.${tone(row.status)}`, row.started, end),
    waits.map((step) => span("ran.wait", Date.parse(step.started_at), Date.parse(step.finished_at) || end)),
    failures.slice(-MOST_MARKS).map(({ failed_at }) => span("mark.bad", Date.parse(failed_at), Date.parse(failed_at))),
  );
}

export function timeline() {
  const state = { filter: "all", text: "", node: null, offset: 0, open: null };
  const change = (changes) => (Object.assign(state, { offset: 0 }, changes), redraw());

  function line(task, row, first, last) {
    const isOpen = row.key === state.open;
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
          h("span.faint.id", message.payload_preview),
        ),
        badge(row.status),
        bar(row, first, last),
        h("span.number.faint", duration(((row.ended ?? now()) - row.published) / 1000)),
      ),
      isOpen && inspector(task, row),
    );
  }

  function view(task) {
    const { rows, nodes } = task.outline;
    if (!rows.length) return h("section.card", empty("Its messages are no longer stored"));
    const text = state.text.toLowerCase();
    const holds = ({ message, delivery }) =>
      [
        message.message_id,
        message.type,
        message.payload_preview,
        delivery.agent,
        delivery.key,
        delivery.failures?.at(-1)?.error,
      ].some((part) => part?.toLowerCase().includes(text));
    const near = rows.filter((row) => (!state.node || row.node.key === state.node) && (!text || holds(row)));
    const found = near.filter(FILTERS[state.filter]);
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
        search("Search the timeline", state.text, (value) => change({ text: value })),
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
    reveal: (row) => change({ node: row.node.key, filter: row.isTroubled ? "with trouble" : "all", open: row.key }),
  };
}
