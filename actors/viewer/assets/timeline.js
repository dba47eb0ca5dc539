// Where an episode's time and tokens went.

import { barMark, barSides, chart, legend } from "./charts.js";
import { h } from "./dom.js";
import { count, dotted, duration, groupedBy, largest } from "./format.js";
import { spendTable } from "./scores.js";
import { card } from "./widgets.js";

const SPAN_KINDS = {
  policy: "active",
  "policy requests": "active",
  environment: "native",
  grading: "guardrail",
};
// A row that took less than this share of the episode says nothing, unless something failed in it.
const NEGLIGIBLE_SHARE = 0.005;

/** `onpick` is given the number of the step that is clicked. */
export function timelineCard({ spans, tokens, spend_by_role: spendByRole }, onpick) {
  const known = tokens.filter((call) => call.input != null && call.output != null);
  return card(
    "Time and tokens",
    spanRows(spans, onpick),
    known.length > 1 && tokenChart(known, onpick),
    tokens.length > 0 && spendTable(spendByRole),
  );
}

/** The seconds that some spans cover. Parallel requests overlap, and count once. */
function coveredSeconds(spans) {
  let [covered, reached] = [0, 0];
  for (const { start, seconds } of [...spans].sort((one, other) => one.start - other.start)) {
    covered += Math.max(0, start + seconds - Math.max(start, reached));
    reached = Math.max(reached, start + seconds);
  }
  return covered;
}

function spanRows(spans, onpick) {
  if (spans.length === 0) return null;
  const total = largest(spans.map(({ start, seconds }) => start + seconds)) || 1;
  const isWorthShowing = ([name, own]) =>
    name === "policy" || own.some(({ failed }) => failed) || coveredSeconds(own) >= total * NEGLIGIBLE_SHARE;
  const rows = [...groupedBy(spans, (span) => span.row)].filter(isWorthShowing);
  const row = ([name, own]) => [
    h("span", name),
    h(
      "div.track",
      own.map((span) => spanMark(span, total, onpick)),
    ),
    h("span.dim", duration(coveredSeconds(own))),
  ];
  return h("div.timeline", rows.map(row), h("b", "in all"), h("span"), h("b", duration(total)));
}

function spanKind({ row, failed }) {
  if (failed) return "error";
  if (Object.hasOwn(SPAN_KINDS, row)) return SPAN_KINDS[row];
  return row.endsWith("requests") ? "guardrail" : "unsure";
}

function spanMark(span, total, onpick) {
  const { start, seconds, step } = span;
  return h("i", {
    "data-kind": spanKind(span),
    class: step && "pick",
    title: dotted(step && `Step ${step}`, duration(seconds)),
    style: { left: `${(100 * start) / total}%`, width: `${(100 * seconds) / total}%` },
    onclick: step && (() => onpick(step)),
  });
}

function tokenChart(calls, onpick) {
  const axes = {
    title: "Tokens of each call",
    height: 120,
    x: { range: [0.5, calls.length + 0.5], isWhole: true },
    y: { range: [0, largest(calls.map(({ input, output }) => input + output))], isWhole: true },
  };
  function bars({ role, step, input, output }, at, x, y) {
    const title = dotted(role, step && `step ${step}`, `${count(input)} in, ${count(output)} out`);
    const part = (from, to, kind) =>
      barMark(
        barSides(x, at + 1),
        [y(from), y(to)],
        { "data-kind": kind, onclick: step && (() => onpick(step)) },
        title,
      );
    return [part(0, input, "faint"), part(input, input + output, role === "policy" ? "active" : "guardrail")];
  }
  const others = calls.some(({ role }) => role !== "policy") ? [["guardrail", "other roles' out"]] : [];
  return [
    h("h3", "Tokens of each call"),
    chart(axes, (x, y) => calls.map((call, at) => bars(call, at, x, y))),
    legend(["faint", "in"], ["active", "the policy's out"], ...others),
  ];
}
