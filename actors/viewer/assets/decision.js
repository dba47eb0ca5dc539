// One step of a game: how its move was chosen, its line in a log, and the rewards up to it.

import { barMark, barSides, chart, legend, lineMark, rangeOf } from "./charts.js";
import { h, svg } from "./dom.js";
import { asText, dotted, duration, number, sum } from "./format.js";
import { LABELS, labelOf } from "./scores.js";
import { isChat, isMessage, valueView } from "./values.js";
import { fold, tag } from "./widgets.js";

/** How the policy chose a step's action. `seen` is the observation before it, which in a chat is the prompt. */
export function decisionView(step, seen) {
  if (!step) return h("p.empty", "No move has been made yet.");
  const part = (title, value) => value != null && value !== "" && [h("h3", title), valueView(value)];
  const prompt = step.prompt ?? (isChat(seen) ? seen : null);
  const isChatted = !step.reply && isMessage(step.action);
  const about = dotted(duration(step.decided - step.started), ...step.calls.map(callSummary));
  return [
    h("div.row", step.inherited && tag("inherited"), tag(labelOf(step)), h("span.dim", about)),
    remarksOn(step).map((text) => h("p.caution", text)),
    step.calls.map((call) => part("Reasoning", call.reasoning)),
    part("Raw reply", isChatted ? step.action : step.reply),
    part("Parsed", step.parsed),
    part("Proposed", step.proposed),
    !isChatted && part("Played", step.action),
    prompt && fold("Prompt", valueView(prompt)),
  ];
}

/** Only a model has a mind to show. */
export function decisionTitle(hasModel) {
  return hasModel ? "Model's mind" : "Decision";
}

function callSummary({ model, usage }) {
  return usage
    ? `${model}, ${usage.input_tokens ?? "?"} tokens in, ${usage.output_tokens ?? "?"} out`
    : model;
}

function remarksOn(step) {
  const notes = step.notes.filter((note) => note !== `guardrail: ${step.rule}`);
  return [step.invalid, step.rule && `Replaced by the guardrail “${step.rule}”.`, ...notes].filter(Boolean);
}

function actionSummary(action) {
  if (action == null) return "no usable action";
  if (isMessage(action)) {
    const calls = Array.isArray(action.tool_calls) ? action.tool_calls : [];
    return (
      calls.map((call) => `${asText(call?.function?.name)}()`).join(", ") || asText(action.content ?? "")
    );
  }
  const parts = typeof action === "object" ? Object.values(action) : [action];
  return parts.map((part) => asText(part)).join(" ");
}

/** What the game said of a step, if anything. */
export function reasonOf(step) {
  const reason = step.invalid ?? step.info?.reason;
  return reason == null ? null : asText(reason);
}

export function logLine(step, turn, onclick) {
  const [action, reason] = [actionSummary(step.action).slice(0, 200), reasonOf(step)?.slice(0, 500)];
  const label = step.inherited ? "inherited" : labelOf(step);
  return h(
    "button.entry",
    { type: "button", onclick },
    h("span.dim", String(turn)),
    h("span", action, reason && h("span.dim", ` · ${reason}`)),
    h("span", label !== "native" && tag(label)),
    h("span", step.invalid == null ? number(step.reward) : "–"),
  );
}

/** Marks one line of a log as the current one. */
export function markCurrent(log, line) {
  log.querySelector("[aria-current]")?.removeAttribute("aria-current");
  line?.setAttribute("aria-current", "step");
}

/** Whether the steps' rewards add up to the episode's. If a scorer gave it, their curve would mislead. */
export function curveEndsAt(steps, reward) {
  if (reward == null || steps.length < 2 || steps.every((step) => step.reward === 0)) return false;
  return Math.abs(sum(steps.map((step) => step.reward)) - reward) <= 1e-9 * Math.max(1, Math.abs(reward));
}

/** A bar for each step, coloured by who chose it, with a line for the running total and a dot at step `at`. */
export function rewardCurve(steps, at, onpick) {
  const totals = [0];
  for (const step of steps) totals.push(totals.at(-1) + step.reward);
  const axes = {
    title: "Reward by step",
    height: 150,
    x: { range: [0, steps.length + 0.5], isWhole: true },
    y: { range: rangeOf([...totals, ...steps.map((step) => step.reward)]) },
  };
  function bar(step, turn, x, y) {
    const attributes = { "data-kind": labelOf(step), onclick: () => onpick(turn) };
    const top = step.reward === 0 ? y(0) - 1.5 : y(step.reward);
    return barMark(barSides(x, turn), [y(0), top], attributes, `Step ${turn}: ${number(step.reward)}`);
  }
  const marks = (x, y) => [
    steps.map((step, index) => bar(step, index + 1, x, y)),
    lineMark(
      totals.map((total, index) => [x(index), y(total)]),
      "active",
    ),
    svg("circle", { cx: x(at), cy: y(totals[at]), r: 5, class: "here" }),
  ];
  const used = LABELS.filter((label) => steps.some((step) => labelOf(step) === label));
  return [
    chart(axes, marks),
    legend(["active", "running total"], ...used.map((label) => [label, `${label} step`])),
  ];
}
