// The parts that several pages share.

import { h } from "./dom.js";
import { clipped, number, relative } from "./format.js";
import { bus, pageAddress } from "./live.js";
import { spoken, tone } from "./statuses.js";

export const badge = (status) => h("span.badge", { class: tone(status) }, spoken(status));

export const taskLink = (id) =>
  id === null ? h("span.faint", "no task") : h("a.id", { href: pageAddress("task", { id }) }, clipped(id, 80));

export const when = (instant) =>
  instant && h("time", { datetime: instant, title: new Date(instant).toString() }, relative(instant));

export const amount = (count) => (count ? number(count) : h("span.faint", "0"));

export const heading = (title, about, ...tools) =>
  h("div.heading", h("div", h("h1", title), about && h("p.faint", about)), h("div.buttons", tools));

export const empty = (title, ...advice) => h("div.empty", h("h2", title), advice);

/** A column whose name starts with "#" holds numbers. A row is { key, cells }. */
export function table(label, columns, rows) {
  const kind = (index) => columns[index].startsWith("#") && "number";
  const head = columns.map((name, index) => h("th", { scope: "col", class: kind(index) }, name.replace("#", "")));
  const line = ({ key, cells }) =>
    h(
      "tr",
      { key },
      cells.map((cell, index) => h("td", { class: kind(index) }, cell)),
    );
  return h("div.scroll", h("table", { "aria-label": label }, h("thead", h("tr", head)), h("tbody", rows.map(line))));
}

/** A choice of one among several options, as buttons. An option is [value, label]. */
export const choice = (label, options, chosen, choose) =>
  h(
    "div.choice",
    { role: "group", "aria-label": label },
    options.map(([value, text]) =>
      h("button", { key: value, "aria-pressed": `${value === chosen}`, onclick: () => choose(value) }, text),
    ),
  );

/** A button that changes something, which a reader may not. */
export const action = (label, onclick, kind) =>
  h(
    "button",
    { key: label, class: kind, onclick, disabled: !bus.may_write, title: !bus.may_write && "You may only read." },
    label,
  );

export const command = (line) => h("code.command", line);

export const facts = (...pairs) =>
  h(
    "dl.facts",
    pairs.filter(([, value]) => value).map(([name, value]) => h("div", h("dt", name), h("dd", value))),
  );

export function pager(offset, size, total, go) {
  if (total <= size) return null;
  const end = Math.min(offset + size, total);
  const step = (label, to, isOff) => h("button", { disabled: isOff, onclick: () => go(to) }, label);
  return h(
    "div.pager",
    h("span.faint", `${number(offset + 1)} to ${number(end)} of ${number(total)}`),
    step("First", 0, offset === 0),
    step("Previous", Math.max(0, offset - size), offset === 0),
    step("Next", end, end === total),
    step("Last", Math.floor((total - 1) / size) * size, end === total),
  );
}

export function search(label, value, change) {
  const oninput = ({ target }) => {
    clearTimeout(target.timer);
    target.timer = setTimeout(() => target.isConnected && change(target.value.trim()), 200);
  };
  return h("input", { type: "search", "aria-label": label, placeholder: label, maxlength: 200, value, oninput });
}
