// One delivery, opened in the timeline: its payload, steps, failures and reply, and what can be done about it.

import { h } from "./dom.js";
import { clipped, counted, duration, now, number } from "./format.js";
import { correct, discard, named, replay, replayButton } from "./remedies.js";
import { settling } from "./settling.js";
import { awaited, joinSummary } from "./tree.js";
import { folded, previewed, stored, text } from "./values.js";
import { action, badge, facts, when } from "./widgets.js";

const MOST = 50;

export const selectionOf = ({ message, delivery }) => ({
  message_id: message.message_id,
  agent: delivery.agent,
  key: delivery.key,
});

const subjectOf = (task, row) => named({ ...selectionOf(row), type: row.message.type, task_id: task.task_id });

const letterOf = (task, row) =>
  task.dead_letters.find((each) => Object.entries(selectionOf(row)).every(([part, value]) => each[part] === value));

const mayRunAgain = (task, row) => !task.is_final || letterOf(task, row)?.replays.length > 0;

export const maySettle = (row, step) => !["handled", "running"].includes(row.status) && step.ref !== null;

export const settlingOf = (row, step) => settling(selectionOf(row), step.name, step.status);

/** Shows the latest items of a list, which matter most. The earlier ones unfold, a page at a time. */
function latest(key, items, draw) {
  const earlier = items.slice(0, -MOST);
  return [
    earlier.length > 0 &&
      folded(`${key} ${earlier.length}`, `${number(earlier.length)} earlier`, () => latest(key, earlier, draw)),
    items.slice(-MOST).map(draw),
  ];
}

function stepLine(task, row, step) {
  const one = selectionOf(row);
  const took = ((Date.parse(step.finished_at) || (row.ended ?? now())) - Date.parse(step.started_at)) / 1000;
  const place = { kind: "step", id: task.task_id, ...one, name: step.name };
  const again = () =>
    replay(
      `Replay ${subjectOf(task, row)}, from step ${step.name}`,
      { ...one, from_step: step.name },
      { isLate: task.is_late },
    );
  const more = () => [
    step.result_preview !== null && previewed(step.result_preview, place, step.finished_at),
    step.error && text(step.error),
    step.join && awaited(step.join),
    step.status === "waiting" &&
      h(
        "p.faint",
        step.wake_at ? ["It waits until ", when(step.wake_at), " at most."] : "It waits with no time limit.",
      ),
    h(
      "div.buttons",
      maySettle(row, step) && settlingOf(row, step),
      row.status === "dead" &&
        mayRunAgain(task, row) &&
        !["outcome unknown", "not done"].includes(step.status) &&
        action("Replay from this step…", again),
    ),
  ];
  const label = [
    h("span.id", step.name),
    badge(step.status),
    h("span.faint", `${step.kind}${step.within ? ` in ${clipped(step.within, 40)}` : ""} · ${duration(took)}`),
    step.join && !step.error
      ? h("span.reason.faint", joinSummary(step.join))
      : h("span.reason.faint.id", step.result_preview ?? step.error?.slice(0, 200)),
  ];
  return folded(`step ${row.key} ${step.name}`, label, more);
}

/** The rest after a step's failed attempt, which has that attempt's error. */
function retryLine(row, rest) {
  const label = [
    h("b", `An attempt of ${rest.within}`),
    h("span.reason", rest.error?.slice(0, 300)),
    when(rest.started_at),
  ];
  const more = () => [
    text(rest.error ?? ""),
    rest.status === "waiting" && h("p.faint", "The next attempt is due ", when(rest.wake_at), "."),
  ];
  return folded(`retry ${row.key} ${rest.name}`, label, more);
}

function failureLine(row, failure) {
  const label = [
    h("b", failure.crashed ? "Crash" : `Attempt ${failure.attempt}`),
    h("span.reason", failure.error.slice(0, 300)),
    when(failure.failed_at),
  ];
  const more = () => [
    text(failure.traceback ?? failure.error),
    failure.worker && h("p.faint", `On worker ${failure.worker}.`),
  ];
  return folded(`failure ${row.key} ${failure.failed_at}`, label, more);
}

function remedies(task, row) {
  const one = selectionOf(row);
  const what = subjectOf(task, row);
  const options = { isLate: task.is_late };
  if (row.status === "dead") {
    return [
      letterOf(task, row)?.replays.map((advice) => replayButton(advice, what, one, { ...options, plain: "Replay this one…" })),
      mayRunAgain(task, row) && action("Correct the payload…", () => correct(what, one, options)),
      action("Discard this one…", () => discard(`Discard ${what}`, one)),
    ];
  }
  const isPending = row.ended === null && !row.delivery.worker;
  return isPending && action("Discard this one…", () => discard(`Discard ${what}`, { ...one, pending: true }));
}

export function inspector(task, row) {
  const { message, delivery } = row;
  const { steps: entries = [], failures = [] } = delivery;
  const steps = entries.filter((step) => step.kind !== "retry");
  const rests = entries.filter((step) => step.kind === "retry");
  const isLater = ["retrying", "delayed"].includes(row.status);
  return h(
    "div.inspector",
    facts(
      ["Message", h("span.id", message.message_id)],
      ["From", message.sender ?? "outside"],
      ["Topic", message.recipient ? "sent directly" : message.topic],
      ["Key", delivery.key ?? message.key],
      ["Published", when(message.published_at)],
      ["Worker", delivery.worker],
      ["Runs", isLater && when(delivery.run_at)],
      ["Withdrawn", delivery.reason],
    ),
    h("h3", "Payload"),
    previewed(message.payload_preview, { kind: "payload", id: message.message_id }),
    steps.length > 0 && [
      h("h3", counted(steps.length, "step")),
      latest(`steps ${row.key}`, steps, (step) => stepLine(task, row, step)),
    ],
    rests.length > 0 && [
      h("h3", counted(rests.length, "retry of a step", "retries of steps")),
      latest(`retries ${row.key}`, rests, (rest) => retryLine(row, rest)),
    ],
    failures.length > 0 && [
      h("h3", counted(failures.length, "failure")),
      latest(`failures ${row.key}`, failures, (each) => failureLine(row, each)),
    ],
    row.status === "handled" && message.recipient && [h("h3", "Reply"), stored({ kind: "reply", ...selectionOf(row) })],
    h("div.buttons", remedies(task, row)),
  );
}
