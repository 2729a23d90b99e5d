// Builds elements, and updates a page in place. Text only ever becomes text nodes: nothing here parses markup.

const EVENTS = ["onclick", "oninput", "onchange", "onsubmit", "onkeydown", "onpointermove", "onpointerleave", "onblur"];
// Control characters would be invisible, and direction overrides could make one value read as another.
const DECEPTIVE = /[\0-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g;

export const visible = (text) =>
  String(text).replace(DECEPTIVE, (c) => `\\u${c.charCodeAt(0).toString(16).padStart(4, "0")}`);

const isAbsent = (value) => value === null || value === undefined || value === false;

function builder(namespace) {
  return (selector, ...children) => {
    const [tag, ...classes] = selector.split(".");
    const element = document.createElementNS(namespace, tag);
    const properties = children[0]?.constructor === Object ? children.shift() : {};
    for (const [name, value] of Object.entries(properties)) {
      if (isAbsent(value)) continue;
      if (name === "class") classes.push(value);
      else if (name === "key" || EVENTS.includes(name)) element[name] = value;
      else element.setAttribute(name, value === true ? "" : value);
    }
    if (classes.length) element.setAttribute("class", classes.join(" "));
    for (const child of children.flat(Infinity)) {
      if (!isAbsent(child)) element.append(child instanceof Node ? child : visible(child));
    }
    return element;
  };
}

/** h("a.button", { href }, "text", ...): children that are null or false are left out. */
export const h = builder("http://www.w3.org/1999/xhtml");
export const svg = builder("http://www.w3.org/2000/svg");

/** Gives `parent` these children, and keeps the nodes that match, so that focus, scroll and selection survive. */
export function show(parent, ...children) {
  patchChildren(parent, h("div", children));
}

function patchChildren(old, fresh) {
  const likeness = (node) => `${node.nodeName} ${node.key ?? node.classList?.[0] ?? ""}`;
  const spare = Map.groupBy(old.childNodes, likeness);
  const wanted = [...fresh.childNodes].map((node) => {
    const match = spare.get(likeness(node))?.shift();
    return match ? patch(match, node) : node;
  });
  for (const node of [...spare.values()].flat()) node.remove();
  let next = old.firstChild;
  for (const node of wanted) {
    if (node === next) next = next.nextSibling;
    else old.insertBefore(node, next);
  }
}

function patch(old, fresh) {
  if (old.nodeType === Node.TEXT_NODE) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return old;
  }
  for (const name of old.getAttributeNames()) {
    if (name !== "open" && !fresh.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  for (const name of EVENTS) old[name] = fresh[name];
  patchChildren(old, fresh);
  return old;
}

/** The properties that make an SVG shape work like a button. */
export function pressable(label, isPressed, press) {
  const onkeydown = (event) => {
    if (event.key !== "Enter" && event.key !== " ") return;
    event.preventDefault();
    press();
  };
  return {
    role: "button",
    tabindex: 0,
    "aria-label": label,
    "aria-pressed": `${isPressed}`,
    onclick: press,
    onkeydown,
  };
}
