// Follows a task's events: each says that the page is stale, and chunks are text that a handler is writing now.

import { h } from "./dom.js";
import { taskApi } from "./http.js";
import { nudge, redraw } from "./live.js";

const CHANGES = ["message", "handled", "failure", "withdrawn", "step", "status"];
const MOST_TEXT = 4000;
const MOST_WRITERS = 4;

export function stream(taskId) {
  const writing = new Map();
  let source = null;
  let timer = null;

  function onChunk({ data }) {
    const { message_id, agent, key, name, text, restarts } = JSON.parse(data);
    const id = JSON.stringify([message_id, agent, key, name]);
    const before = restarts ? "" : (writing.get(id)?.text ?? "");
    writing.set(id, { agent, name, text: (before + text).slice(-MOST_TEXT) });
    if (writing.size > MOST_WRITERS) writing.delete(writing.keys().next().value);
    timer ??= setTimeout(() => ((timer = null), redraw()), 150);
  }

  function onHandled({ data }) {
    const { message_id, agent, key } = JSON.parse(data);
    const start = JSON.stringify([message_id, agent, key]).slice(0, -1);
    for (const id of writing.keys()) if (id.startsWith(start)) writing.delete(id);
  }

  function stop() {
    source?.close();
    source = null;
    writing.clear();
  }

  // A browser allows few connections to one server, so a tab in the background gives its own up.
  const onHidden = () => document.hidden && stop();
  document.addEventListener("visibilitychange", onHidden);
  let isClosed = false;

  return {
    follow(isWanted) {
      if (!isWanted || isClosed || document.hidden) return stop();
      if (source) return;
      source = new EventSource(taskApi(taskId, "events"));
      for (const name of CHANGES) source.addEventListener(name, nudge);
      source.addEventListener("chunk", onChunk);
      source.addEventListener("handled", onHandled);
    },
    close() {
      isClosed = true;
      stop();
      document.removeEventListener("visibilitychange", onHidden);
    },
    view: () =>
      writing.size > 0 &&
      h(
        "section.card.list",
        { key: "writing" },
        [...writing].map(([key, { agent, name, text }]) =>
          h(
            "article",
            { key },
            h("h2", `${agent} is writing `, h("span.faint.id", name)),
            h("div.tail", h("p.prose", text)),
          ),
        ),
      ),
  };
}
