// What `postbus explain` says of a task, with a button for each remedy that needs no shell.

import { waitCard } from "./approvals.js";
import { control, setBudget, setPrice } from "./controls.js";
import { maySettle, settlingOf } from "./delivery.js";
import { h } from "./dom.js";
import { bus } from "./live.js";
import { discard, isPlain, replayButton } from "./remedies.js";
import { tone } from "./statuses.js";
import { previewed } from "./values.js";
import { action, command, taskLink } from "./widgets.js";

const TITLES = {
  completed: "It completed",
  cancelled: "It was cancelled",
  timed_out: "It ran out of time",
  failed: "A handler ended it",
  overdue: "It is past its deadline",
  paused: "It is paused",
  loop: "It is paused in a loop that branches",
  price: "A model has no known price",
  budget: "Its budget is spent",
  outcome_unknown: "A step may or may not have happened",
  not_done: "A step was settled as not done",
  diverged: "A handler strayed from its stored steps",
  dead_letter: "A handler failed for good",
  unrouted: "No agent takes a message",
  dropped: "An intervention dropped a message",
  worker_lost: "A worker stopped answering",
  no_worker: "No worker takes a message",
  undo: "It has steps to undo",
  clean_up: "Its handlers are being stopped",
  join: "It waits for other tasks",
  children: "It has children that have not ended",
  signal: "It waits for an answer",
  idle: "Nothing is left to run",
  mailbox: "It waits for a mailbox",
  concurrency: "An agent is at its limit",
  rate: "An agent is at its rate limit",
  retry: "It will try again",
  reply: "It waits for a reply",
  timer: "It sleeps",
  delay: "A message is delayed",
  running: "It is running",
  queued: "It is queued",
};
// With a finding of one of these kinds a task may count as running, and still need a person.
const GRAVE = ["outcome_unknown", "diverged", "dead_letter", "worker_lost", "no_worker"];
const QUOTED = "  | ";

/** Explain sets off errors and states with a bar, so that no line of them passes for its own. */
function paragraphs(text) {
  const blocks = [];
  for (const line of text.split("\n")) {
    const isQuoted = line.startsWith(QUOTED);
    if (blocks.at(-1)?.isQuoted !== isQuoted) blocks.push({ isQuoted, lines: [] });
    blocks.at(-1).lines.push(isQuoted ? line.slice(QUOTED.length) : line);
  }
  return blocks.map(({ isQuoted, lines }) => h(isQuoted ? "pre" : "p", lines.join("\n")));
}

const finding = ({ kind, text, commands, task_id }) =>
  h(
    "div.finding",
    h("h2", task_id && [taskLink(task_id), ": "], TITLES[kind] ?? kind),
    paragraphs(text),
    h("div.commands", commands.map(command)),
  );

const MOST_REPLAYS = 6;

/** A button for each replay that explain advises, in its order. A plain one is for the whole task, as there. */
function replays({ task_id: id, dead_letters, is_late, is_final }, hasTimedOut) {
  const advised = dead_letters.flatMap(({ replays, ref }) => replays.map((advice) => ({ advice, ref })));
  if (hasTimedOut) advised.unshift({ advice: {} });
  const kinds = [...Map.groupBy(advised, ({ advice }) => JSON.stringify(advice)).values()];
  return kinds.slice(0, MOST_REPLAYS).map((alike, index) => {
    const [{ advice }] = alike;
    const only = alike.map(({ ref }) => ref);
    // To name a task is to ask for it to be reopened.
    const selection = is_final ? { only } : { task_ids: [id], only: isPlain(advice) ? null : only };
    return replayButton(advice, id, selection, { plain: "Replay…", look: index === 0 && "primary", isLate: is_late });
  });
}

function remedies(task, reveal) {
  const { task_id: id, findings } = task;
  // The remedy for a finding about another task is on that task's page.
  const has = (kind) => findings.some((each) => each.kind === kind && !each.task_id);
  const dead = task.outline.rows.filter((row) => row.status === "dead");
  const steps = task.outline.rows.flatMap((row) =>
    (row.delivery?.steps ?? []).filter((step) => maySettle(row, step)).map((step) => [row, step]),
  );
  const next =
    steps.find(([row, step]) => step.status === "outcome unknown" && ["dead", "withdrawn"].includes(row.status)) ??
    steps.find(([row, step]) => step.status === "not done" || (step.status === "done" && row.status === "dead"));
  const selection = { task_ids: [id] };
  return [
    replays(task, has("timed_out") && !task.is_final),
    next && settlingOf(...next),
    has("paused") && !has("budget") && !has("price") && action("Resume…", () => control(task, "resume"), "primary"),
    has("price") && !bus.tenant && action("State the price…", () => setPrice(task), "primary"),
    has("budget") && action("Raise the budget…", () => setBudget(task), "primary"),
    has("loop") && action("Set a budget…", () => setBudget(task)),
    dead.length > 0 && [
      h("button", { onclick: () => reveal(dead[0]) }, "Show the failure"),
      action("Discard dead letters…", () => discard(`Discard the dead letters of ${id}`, selection)),
    ],
  ];
}

export const verdict = (task, reveal) => [
  h(
    "section.card.verdict",
    {
      class: task.findings.some(({ kind }) => GRAVE.includes(kind)) ? "bad" : tone(task.status),
      "aria-label": "Verdict",
    },
    task.findings.filter(({ kind, task_id }) => kind !== "signal" || task_id || !task.waits.length).map(finding),
    task.waits.length > 0 && h("div.finding", h("h2", TITLES.signal)),
    task.result_preview !== null && [
      h("h3", "Result"),
      previewed(task.result_preview, { kind: "result", id: task.task_id }, task.finished_at),
    ],
    h("div.buttons", remedies(task, reveal)),
  ),
  task.waits.length > 0 && h("section.card.list", { key: "waits" }, task.waits.map(waitCard)),
];
