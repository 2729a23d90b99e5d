// Shows stored values. One may be 64 MiB, so the server sends its start and offers the whole as a file.

import { h } from "./dom.js";
import { bytes, indented } from "./format.js";
import { address, get } from "./http.js";
import { redraw } from "./live.js";

const loaded = new Map();

export const forgetValues = () => loaded.clear();

export const text = (content) => h("pre", content);
export const json = (content) => text(indented(content));

/** `place` names the value to the server. It is read once, and again when `version` changes. */
export function stored(place, version = "") {
  const url = address("dashboard/value", place);
  const entry = loaded.get(url) ?? {};
  if (entry.version !== version) {
    loaded.set(url, Object.assign(entry, { version }));
    get(url)
      .catch((error) => (error.status === 404 ? { text: null } : Promise.reject(error)))
      .then((value) => Object.assign(entry, { value, error: null }))
      .catch((error) => Object.assign(entry, { error }))
      .then(redraw);
  }
  if (entry.error) {
    const again = () => (loaded.delete(url), redraw());
    return h("p.faint", entry.error.message, " ", h("button", { onclick: again }, "Try again"));
  }
  if (!entry.value) return h("p.loading", "Loading…");
  if (entry.value.text === null) return h("p.faint", "None.");
  const download = h("a", { href: `${url}&whole=true`, download: true }, "Download it whole");
  return [
    place.kind === "traceback" ? text(entry.value.text) : json(entry.value.text),
    entry.value.is_cut && h("p.faint", `This is the start of ${bytes(entry.value.bytes)}. `, download),
  ];
}

/** The history holds previews, and a longer value's is 200 characters that end in dots. */
export const previewed = (preview, place, version) =>
  preview.endsWith("...") ? stored(place, version) : json(preview);

const unfolded = new Set();

/** Builds `content()` only while it is open. */
export function folded(key, label, content) {
  const isOpen = unfolded.has(key);
  const onclick = () => (isOpen ? unfolded.delete(key) : unfolded.add(key), redraw());
  return h(
    "div.fold",
    { key },
    h("button.quiet", { "aria-expanded": `${isOpen}`, onclick }, label),
    isOpen && content(),
  );
}
