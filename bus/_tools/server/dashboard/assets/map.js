// Who publishes to which topic, and who takes it. Three columns, so that a cycle needs no line backwards.

import { h, pressable, svg } from "./dom.js";
import { clipped, compact, counted, number } from "./format.js";
import { curve } from "./graph.js";
import { get } from "./http.js";
import { shortened } from "./labels.js";
import { chosenTenant, redraw } from "./live.js";
import { shownTenant } from "./tenants.js";
import { command, empty, heading, table, taskLink } from "./widgets.js";

const [WIDTH, BOX, TALL, ROW, TOP] = [1140, 290, 44, 54, 32];
const LEFTS = [2, (WIDTH - BOX) / 2, WIDTH - BOX - 2];
const TITLES = ["Publishers", "Topics", "Agents that take them"];

const matches = (pattern, topic) =>
  pattern.endsWith("*") ? topic.startsWith(pattern.slice(0, -1)) : pattern === topic;

/** The map of one tenant has no `workers`. */
function describe({ workers, backlog, unserved, dead }) {
  const parts = [
    workers === undefined ? unserved > 0 && "no worker" : workers ? counted(workers, "worker") : "no worker",
    backlog && `${compact(backlog)} due`,
    dead && `${compact(dead)} dead ${dead === 1 ? "letter" : "letters"}`,
  ];
  return { note: parts.filter(Boolean).join(" · "), tone: dead || unserved ? "bad" : workers ? "good" : "plain" };
}

function tally(groups) {
  const count = groups.reduce((sum, group) => sum + group.count, 0);
  return `${number(count)}${groups.some((group) => group.is_cut) ? " or more" : ""}`;
}

function model({ flows, subscriptions, agents, unrouted }) {
  const columns = [new Map(), new Map(), new Map()];
  const node = (column, id, properties) => {
    if (!columns[column].has(id))
      columns[column].set(id, { id: `${column} ${id}`, column, label: id, tone: "plain", ...properties });
    return columns[column].get(id);
  };
  const edges = new Map();
  const link = (from, to, isDirect) => edges.set(`${from.id}\n${to.id}`, { from, to, isDirect });
  const topic = (name) => node(1, `topic ${name}`, { label: name, topic: name });
  const direct = (name) => node(1, `direct ${name}`, { label: `Straight to ${name}`, types: new Set() });
  const agent = (name) => node(2, name, { note: "never started", tone: "warn" });

  for (const row of agents) node(2, row.agent, describe(row));
  for (const { sender, topic: name, type, recipient } of flows) {
    const label = sender === null ? "Outside" : sender === "postbus" ? "The bus" : sender;
    const from = node(0, JSON.stringify(sender), { label, note: sender === null && "your code, SQL or HTTP" });
    const to = recipient ? direct(recipient) : topic(name);
    if (recipient) to.note = clipped([...to.types.add(type.replace(/^postbus\./, ""))].join(", "), 42);
    link(from, to, Boolean(recipient));
    if (recipient) link(to, agent(recipient), true);
    for (const each of recipient ? [] : subscriptions) {
      if (matches(each.topic, name) && (each.types?.includes(type) ?? true)) link(to, agent(each.agent));
    }
  }
  const seen = [...columns[1].values()].filter((each) => each.topic);
  for (const each of subscriptions) {
    if (!each.topic.endsWith("*") || !seen.some((other) => matches(each.topic, other.topic)))
      link(topic(each.topic), agent(each.agent));
  }
  const boxOf = (group) => (group.recipient ? direct(group.recipient) : topic(group.topic));
  for (const [box, groups] of Map.groupBy(unrouted, boxOf)) {
    Object.assign(box, { tone: "warn", note: `${tally(groups)} reached no agent` });
    if (groups[0].recipient) link(box, agent(groups[0].recipient), true);
  }
  return { columns: columns.map((column) => [...column.values()]), edges: [...edges.values()] };
}

