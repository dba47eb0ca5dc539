// An episode as one column. transcript.py makes the entries, and markup.py their trees of Markdown and code.

import { fill, h } from "./dom.js";
import { asText, dotted, duration, number, plural } from "./format.js";
import { tokensText } from "./scores.js";
import { fetchView } from "./server.js";
import { dataView, valueView, verbatim } from "./values.js";
import { definitionList, fold, shortened, tag } from "./widgets.js";

/** Only these elements are made from a tree, and none gets an attribute that could fetch or run anything. */
const MARKUP_TAGS = new Set(
  "p pre code span em strong blockquote hr ul ol li h1 h2 h3 h4 h5 h6 table thead tbody tr th td".split(" "),
);
const LONG_REPLY_LINES = 120;
const LONG_PROMPT_LINES = 40;

const ENTRY_VIEWS = {
  step: stepHeading,
  message: messageView,
  conversation: conversationView,
  program: programView,
  repeated: ({ count: messages }) => h("p.dim.repeated", `${plural(messages, "message")} as above`),
  remark: ({ text, failed }) => h(failed ? "p.warning.failure" : "p.warning", text),
  info: ({ value }) => h("div.step-info", fold("Step info", valueView(value))),
};

/** A transcript that is fetched and drawn piece by piece, so that the start of a long one shows at once. */
export class Transcript {
  node = h("div.transcript");
  #entries = [];
  #isRaw = false;
  #conversation;

  /** `onpiece` is called after each piece has been drawn. */
  async load({ run, task, sample }, signal, onpiece = () => {}) {
    for (let total = null; total == null || this.#entries.length < total; ) {
      const piece = await fetchView("transcript", { run, task, sample, start: this.#entries.length }, signal);
      total = piece.count;
      this.#entries = this.#entries.concat(piece.entries);
      this.#append(piece.entries);
      onpiece();
    }
    if (this.#entries.length === 0) fill(this.node, h("p.empty", "Nothing was played."));
    this.node.dataset.whole = "";
  }

  /** Shows each text as it was written, or else with its Markdown rendered. */
  setRaw(isRaw) {
    this.#isRaw = isRaw;
    fill(this.node);
    this.#append(this.#entries);
  }

  /** Scrolls to a step. Returns false if it has not been drawn yet. */
  goToStep(step) {
    const heading = this.node.querySelector(`[data-step="${Number(step)}"]`);
    heading?.scrollIntoView();
    return heading != null;
  }

  #append(entries) {
    for (const entry of entries) {
      const view = ENTRY_VIEWS[entry.kind](entry, this.#isRaw);
      (entry.in_conversation ? this.#conversation : this.node).append(view);
      if (entry.kind === "conversation") this.#conversation = view;
    }
  }
}

function markupView(node) {
  if (typeof node === "string") return node;
  const [name, detail, children] = node;
  return h(MARKUP_TAGS.has(name) ? name : "span", { "data-code": detail }, children.map(markupView));
}

/** One part of a message. Text with no `language` is a program's output, or a game's board. */
function partView(part, isRaw, mostLines) {
  if ("value" in part) return valueView(part.value);
  const { text, language, tree, fields } = part;
  if (fields && !isRaw) return h("div.fields-of-value", fieldsView(fields, isRaw));
  if (isRaw || !language) return shortened(h("pre.bare", text), text, mostLines);
  return shortened(tree ? h("div.markup", tree.map(markupView)) : h("div.text", text), text, mostLines);
}

function fieldsView(fields, isRaw) {
  return definitionList(fields.map(({ name, part }) => [name, partView(part, isRaw) ?? "null"]));
}

function stepHeading({ number: step, label, reward, seconds, tokens }) {
  const usage = tokens && tokensText(tokens);
  return h(
    "div.step-heading",
    { "data-step": step },
    h("b", `Step ${step}`),
    label !== "native" && tag(label),
    h("span", dotted(duration(seconds), usage, reward !== 0 && `reward ${number(reward)}`)),
  );
}

function messageView({ role, label, parts, reasoning, calls, failed }, isRaw) {
  const mostLines = role === "assistant" ? LONG_REPLY_LINES : LONG_PROMPT_LINES;
  return h(
    failed ? "div.message.failed" : "div.message",
    { "data-role": role },
    h("div.speaker", label, failed && tag("error")),
    reasoning && reasoningFold(reasoning, isRaw),
    parts.map((part) => partView(part, isRaw, mostLines)),
    calls.map((call) => toolCallView(call, isRaw)),
    parts.length + calls.length === 0 && h("p.dim", "No text."),
  );
}

function reasoningFold(reasoning, isRaw) {
  const title = ["Reasoning", h("span.dim", ` · ${plural(reasoning.text.length, "character")}`)];
  return h("div.reasoning", fold(title, partView(reasoning, isRaw, Infinity)));
}

function toolCallView({ name, id, arguments: given, result, failed }, isRaw) {
  return h(
    failed ? "div.tool-call.failed" : "div.tool-call",
    h(
      "div.row.call-name",
      h("b", name),
      failed && tag("error"),
      h("span.gap"),
      id != null && h("span.dim", asText(id)),
    ),
    given.length > 0 && fieldsView(given, isRaw),
    result &&
      h(
        "div.result",
        result.length > 0 ? result.map((part) => partView(part, isRaw)) : h("span.dim", "No output."),
      ),
  );
}

function conversationView({ title, tools, open }) {
  return h("details.conversation", { open }, h("summary", title), toolsFold(tools));
}

/** The tools that a model was offered, each with its description and its parameters. */
export function toolsFold(tools) {
  if (tools.length === 0) return null;
  const functions = tools.map((tool) => tool?.function ?? tool ?? {});
  const nameOf = (tool) => asText(tool.name ?? tool.type ?? "tool");
  const definition = (tool) => [
    nameOf(tool),
    [
      h("div.text", asText(tool.description ?? "")),
      tool.parameters && fold("Parameters", dataView(tool.parameters)),
    ],
  ];
  const title = `${plural(tools.length, "tool")}: ${functions.map(nameOf).join(", ")}`;
  return h("div.tool-definitions", fold(title, definitionList(functions.map(definition))));
}

function programView({ title, program }) {
  const output = (name, text) => text && [h("h3", name), verbatim(text)];
  const hasFailed = program.exit_status !== 0;
  return h(
    hasFailed ? "details.program.failed" : "details.program",
    { open: hasFailed },
    h("summary", title),
    output("End of standard output", program.stdout),
    output("End of standard error", program.stderr),
  );
}

/** The switch between rendered and raw text, for some transcripts. */
export function rawSwitch(...transcripts) {
  function onchange(event) {
    for (const transcript of transcripts) transcript.setRaw(event.target.checked);
  }
  return h("label.chip", h("input", { type: "checkbox", onchange }), "Raw text");
}
