// The dialogs that replay and discard. Each sends back the refs that its preview listed, and so covers no others.

import { checkedJson, confirm, field, jsonField, toast } from "./dialog.js";
import { h } from "./dom.js";
import { clipped, indented } from "./format.js";
import { getText, post } from "./http.js";
import { discarded, foreseenDiscard, foreseenReplay, replayed, whose } from "./previews.js";
import { action } from "./widgets.js";

const LONGEST_LAID_OUT = 1_000_000; // characters
const DEADLINES = [
  [3600, "In an hour"],
  [86400, "In a day"],
  [604800, "In a week"],
];

const refsOf = ({ deliveries }) => deliveries.map(({ ref }) => ref);

const checkbox = (name, label, oninput) =>
  h("label.check", { key: name }, h("input", { name, type: "checkbox", oninput }), h("span", label));

const deadlineField = (choices) =>
  field(
    "The deadline has passed. The new one:",
    h(
      "select",
      { name: "deadline" },
      choices.map(([value, label]) => h("option", { value }, label)),
    ),
  );

const payloadFields = (payload) => [
  jsonField("The corrected payload", "payload", payload),
  checkbox("keep_steps", "Keep the stored steps and answers: they hold for it too"),
];

const consentFields = (needs, unsafeSteps, cleanUps, onOrder) => [
  needs.has("deadline") && deadlineField([["", "None: leave those tasks"], ...DEADLINES]),
  needs.has("out_of_order") && checkbox("out_of_order", "Replay out of order, over what newer messages or an import did", onOrder),
  [...unsafeSteps].map((step) =>
    checkbox(
      `repeat ${step}`,
      cleanUps.has(step)
        ? ["The clean-up ", h("b", step), " took back none of the steps before it, and may run again"]
        : ["Run ", h("b", step), " a second time, with its effect"],
    ),
  ),
];

/** `selection` is a body for /api/replay. */
export function replay(title, selection, { isLate = false, payload } = {}) {
  // A choice that a preview has called for stays on offer once it is made.
  const [needs, unsafeSteps, cleanUps] = [new Set(), new Set(), new Set()];
  let allowed = []; // those that were shown as out of order when the box was ticked
  const send = (values, more) => {
    const body = JSON.stringify({
      keep_steps: !!values.keep_steps,
      ...selection,
      deadline: values.deadline ? Number(values.deadline) : null,
      out_of_order: allowed,
      repeat: [...unsafeSteps].filter((step) => values[`repeat ${step}`]),
      ...more,
    });
    if (payload === undefined) return post("api/replay", body);
    return post("api/replay", `{"payload":${checkedJson(values.payload)},${body.slice(1)}`);
  };
  confirm({
    title,
    body: [
      selection.keep_steps && h("p", "The stored results stand, even where this run passes other arguments."),
      payload !== undefined && payloadFields(payload),
      isLate && deadlineField(DEADLINES),
    ],
    verb: "Replay",
    preview: async (values) => send(values, { dry_run: true }),
    view: (foreseen) => {
      foreseen.needs.forEach((need) => needs.add(need));
      foreseen.clean_ups.forEach((step) => cleanUps.add(step));
      [...foreseen.unsafe_steps, ...foreseen.clean_ups].forEach((step) => unsafeSteps.add(step));
      const onOrder = ({ target }) => (allowed = target.checked ? foreseen.overtaken : []);
      const hasMore = allowed.length > 0 && foreseen.needs.includes("out_of_order");
      return [
        h("div.foreseen", foreseenReplay(foreseen)),
        h("div.consents", consentFields(needs, unsafeSteps, cleanUps, onOrder)),
        hasMore && h("p.note", "Your tick covers only those that were shown. To cover these too, clear it and tick again."),
      ];
    },
    act: async (values, foreseen) => {
      if (!foreseen.deliveries.length && !foreseen.reopened.length) throw new Error("Nothing would run again.");
      return replayed(await send(values, { only: refsOf(foreseen) }));
    },
  });
}

/** How a dialog names one delivery. */
export const named = (letter) => `${letter.type} for ${letter.agent}, of ${whose(letter)}`;

export const isPlain = (advice) => !advice.from_step && !advice.keep_steps;

/** The button for a replay that explain advises. `plain` is the label of one with no options. */
export function replayButton(advice, what, selection, { plain, look, isLate }) {
  const { from_step, keep_steps, asks_again } = advice;
  const button = (label, title, more) => action(label, () => replay(title, { ...selection, ...more }, { isLate }), look);
  if (keep_steps) return button("Go on with the stored steps…", `Replay ${what}, keeping the stored steps`, { keep_steps });
  if (asks_again) return button("Ask again…", `Replay ${what}, and ask again`, { from_step });
  if (!from_step) return button(plain, `Replay ${what}`);
  return button(`Replay from “${clipped(from_step, 40)}”…`, `Replay ${what}, from step ${from_step}`, { from_step });
}

export async function correct(what, selection, options) {
  try {
    const text = await getText("dashboard/value", { kind: "payload", id: selection.message_id, whole: true });
    const payload = text.length > LONGEST_LAID_OUT ? text : indented(text);
    replay(`Correct the payload and replay ${what}`, selection, { ...options, payload });
  } catch (error) {
    toast(`The payload could not be read. ${error.message}`);
  }
}

/** `selection` is a body for /api/discard. */
export const discard = (title, selection) =>
  confirm({
    title,
    body: h("p", "They will never be handled, and this cannot be undone. Their messages stay stored."),
    verb: "Discard",
    kind: "danger",
    preview: () => post("api/discard", { ...selection, dry_run: true }),
    view: foreseenDiscard,
    act: async (_, foreseen) => discarded(await post("api/discard", { ...selection, only: refsOf(foreseen) })),
  });
