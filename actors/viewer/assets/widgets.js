// The parts that pages are built from.

import { visit } from "./address.js";
import { h, onKeys, PIECE_LENGTH } from "./dom.js";
import { asText, count, sum } from "./format.js";

const LONG_TEXT_LINES = 24;
const CHARACTERS_IN_A_LINE = 110;

export function card(title, ...children) {
  return h("section.card", title && h("h2", title), children);
}

export function fold(title, ...children) {
  return h("details", h("summary", title), children);
}

export function openFold(title, ...children) {
  return h("details", { open: true }, h("summary", title), children);
}

export function field(title, control) {
  return h("label.field", h("span", title), control);
}

export function warnings(texts) {
  return texts.filter(Boolean).map((text) => h("p.warning", { role: "note" }, asText(text)));
}

export function tag(word, kind = word) {
  return h("span.tag", { "data-kind": kind }, word);
}

export function tile(title, value, ...lines) {
  const details = lines.filter(Boolean).map((line) => h("div.dim", line));
  return h("div.card.tile", h("h2", title), h("div.big", value), details);
}

/** `options` are pairs of a value and its title. */
export function select(options, chosen, onchange, attributes = {}) {
  const option = ([value, title]) =>
    h("option", { value, selected: String(value) === String(chosen) }, title);
  const listener = (event) => onchange(event.target.value);
  return h("select", { ...attributes, onchange: listener }, options.map(option));
}

/** Options for `select` whose titles are their values. */
export function plainOptions(values) {
  return values.map((value) => [value, value]);
}

/** A button that is on or off. `key` identifies it when its region is redrawn. */
export function toggle(key, isOn, onclick, ...children) {
  return h(
    "button.chip",
    { type: "button", "data-key": key, "aria-pressed": String(isOn), onclick },
    children,
  );
}

export function table(headings, rows) {
  const head = h(
    "thead",
    h(
      "tr",
      headings.map((heading) => h("th", heading)),
    ),
  );
  return h("div.scroll", h("table", head, h("tbody", rows)));
}

/** A table of text, whose rows become blocks on a narrow screen. Its cells come from `labelledCell`. */
export function stackingTable(headings, rows) {
  const node = table(headings, rows);
  node.classList.add("stacking");
  return node;
}

export function labelledCell(label, attributes, ...children) {
  return h("td", { "data-label": label, ...attributes }, children);
}

export function plainRow(...cells) {
  return h(
    "tr",
    cells.map((cell) => h("td", [cell])),
  );
}

/** A row that opens `href` when it is clicked, unless the click was on a control or selected some text. */
export function linkedRow(href, ...cells) {
  function onclick(event) {
    if (!event.target.closest("a, input, label") && getSelection().isCollapsed) visit(href);
  }
  return h("tr.linked", { onclick }, cells);
}

export function definitionList(pairs) {
  const known = pairs.filter(([, value]) => value != null && value !== "" && value !== false);
  return h(
    "dl",
    known.map(([name, value]) => [h("dt", name), h("dd", [value])]),
  );
}

export function pager(total, size, page, turnTo) {
  if (total <= size && page === 0) return null;
  function button(title, to, disabled) {
    function onclick(event) {
      event.target.closest(".card").scrollIntoView();
      turnTo(to);
    }
    return h("button", { disabled, onclick, "data-key": title }, title);
  }
  return h(
    "div.row.pager",
    h("span.dim", `Page ${count(page + 1)} of ${count(Math.ceil(total / size))}`),
    button("Previous", page - 1, page === 0),
    button("Next", page + 1, (page + 1) * size >= total),
  );
}

/** Shows the start of a long text, with a button for the rest. The page then has no scrollers inside it. */
export function shortened(node, text, mostLines = LONG_TEXT_LINES) {
  const lines = sum(text.split("\n").map((line) => Math.ceil((line.length || 1) / CHARACTERS_IN_A_LINE)));
  if (lines <= mostLines * 1.5) return node;
  const box = h("div.shortened", { style: { maxHeight: `${mostLines * 1.4}em` } }, node);
  function showAll() {
    box.replaceWith(node);
    button.remove();
  }
  const extent = text.length > PIECE_LENGTH ? "more of" : "all";
  const button = h("button.more", { onclick: showAll }, `Show ${extent} ${count(text.length)} characters`);
  return [box, button];
}

/** The way back to a list, and to the neighbours of one of its items. It also binds p, n and Esc. */
export function listNavigation({ back, backTitle, noun, place, addressOf }, signal) {
  const previous = place.previous && addressOf(place.previous);
  const next = place.next && addressOf(place.next);
  onKeys(signal, { p: () => visit(previous), n: () => visit(next), Escape: () => visit(back) });
  const link = (href, title) => h("a.button", { href, "aria-disabled": !href && "true" }, title);
  return h(
    "div.row.navigation",
    h("a.gap.back", { href: back }, `← ${backTitle}`),
    place.position != null && h("span.dim.place", `${count(place.position + 1)} of ${count(place.count)}`),
    link(previous, `Previous ${noun}`),
    link(next, `Next ${noun}`),
  );
}

/** The page of its list that an item is on, for an address. */
export function pageHolding(place) {
  return Math.floor((place.position ?? 0) / place.page_size) || null;
}

/** `keys` are pairs of some keys and what they do. */
export function keyHints(keys) {
  return h(
    "p.dim.keys",
    keys.map(([names, does]) => h("span", h("kbd", names), does)),
  );
}

/** Puts an error at the top of the page, in place of any word that it is loading. Returns the notice. */
export function showFailure(error, ...children) {
  const main = document.getElementById("page");
  const notice = h("div.warning.failure.row", { role: "alert" }, h("span.gap", error.message), children);
  main.querySelector(":scope > .empty")?.remove();
  main.prepend(notice);
  return notice;
}
