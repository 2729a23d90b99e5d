// A task's causal graph: each box is a message to an agent, and leads to the messages that its handler sent.

import { h, pressable, svg } from "./dom.js";
import { clipped, number } from "./format.js";
import { spoken, tone, urgency } from "./statuses.js";

const [BOX, TALL, COLUMN, ROW, MARGIN] = [190, 62, 226, 76, 6];
const MOST_NODES = 300;

export const curve = (x1, y1, x2, y2) => `M${x1},${y1}C${(x1 + x2) / 2},${y1} ${(x1 + x2) / 2},${y2} ${x2},${y2}`;

/** Each leaf gets a lane, and a parent shares its first child's. Parents come first, so it needs no recursion. */
function place(nodes) {
  const lanes = new Map();
  for (const node of nodes.toReversed()) {
    if (!lanes.has(node)) lanes.set(node, 1);
    lanes.set(node.parent, (lanes.get(node.parent) ?? 0) + lanes.get(node));
  }
  const free = new Map([[undefined, 0]]);
  for (const node of nodes) {
    const lane = free.get(node.parent);
    free.set(node.parent, lane + lanes.get(node)).set(node, lane);
    Object.assign(node, { x: MARGIN + node.depth * COLUMN, y: MARGIN + lane * ROW });
  }
}

function box(node, isChosen, choose) {
  const statuses = [...node.statuses].sort(([a], [b]) => urgency(a) - urgency(b));
  const summary = statuses.map(([status, count]) => (node.count > 1 ? `${number(count)} ` : "") + spoken(status)).join(", ");
  const label = `${node.type} to ${node.agent ?? "no agent"}: ${summary}`;
  return svg(
    "g.node",
    { key: node.key, class: tone(statuses[0][0]), transform: `translate(${node.x},${node.y})`, ...pressable(label, isChosen, choose) },
    svg("title", label),
    node.count > 1 && svg("rect", { x: 4, y: 4, width: BOX, height: TALL, rx: 8 }),
    svg("rect", { width: BOX, height: TALL, rx: 8 }),
    svg("text.name", { x: 12, y: 20 }, clipped(node.type, 20)),
    svg("text.note", { x: 12, y: 36 }, clipped(`to ${node.agent ?? "no agent"}`, 26)),
    svg("text.state", { x: 12, y: 52 }, clipped(summary, 27)),
  );
}

export function graph(all, chosen, choose) {
  const nodes = all.slice(0, MOST_NODES);
  place(nodes);
  const width = Math.max(...nodes.map(({ x }) => x)) + BOX + 2 * MARGIN;
  const height = Math.max(...nodes.map(({ y }) => y)) + TALL + 2 * MARGIN;
  const edge = ({ parent, x, y }) => parent && svg("path.edge", { d: curve(parent.x + BOX, parent.y + TALL / 2, x, y + TALL / 2) });
  return [
    h(
      "div.scroll.graph",
      svg(
        "svg.diagram",
        { width, height, role: "group", "aria-label": "Causal graph" },
        nodes.map(edge),
        nodes.map((node) => box(node, node.key === chosen, () => choose(node.key === chosen ? null : node.key))),
      ),
    ),
    all.length > nodes.length && h("p.faint", `The graph shows the first ${MOST_NODES} of ${number(all.length)} boxes. The timeline has all.`),
  ];
}
