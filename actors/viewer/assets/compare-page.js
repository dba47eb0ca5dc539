// Two runs compared task by task: the paired difference, and the tasks that B gained and lost.

import { address, MODE, only, replaceAddress, setTitle } from "./address.js";
import { differenceBreakdown, fieldChooser } from "./breakdown.js";
import { fill, h, region } from "./dom.js";
import { count, largest, number, percent, plural, signed } from "./format.js";
import { runSubtitle } from "./run-overview.js";
import { IDLE_SECONDS } from "./run-page.js";
import { intervalBar, scaleOf, verdictOf } from "./scores.js";
import { fetchView, Poller } from "./server.js";
import {
  card,
  definitionList,
  fold,
  labelledCell,
  linkedRow,
  pager,
  stackingTable,
  tag,
  tile,
  toggle,
  warnings,
} from "./widgets.js";

export const COMPARISON_PARAMS = ["a", "b", "by", "flips", "page"];

export async function comparePage(page, given, signal) {
  if (!given.a || !given.b) throw new Error("A comparison needs two runs. Tick them in the list of runs.");
  let params = only(given, COMPARISON_PARAMS);
  const view = region((data, shown) => comparisonView(data, shown, change));
  const poller = new Poller(update, signal);

  function change(changes) {
    params = { ...params, ...changes };
    replaceAddress("compare", params);
    poller.refresh();
  }
  async function update() {
    const asked = params;
    const data = await fetchView("comparison", asked, signal);
    if (!asked.flips && data.counts.lost === 0 && data.counts.gained > 0) change({ flips: "gained" });
    else view.show(data, asked);
    if (!view.isConnected) fill(page, view);
    return data.reading < 1 ? 0 : IDLE_SECONDS;
  }

  setTitle("Comparison");
  fill(page, h("p.empty", "Reading both runs…"));
  await poller.run();
}

function comparisonView(data, params, change) {
  const { comparison, runs } = data;
  const swapped = address("compare", { a: params.b, b: params.a, by: params.by });
  const fields = data.break_down_by ?? runs.a.fields;
  const chooser = h(
    "div.row",
    h("h2", "Difference by"),
    fieldChooser(fields, params.by, (by) => change({ by })),
  );
  return [
    h(
      "div.row.heading",
      h("h1.gap", "Comparison"),
      MODE !== "report" && h("a.button", { href: swapped }, "Swap A and B"),
    ),
    warnings(comparison.warnings),
    h(
      "div.tiles",
      ["a", "b"].map((side) => sideTile(side, params[side], runs[side], comparison[side])),
      differenceTile("Reward", comparison.reward, number),
      comparison.success && differenceTile("Success", comparison.success, percent),
    ),
    (fields.length > 0 || data.problem) &&
      card(
        null,
        chooser,
        warnings([data.problem]),
        comparison.breakdown && differenceBreakdown(comparison.breakdown, data.values),
      ),
    flipsCard(data, params, change),
    card(null, fold("The whole report, as the command prints it", definitionList(data.lines))),
  ];
}

export function sideName(side) {
  return h("span.side", { "data-side": side }, side.toUpperCase());
}

function sideTile(side, name, run, coverage) {
  return h(
    "div.card.tile.of-comparison",
    h("div.run-name", sideName(side), h("a", { href: address("run", { run: name }) }, run.title)),
    h("div.dim", runSubtitle(run)),
    h("div.dim", `${count(coverage.compared)} of ${plural(coverage.episodes, "episode")} compared`),
  );
}

function differenceTile(title, gap, form) {
  const verdict = verdictOf(gap);
  const reach = largest(scaleOf([gap]).map(Math.abs)) || 1;
  const node = tile(
    `${title}, B minus A`,
    [signed(form)(gap.mean), tag(verdict.words, verdict.kind)],
    intervalBar(gap, [-reach, reach], verdict.kind),
    gap.low != null && `95% interval ${signed(form)(gap.low)} to ${signed(form)(gap.high)}`,
    `A ${form(gap.a)}, B ${form(gap.b)}, on ${plural(gap.tasks, "task")}`,
  );
  node.classList.add("of-comparison", "difference");
  return node;
}

function flipsCard(data, params, change) {
  const { counts, comparison, flips, meanings } = data;
  const shown = params.flips ?? "lost";
  function tab(kind) {
    const swatch = h("i.swatch", { "data-kind": kind === "lost" ? "error" : "success" });
    const words = `${count(counts[kind])} ${kind}`;
    return toggle(kind, kind === shown, () => change({ flips: kind, page: null }), swatch, words);
  }
  const form = comparison.success ? percent : number;
  const headings = ["Task", "Input", "Target", "A's attempt", "B's attempt"];
  const rows = flips.map((flipped) => flipRow(flipped, params, form));
  const listed = data.listed ?? counts[shown];
  return card(
    "Tasks that changed",
    h("div.row.tools", tab("lost"), tab("gained"), h("span.dim", `These are ${meanings[shown]}.`)),
    rows.length > 0 ? stackingTable(headings, rows) : h("p.empty", `B ${shown} no task.`),
    listed < counts[shown] && h("p.dim", `This report lists the first ${count(listed)}.`),
    pager(listed, data.page_size, Number(params.page ?? 0), (page) => change({ page: page || null })),
  );
}

function attemptCell(label, attempt) {
  if (!attempt) return labelledCell(label, { class: "prose dim" }, "Reading…");
  const { answer, explanation } = attempt.preview;
  const verdict = h(
    "div.attempt-verdict",
    tag(attempt.outcome),
    " ",
    h("span.dim", explanation || attempt.cause),
  );
  return labelledCell(label, { class: "prose" }, answer, verdict);
}

function flipRow({ flip, a, b, is_left_out: isLeftOut }, params, form) {
  const href = address("pair", { ...params, page: null, task: flip.task_id });
  const name = isLeftOut
    ? h("b", { title: "This report does not hold its transcripts" }, flip.task_id)
    : h("a", { href }, flip.task_id);
  const cells = [
    labelledCell("Task", { class: "task" }, name, h("div.dim.whole", `${form(flip.a)} → ${form(flip.b)}`)),
    labelledCell("Input", { class: "prose" }, a?.preview.input),
    labelledCell("Target", { class: "short" }, a?.preview.target),
    attemptCell("A", a),
    attemptCell("B", b),
  ];
  return isLeftOut ? h("tr", cells) : linkedRow(href, cells);
}
