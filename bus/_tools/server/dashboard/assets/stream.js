// Follows a task's events: each says that the page is stale, and chunks are text that a handler is writing now.

import { h } from "./dom.js";
import { taskApi } from "./http.js";
import { nudge, redraw } from "./live.js";
import { rowKey } from "./outline.js";

const CHANGES = ["message", "handled", "failure", "withdrawn", "step", "progress", "child", "status"];
const MOST_TEXT = 4000;
const MOST_WRITERS = 4;

/** A text outlasts the run that wrote it, which may have crashed or failed, or begun to wait. */
function isBeingWritten(text, { runs, outline }) {
  const key = rowKey(text, text);
  return (
    runs.some((each) => rowKey(each, each) === key && each.run === text.attempt) &&
    outline.rows.some((row) => row.key === key && row.status === "running")
  );
}

export function stream(taskId) {
  const writing = new Map();
  let source = null;
  let timer = null;

  function onChunk({ data }) {
    const { message_id, agent, key, name, attempt, text, restarts } = JSON.parse(data);
    const id = JSON.stringify([message_id, agent, key, name]);
    const before = restarts ? "" : (writing.get(id)?.text ?? "");
    if (writing.get(id)?.attempt !== attempt) nudge();
    writing.set(id, { message_id, agent, key, name, attempt, text: (before + text).slice(-MOST_TEXT) });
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
    view: (task) =>
      writing.size > 0 &&
      h(
        "section.card.list",
        { key: "writing" },
        [...writing].map(([key, each]) =>
          h(
            "article",
            { key },
            h("h2", each.agent, isBeingWritten(each, task) ? " is writing " : " wrote ", h("span.faint.id", each.name)),
            h("div.tail", h("p.prose", each.text)),
          ),
        ),
      ),
  };
}
