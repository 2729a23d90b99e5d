// Dead letters, grouped by agent and error.

import { h } from "./dom.js";
import { clipped, counted, number } from "./format.js";
import { get } from "./http.js";
import { chosenTenant } from "./live.js";
import { correct, discard, named, replay, replayButton } from "./remedies.js";
import { settling } from "./settling.js";
import { ofShownTenant, tenantLink } from "./tenants.js";
import { folded, stored } from "./values.js";
import { action, empty, heading, taskLink, when } from "./widgets.js";

const settlings = (row) => row.to_settle.map(({ name, status }) => settling(row, name, status));

const MOST_BUTTONS = 4;
const MOST_TENANTS = 3;

function tenantsOf(names) {
  const links = names.slice(0, MOST_TENANTS).map((name) => tenantLink(name, "dead-letters"));
  const more = names.length > MOST_TENANTS && ` and ${number(names.length - MOST_TENANTS)} more`;
  const word = names.length > 1 ? "tenants " : "tenant ";
  return links[0] && [" · ", word, links.map((link, index) => [index > 0 && ", ", link]), more];
}

/** The buttons for the replays that explain advises for some of `refs`. Each covers only those. */
function replaysOf({ agent, replays }, refs, options) {
  const wanted = new Set(refs);
  return replays
    .map((advice) => [advice, advice.refs.filter((ref) => wanted.has(ref))])
    .filter(([, only]) => only.length)
    .slice(0, MOST_BUTTONS)
    .map(([advice, only], index) => replayButton(advice, `these dead letters of ${agent}`, { only }, options(only, index)));
}

function deadLetter(row) {
  const { id, ref, message_id, agent, key, task_id, type, error, failed_at } = row;
  const place = { message_id, agent, key };
  const one = { ...place, only: [ref] };
  const more = () => [
    h("h3", `${type} ${message_id}`),
    stored({ kind: "payload", id: message_id }),
    h("h3", "Traceback"),
    stored({ kind: "traceback", ...place }, failed_at),
    h(
      "div.buttons",
      row.replays.map((advice) => replayButton(advice, named(row), one, { plain: "Replay this one…" })),
      action("Correct the payload…", () => correct(named(row), one)),
      action("Discard this one…", () => discard(`Discard ${named(row)}`, one)),
    ),
  ];
  return h(
    "li",
    { key: id },
    h("p.line", taskLink(task_id), tenantLink(row.tenant, "dead-letters"), h("span.reason", error), when(failed_at)),
    row.to_settle.length > 0 && h("div.buttons", settlings(row)),
    folded(`dead letter ${id}`, "Payload and traceback", more),
  );
}

const distinctError = (group, { error, refs }, isAlone) =>
  h(
    "li",
    { key: refs.at(-1) },
    h("b", `${number(refs.length)} ×`),
    h("span.error.id", error),
    !isAlone && [
      replaysOf(group, refs, () => ({ plain: "Replay only these…", look: "quiet" })),
      action("Discard only these…", () => discard(`Discard these dead letters of ${group.agent}`, { only: refs }), "quiet"),
    ],
  );

function group(each) {
  const { id, agent, count, latest, errors } = each;
  const selection = { only: errors.flatMap(({ refs }) => refs) };
  const title = clipped(each.error, 300);
  const label = count > latest.length ? `The latest ${latest.length}` : counted(count, "dead letter");
  const needsSettling = latest.some((row) => row.to_settle.length);
  const list = () => h("ul.dead-letters", latest.map(deadLetter));
  return h(
    "article.group",
    { key: id },
    h(
      "header",
      h("b.tally", number(count)),
      h(
        "div",
        h("h2.id", title),
        h(
          "p.faint",
          h("b", agent),
          ` on ${clipped(each.types.join(", "), 120)} · `,
          count > 1 && each.tasks ? counted(each.tasks, "task") : taskLink(latest[0].task_id),
          tenantsOf(each.tenants),
          count > 1 ? " · last " : " · ",
          when(latest[0].failed_at),
          count > 1 && [", first ", when(each.first_at)],
          each.held > 0 && h("span.badge.warn", `holds ${counted(each.held, "mailbox", "mailboxes")}`),
        ),
      ),
      h(
        "div.buttons",
        replaysOf(each, selection.only, (only, index) => ({
          plain: only.length > 1 ? `Replay ${number(only.length)}…` : "Replay…",
          look: index === 0 && "primary",
        })),
        action("Discard…", () => discard(`Discard these dead letters of ${agent}`, selection)),
      ),
    ),
    (errors.length > 1 || errors[0].error !== title) &&
      h(
        "ul.errors.covered",
        { tabindex: 0, "aria-label": "The errors in this group" },
        errors.map((error) => distinctError(each, error, errors.length === 1)),
      ),
    // Each step is settled on its own, so those buttons are not folded away.
    needsSettling ? list() : folded(`group ${id}`, label, list),
  );
}

const replayAll = () =>
  replay(`Replay every dead letter${ofShownTenant()}`, { failed: true, tenant: chosenTenant() ?? undefined });

export const deadLetters = () => ({
  title: "Dead letters",
  load: () => get("dashboard/dead-letters", { tenant: chosenTenant() }),
  view: ({ groups, total }) => {
    const shown = groups.reduce((sum, each) => sum + each.count, 0);
    const nothing = () =>
      empty("There are no dead letters", h("p", "A message whose handler fails for good shows here, to be replayed."));
    return [
      heading(
        "Dead letters",
        "Deliveries that failed for good. Mend the cause, then replay them.",
        total > 0 && action("Replay all…", replayAll),
      ),
      h("section.card.list", total ? groups.map(group) : nothing()),
      shown < total &&
        h("p.faint", `These are ${number(shown)} of ${number(total)}. The others show as these are dealt with.`),
    ];
  },
});