/** Puts each node near those that lead to it, which keeps most lines from crossing. */
function place({ columns, edges }) {
  const height = Math.max(...columns.map((column) => column.length)) * ROW;
  const into = Map.groupBy(edges, (edge) => edge.to);
  const pull = (node) =>
    into.get(node)?.reduce((sum, edge, _, all) => sum + edge.from.y / all.length, 0) ?? height + TOP;
  for (const column of columns) {
    column.sort((a, b) => pull(a) - pull(b));
    column.forEach((node, row) => {
      Object.assign(node, { x: LEFTS[node.column], y: TOP + ((row + 0.5) * height) / column.length - ROW / 2 });
    });
  }
  return height + TOP;
}

function diagram(data, chosen, choose) {
  const graph = model(data);
  const height = place(graph);
  const touching = graph.edges.filter(({ from, to }) => from.id === chosen || to.id === chosen);
  const topics = new Set(touching.flatMap(({ from, to }) => [from, to]).filter((node) => node.column === 1));
  const onward = ({ from, to }) => (chosen?.startsWith("0") ? topics.has(from) : topics.has(to));
  const lit = new Set([...touching, ...graph.edges.filter(onward)]);
  const near = new Set([...lit].flatMap(({ from, to }) => [from, to]));
  const edge = (each) =>
    svg("path.edge", {
      class: [each.isDirect && "direct", chosen && (lit.has(each) ? "lit" : "dim")].filter(Boolean).join(" "),
      d: curve(each.from.x + BOX, each.from.y + TALL / 2, each.to.x, each.to.y + TALL / 2),
    });
  const labels = graph.columns.map((column) => column.map(({ label }) => label)).map((all) => shortened(all, 31));
  const box = (node) =>
    svg(
      "g.node",
      {
        key: node.id,
        class: `${node.tone}${chosen && node.id !== chosen && !near.has(node) ? " dim" : ""}`,
        transform: `translate(${node.x},${node.y})`,
        ...pressable(`${TITLES[node.column]}: ${node.label}. ${node.note || ""}`, node.id === chosen, () =>
          choose(node.id),
        ),
      },
      svg("title", node.label),
      svg("rect", { width: BOX, height: TALL, rx: node.column === 1 ? TALL / 2 : 8 }),
      svg("text.name", { x: 18, y: node.note ? 19 : 27 }, labels[node.column].get(node.label)),
      node.note && svg("text.note", { x: 18, y: 35 }, node.note),
    );
  return svg(
    "svg.diagram.map",
    { viewBox: `0 0 ${WIDTH} ${height}`, role: "group", "aria-label": "Topics and agents" },
    TITLES.map((title, column) => svg("text.column", { x: LEFTS[column], y: 14 }, title)),
    graph.edges.map(edge),
    graph.columns.flat().map(box),
  );
}

function unroutedTable(rows) {
  const cells = (row) => [
    [row.recipient ? "agent " : "topic ", h("span.id", row.recipient ?? row.topic)],
    row.type,
    row.reason,
    tally([row]),
    taskLink(row.task_id),
  ];
  return [
    h(
      "div.heading",
      h(
        "div",
        h("h2", "Messages that reached no agent"),
        h("p.faint", "They are kept, and delivered when an agent that takes them starts."),
      ),
    ),
    h(
      "section.card",
      table(
        "Unrouted messages",
        ["Sent to", "Type", "Why", "#Messages", "For example in"],
        rows.map((row) => ({ cells: cells(row) })),
      ),
    ),
  ];
}

export function map() {
  let chosen = null;
  const choose = (id) => ((chosen = id === chosen ? null : id), redraw());
  const nothing = () =>
    shownTenant()
      ? empty("This tenant has no messages")
      : empty(
          "No agent has started yet",
          h("p", "A worker stores its agents' subscriptions when it starts."),
          command("postbus worker MODULE:BUS"),
        );
  return {
    title: "Map",
    load: () => get("dashboard/map", { tenant: chosenTenant() }),
    view: (data) => [
      heading("Topics and agents", "Publishers are those seen in recent messages. Choose a box to follow its lines."),
      h(
        "section.card",
        data.agents.length || data.flows.length ? h("div.scroll", diagram(data, chosen, choose)) : nothing(),
      ),
      data.is_cut && h("p.faint", "There are more topics than fit. These are the busiest."),
      data.unrouted.length > 0 && unroutedTable(data.unrouted),
    ],
  };
}
