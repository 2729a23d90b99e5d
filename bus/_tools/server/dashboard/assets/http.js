// Calls the server. Addresses are relative, so that the dashboard also works under a prefix.

export class Refused extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

export function address(path, parameters = {}) {
  const given = Object.entries(parameters).filter(([, value]) => (value ?? "") !== "");
  return given.length ? `${path}?${new URLSearchParams(given)}` : path;
}

/** The id is in the query, since a browser drops "." and ".." from a path. */
export const taskApi = (id, action) => address(`api/tasks/-/${action}`, { id });

// A list shows results as text, so a number that JavaScript would round keeps its digits.
const exactly = (_, value, context) =>
  typeof value === "number" && Math.abs(value) > Number.MAX_SAFE_INTEGER && context
    ? JSON.rawJSON(context.source)
    : value;

function noAnswer() {
  throw new Refused("The server does not answer.", 0);
}

async function respond(url, options) {
  const response = await fetch(url, { ...options, redirect: "manual" }).catch(noAnswer);
  if (response.ok) return response;
  // No route redirects, so a redirect leads to the sign-in of the application in which the dashboard is mounted.
  if (response.status === 401 || response.type === "opaqueredirect")
    throw new Refused("You are signed out, so nothing was done. Sign in again, in another tab to keep this one.", 401);
  const { detail } = await response.json().catch(() => ({}));
  throw new Refused(typeof detail === "string" ? detail : `The server answered ${response.status}.`, response.status);
}

async function call(url, options, reviver) {
  const response = await respond(url, options);
  return response.status === 204 ? null : JSON.parse(await response.text().catch(noAnswer), reviver);
}

// A read on a dead connection may never end, and its page would never try again.
const reading = () => ({ cache: "no-store", signal: AbortSignal.timeout(120_000) });

export const getText = async (path, parameters) => (await respond(address(path, parameters), reading())).text();

export const get = (path, parameters) => call(address(path, parameters), reading());

export const getExactly = (path, parameters) => call(address(path, parameters), reading(), exactly);

export const remove = (path) => call(path, { method: "DELETE" });

/** A string is sent as it is, for JSON whose numbers must not pass through JavaScript. */
export const post = (path, body = {}) =>
  call(path, {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: typeof body === "string" ? body : JSON.stringify(body),
  });
