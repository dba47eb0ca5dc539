// Builds elements. Strings always become text nodes, so a model's output can never be markup.

import { asText, count, isRecord } from "./format.js";

const SVG_NAMESPACE = "http://www.w3.org/2000/svg";
/** The most characters that are put in the page at once. A line of megabytes would freeze the tab. */
export const PIECE_LENGTH = 100_000;

/** Makes an element, as in `h("p.dim", { title: "optional attributes" }, ...children)`. */
export function h(selector, ...rest) {
  const [name, ...classes] = selector.split(".");
  const node = document.createElement(name);
  if (classes.length > 0) node.classList.add(...classes);
  return withAttributes(node, rest);
}

/** Like `h`, for SVG. */
export function svg(name, ...rest) {
  return withAttributes(document.createElementNS(SVG_NAMESPACE, name), rest);
}

function withAttributes(node, rest) {
  const attributes = isRecord(rest[0]) ? rest.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (value != null && value !== false) setAttribute(node, name, value);
  }
  return fill(node, rest);
}

function setAttribute(node, name, value) {
  if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
  // The page's security policy forbids a style attribute, and allows the properties.
  else if (name === "style") Object.assign(node.style, value);
  else node.setAttribute(name, value === true ? "" : value);
}

/** Replaces a node's children. Lists are flattened, and null, false and "" are left out. */
export function fill(node, ...children) {
  const fragment = new DocumentFragment();
  for (const child of children.flat(Infinity)) {
    if (child == null || child === false || child === "") continue;
    fragment.append(child instanceof Node ? child : textView(asText(child)));
  }
  node.replaceChildren(fragment);
  return node;
}

/** Text as it is or, if it is very long, its first piece and a button that adds the next. */
function textView(text) {
  if (text.length <= PIECE_LENGTH) return text;
  const button = h("button.more", { type: "button", onclick: showPiece });
  const node = h("span.pieces", button);
  let shown = 0;
  function showPiece() {
    const piece = firstPiece(text.slice(shown, shown + PIECE_LENGTH + 1));
    shown += piece.length;
    button.before(h("span", piece));
    fill(button, `Show more of the ${count(text.length - shown)} characters left`);
    if (shown === text.length) button.remove();
  }
  showPiece();
  return node;
}

/** It ends with a line if one ends late enough, and never inside a character. */
function firstPiece(text) {
  if (text.length <= PIECE_LENGTH) return text;
  const lineEnd = text.lastIndexOf("\n", PIECE_LENGTH - 1) + 1;
  if (lineEnd > PIECE_LENGTH / 2) return text.slice(0, lineEnd);
  return text.slice(0, text.codePointAt(PIECE_LENGTH - 1) > 0xffff ? PIECE_LENGTH - 1 : PIECE_LENGTH);
}

/** Like `fill`, but keeps each fold open or closed, and the focus on the control with the same `data-key`. */
export function redraw(node, ...children) {
  const titleOf = (details) => details.firstChild.textContent;
  const wasOpen = new Map([...node.querySelectorAll("details")].map((each) => [titleOf(each), each.open]));
  const focused = node.contains(document.activeElement) ? document.activeElement.dataset.key : null;
  fill(node, children);
  for (const details of node.querySelectorAll("details")) {
    details.open = wasOpen.get(titleOf(details)) ?? details.open;
  }
  const controls = focused ? [...node.querySelectorAll("[data-key]")] : [];
  controls.find((control) => control.dataset.key === focused)?.focus({ preventScroll: true });
}

/** A node whose `show` draws only when its data has changed, so that polling does not disturb a reader. */
export function region(draw) {
  const node = h("div.region");
  let drawn;
  node.show = (...data) => {
    const wanted = JSON.stringify(data);
    if (wanted !== drawn) redraw(node, draw(...data));
    drawn = wanted;
  };
  return node;
}

/** Binds keyboard shortcuts until `signal` aborts. Keys meant for a field or for the browser are left alone. */
export function onKeys(signal, actions) {
  function onKey(event) {
    const { target, key } = event;
    if (event.ctrlKey || event.metaKey || event.altKey || !Object.hasOwn(actions, key)) return;
    if (target.closest("input:not([type=range], [type=checkbox]), textarea, select")) return;
    if (key === " " && target.closest("summary, input[type=checkbox], button:not(.entry, .stepping)")) return;
    event.preventDefault();
    actions[key]();
  }
  document.addEventListener("keydown", onKey, { signal });
}
