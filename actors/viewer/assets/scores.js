// Displays scores, each with its denominator, its interval and the share of moves that were the policy's own.

import { h } from "./dom.js";
import { costText, count, duration, largest, number, percent, plural, smallest, sum } from "./format.js";
import { plainRow, table, warnings } from "./widgets.js";

export const LABELS = ["native", "fallback", "guardrail", "invalid"];

export function labelOf(step) {
  return step.invalid == null ? step.source : "invalid";
}

export function labelCounts(steps) {
  return LABELS.map((label) => steps.filter((step) => labelOf(step) === label).length);
}

/** A bar in parts, each a pair of its kind and its share of the width. */
export function strip(parts) {
  const piece = ([kind, share]) => h("i", { "data-kind": kind, style: { width: `${share * 100}%` } });
  return h("div.strip", parts.map(piece));
}

/** Who made the moves. `amounts` are in the order of `LABELS`. */
export function shares(amounts) {
  const total = sum(amounts);
  if (!total) return h("span.dim", "no steps");
  const parts = LABELS.map((label, at) => [label, amounts[at] / total]);
  const named = parts.filter(([label, share]) => share > 0 || label === "native");
  const word = ([label, share]) => h("span", { "data-kind": label }, `${percent(share)} ${label}`);
  return h("div.shares", strip(parts), h("div.words", named.map(word)));
}

export function summaryShares(summary) {
  return shares(LABELS.map((label) => summary.step_shares[label] ?? 0));
}

export function moveWarnings(labels) {
  const hasNoOwnMove = sum(labels) > 0 && labels[0] === 0;
  return warnings([hasNoOwnMove && "No move here was the policy's own, so this says nothing of its skill."]);
}

export function rewardText(reward) {
  return reward == null ? h("span.dim", "no reward") : number(reward);
}

export function scoredOf(summary) {
  return `${count(summary.scored)} of ${plural(summary.episodes, "episode")} scored`;
}

function hasInterval({ low, high }) {
  return low != null && low !== high;
}

export function rangeText(estimate, form) {
  return hasInterval(estimate) ? `${form(estimate.low)} to ${form(estimate.high)}` : "no interval";
}

export function intervalText(estimate, form) {
  return hasInterval(estimate) ? `95% interval ${rangeText(estimate, form)}` : "no interval";
}

/** The range that holds some estimates with their intervals, and 0. */
export function scaleOf(estimates) {
  const values = estimates.flatMap(({ mean, low, high }) => [mean, low ?? mean, high ?? mean]);
  return [smallest([0, ...values]), largest([0, ...values])];
}

/** An estimate as a dot in its interval, with a line at 0. */
export function intervalBar({ mean, low, high }, [least, most], kind = "active") {
  const place = (value) => (100 * (value - least)) / (most - least || 1);
  const band = { left: `${place(low ?? mean)}%`, right: `${100 - place(high ?? mean)}%` };
  return h(
    "div.interval",
    { "data-kind": kind },
    h("i.zero", { style: { left: `${place(0)}%` } }),
    h("i.band", { style: band }),
    h("i.dot", { style: { left: `${place(mean)}%` } }),
  );
}

/** What a difference of B minus A shows, in the words of `episodes compare`. */
export function verdictOf({ low, high }) {
  if (low == null) return { words: "there is no interval", kind: "unsure" };
  if (low > 0) return { words: "B is higher", kind: "success" };
  return high < 0 ? { words: "A is higher", kind: "error" } : { words: "it could be chance", kind: "unsure" };
}

/** A total that leaves out some calls is only a lower bound. */
export function atLeast(text, callsLeftOut) {
  return callsLeftOut > 0 ? `${text} or more` : text;
}

/** The tokens of a `Spend`, in the words of the command line. */
export function tokensText({ input_tokens: input, output_tokens: output, calls_without_usage: unknown }) {
  const parts = [
    input != null && `${count(input)} tokens in`,
    output != null && `${count(output)} ${input == null ? "tokens out" : "out"}`,
    unknown > 0 &&
      `${input == null && output == null ? "tokens " : ""}unknown for ${plural(unknown, "call")}`,
  ];
  return parts.filter(Boolean).join(", ");
}

/** Calls, tokens, time and cost for each role, from a `spend_by_role`. */
export function spendTable(spendByRole) {
  const known = (value, form) => (value == null ? h("span.dim", "unknown") : form(value));
  const row = ([role, spend]) =>
    plainRow(
      role,
      count(spend.calls),
      known(spend.input_tokens, (tokens) => atLeast(count(tokens), spend.calls_without_usage)),
      known(spend.output_tokens, (tokens) => atLeast(count(tokens), spend.calls_without_usage)),
      known(spend.seconds || null, (seconds) => h("span.whole", duration(seconds / spend.calls))),
      known(spend.cost, (cost) => atLeast(costText(cost), spend.calls_without_cost)),
    );
  const headings = ["Role", "Calls", "Tokens in", "Tokens out", "Time a call", "Cost"];
  const total = (name) => sum(Object.values(spendByRole).map((spend) => spend[name]));
  const gap = (words, calls) => calls > 0 && h("p.dim", `${words} unknown for ${plural(calls, "call")}.`);
  const hasCost = Object.values(spendByRole).some((spend) => spend.cost != null);
  return h(
    "div.spend",
    table(headings, Object.entries(spendByRole).map(row)),
    gap("Tokens are", total("calls_without_usage")),
    hasCost && gap("The cost is", total("calls_without_cost")),
  );
}
