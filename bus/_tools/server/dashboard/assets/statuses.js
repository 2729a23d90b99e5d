// What the statuses of tasks, deliveries and steps mean to someone on call.

export const STATUSES = ["running", "waiting", "paused", "stalled", "failed", "timed_out", "cancelled", "completed"];

export const CANCELLABLE = ["running", "waiting", "paused", "stalled", "failed", "completed"];

export const REASONS = {
  stalled: "Nothing is left to run, and no handler ended it.",
  paused: "Someone paused it or an ancestor, it is in a loop that branches, or a budget is spent or needs a price.",
};

// The statuses, the most urgent first.
const TONES = {
  bad: ["failed", "dead", "timed_out", "outcome unknown", "no worker"],
  warn: ["stalled", "paused", "retrying", "blocked", "unrouted"],
  busy: ["running", "ready", "parked", "published"],
  wait: ["waiting", "delayed", "due"],
  good: ["completed", "handled", "done"],
};

export const tone = (status) => Object.keys(TONES).find((name) => TONES[name].includes(status)) ?? "plain";

export const urgency = (status) => [...Object.keys(TONES), "plain"].indexOf(tone(status));

export const spoken = (status) => status.replace("_", " ");
