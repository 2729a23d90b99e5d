// Every change is confirmed in a dialog that names its subject, since a live list may move under the pointer.

import { h, show } from "./dom.js";
import { refresh } from "./live.js";

let toastTimer;

export function toast(text) {
  const element = document.getElementById("toast");
  show(element, h("p", text));
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => show(element), 8000);
}

export const field = (label, control, hint) => h("label.field", h("span", label), control, hint && h("small", hint));

export function jsonField(label, name, value, hint) {
  const area = h("textarea", { name, rows: 6, spellcheck: "false", required: true });
  area.value = value;
  return field(label, area, hint);
}

/** Checks that a text is JSON, and returns the text itself, since parsing it would round big numbers. */
export function checkedJson(text) {
  try {
    JSON.parse(text);
  } catch (error) {
    throw new Error(`That is not JSON: ${error.message}. Text needs double quotes around it.`);
  }
  return text;
}

/**
 * `act(values)` gets the fields by name and returns what to tell the user. If it throws, the dialog stays open.
 * `preview(values)` returns what would happen, and runs again whenever a field changes.
 */
export function confirm({ title, body, verb, kind = "primary", preview, act }) {
  const foreseen = h("div.preview", { "aria-live": "polite" });
  const problem = h("p.problem", { role: "alert" });
  const go = h("button", { class: kind }, verb);
  const values = () => Object.fromEntries(new FormData(form));
  let isActing = false;
  let looks = 0;

  async function look() {
    const mine = ++looks;
    const content = await preview(values()).catch((error) => h("p", error.message));
    if (mine === looks) show(foreseen, content);
  }

  async function onsubmit(event) {
    event.preventDefault();
    if (isActing) return;
    isActing = true;
    go.setAttribute("aria-busy", "true");
    try {
      toast(await act(values()));
      dialog.close();
    } catch (error) {
      show(problem, error.message);
    }
    isActing = false;
    go.removeAttribute("aria-busy");
    refresh();
  }

  const close = h("button", { type: "button", onclick: () => dialog.close() }, "Close");
  const parts = [h("h2", { id: "question" }, title), body, preview && foreseen, problem, h("div.buttons", close, go)];
  const form = h("form", { onsubmit, onchange: preview && look }, parts);
  const dialog = h("dialog", { "aria-labelledby": "question" }, form);
  dialog.addEventListener("close", () => dialog.remove());
  document.body.append(dialog);
  dialog.showModal();
  (form.querySelector("input, textarea, select") ?? close).focus();
  if (preview) {
    show(foreseen, h("p.faint", "Looking at what this would do…"));
    look();
  }
}
