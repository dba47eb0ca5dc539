// A suite: its table of models and environments, and each model's score against its cost.

import { address, setTitle } from "./address.js";
import { chart, rangeOf } from "./charts.js";
import { fill, h, region, svg } from "./dom.js";
import {
  costText,
  count,
  dotted,
  duration,
  groupedBy,
  largest,
  number,
  plural,
  withDigits,
} from "./format.js";
import { IDLE_SECONDS } from "./run-page.js";
import { atLeast, intervalBar, rangeText, rewardText, scaleOf } from "./scores.js";
import { fetchView, Poller } from "./server.js";
import { card, fold, labelledCell, plainRow, stackingTable, table, tag, warnings } from "./widgets.js";

const BEST_MARK = "★";
const BEST_LEGEND =
  "No other model is shown to be better there, by paired comparisons that allow for their number.";
// Costs that differ by more than this factor are drawn on a logarithmic axis.
const WIDEST_LINEAR_SPREAD = 30;
const SHOWN_WARNINGS = 4;
const LABEL = { characterWidth: 7, height: 14, gap: 10 };

export async function suitePage(page, params, signal) {
  const view = region(suiteView);
  async function update() {
    const suite = await fetchView("suite", { suite: params.suite ?? "." }, signal);
    setTitle(suite.title);
    view.show(suite);
    if (!view.isConnected) fill(page, view);
    return IDLE_SECONDS;
  }
  await new Poller(update, signal).run();
}

function suiteView(suite) {
  const runs = suite.rows.filter((row) => row.group == null);
  const byEnv = groupedBy(runs, (row) => row.env);
  const models = [...new Set(runs.map((row) => row.policy))];
  const problems = runs
    .filter((row) => row.problem)
    .map((row) => `${row.policy} on ${row.env}: ${row.problem}`);
  const groups = groupedBy(
    suite.rows.filter((row) => row.group != null),
    (row) => row.env,
  );
  return [
    h("div.row", h("h1", suite.title), tag("suite", "active")),
    h("p.dim.lead", `${plural(models.length, "model")} on ${plural(byEnv.size, "environment")}`),
    card(
      "Mean reward",
      h(
        "div.suite",
        stackingTable(
          ["Environment", ...models],
          [...byEnv].map((entry) => environmentRow(entry, models)),
        ),
      ),
      runs.some((row) => row.among_best) && h("p.dim", `${BEST_MARK} ${BEST_LEGEND}`),
    ),
    suiteWarnings([...problems, ...suite.warnings]),
    costCard(byEnv),
    [...groups].map(([env, rows]) => card(`${env}, by ${suite.by ?? "group"}`, groupTable(rows, models))),
  ];
}

/** Every run may have several, and all of them would push the charts out of view. */
function suiteWarnings(texts) {
  const rest = texts.slice(SHOWN_WARNINGS);
  return [
    warnings(texts.slice(0, SHOWN_WARNINGS)),
    rest.length > 0 && fold(plural(rest.length, "more warning"), warnings(rest)),
  ];
}

/** Three significant digits, as in the table that the command prints. */
function suiteFigure(value) {
  return withDigits(value, 3);
}

function costOf(row) {
  return atLeast(`cost ${costText(row.cost)}`, row.calls_without_cost);
}

function estimateOf({ reward, low, high }) {
  return { mean: reward, low, high };
}

function environmentRow([env, rows], models) {
  const scale = scaleOf(rows.filter((row) => row.reward != null).map(estimateOf));
  const cellOf = (model) =>
    suiteCell(
      rows.find((row) => row.policy === model),
      scale,
    );
  const cells = models.map((model) => labelledCell(model, {}, cellOf(model)));
  return h("tr", labelledCell(null, {}, h("b", env)), cells);
}

function suiteCell(row, scale) {
  if (!row) return null;
  const scored = `${count(row.scored)} scored`;
  const content = [
    h(
      "div.big",
      row.reward == null ? rewardText(null) : suiteFigure(row.reward),
      row.among_best && h("span.best", { title: BEST_LEGEND }, BEST_MARK),
      row.status !== "complete" && tag(row.status),
    ),
    row.reward != null && intervalBar(estimateOf(row), scale, row.among_best ? "success" : "active"),
    h("div.dim", dotted(row.reward != null && rangeText(row, suiteFigure), scored)),
    row.without_reward > 0 && h("div.caution", `${count(row.without_reward)} with no reward`),
    h(
      "div.dim",
      dotted(
        row.cost != null && costOf(row),
        row.seconds_per_call && `${duration(row.seconds_per_call)} a call`,
      ),
    ),
  ];
  if (!row.run) return h("div.suite-cell", content);
  const comparison = address("compare", { a: row.leader, b: row.run });
  return [
    h("a.suite-cell", { href: address("run", { run: row.run }) }, content),
    row.leader && h("a.versus", { href: comparison }, "Compare with the highest"),
  ];
}

function groupTable(rows, models) {
  function cell(row) {
    if (row?.reward == null) return rewardText(null);
    return [
      h("b", suiteFigure(row.reward)),
      h("span.dim", `  ${dotted(rangeText(row, suiteFigure), `${count(row.scored)} scored`)}`),
    ];
  }
  const line = ([group, own]) =>
    plainRow(group, ...models.map((model) => cell(own.find((row) => row.policy === model))));
  return table(["Group", ...models], [...groupedBy(rows, (row) => row.group)].map(line));
}

function costCard(byEnv) {
  const isPriced = (row) => row.cost != null && row.reward != null;
  const priced = [...byEnv]
    .map(([env, rows]) => [env, rows.filter(isPriced)])
    .filter(([, rows]) => rows.length > 0);
  if (priced.length === 0) {
    return card(
      "Reward against cost",
      h("p.empty", "No run has a cost. For a model of your own, set `price` in the suite."),
    );
  }
  const charts = priced.map(([env, rows]) => h("div", h("h3", env), costChart(env, rows)));
  return card("Reward against cost", h("div.columns.three", charts));
}

/** The x axis of a cost chart, with the function that puts a cost on it. It leaves room for the last label. */
function costAxis(costs) {
  const [least, most] = rangeOf(costs);
  if (least <= 0 || most / least <= WIDEST_LINEAR_SPREAD)
    return { range: [0, most * 1.15], place: (cost) => cost };
  const range = [Math.floor(Math.log10(least)), Math.ceil(Math.log10(most))];
  return { range, place: Math.log10, isWhole: true, form: (power) => number(10 ** power) };
}

function costChart(env, rows) {
  const axis = costAxis(rows.map((row) => row.cost));
  const axes = {
    title: `Reward against cost on ${env}`,
    height: 220,
    x: axis,
    y: { range: scaleOf(rows.map(estimateOf)) },
  };
  function marks(x, y) {
    const points = rows.map((row) => ({ row, cx: x(axis.place(row.cost)), cy: y(row.reward) }));
    const labels = placeLabels(points, x(axis.range[1]));
    return points.map((point) => costPoint(point, labels.get(point), y));
  }
  const partial = rows.filter((row) => row.calls_without_cost > 0).map((row) => row.policy);
  return [
    chart(axes, marks),
    h("p.dim.axis-title", "cost of the whole run"),
    partial.length > 0 && h("p.caution", `The cost of some calls is unknown for ${partial.join(", ")}.`),
  ];
}

/** Puts each point's label to its right if there is room, and moves down one that would cover another. */
function placeLabels(points, rightEdge) {
  const labels = new Map();
  for (const point of [...points].sort((one, other) => one.cy - other.cy)) {
    const width = point.row.policy.length * LABEL.characterWidth;
    const fitsRight = point.cx + LABEL.gap + width < rightEdge;
    const left = fitsRight ? point.cx + LABEL.gap : Math.max(0, point.cx - LABEL.gap - width);
    const inTheWay = [...labels.values()].filter((other) => other.left < left + width && left < other.right);
    const y = largest([point.cy + 4, ...inTheWay.map((other) => other.y + LABEL.height)]);
    labels.set(point, { left, right: left + width, y, fitsRight });
  }
  return labels;
}

function costPoint({ row, cx, cy }, label, y) {
  const [low, high] = [y(row.low ?? row.reward), y(row.high ?? row.reward)];
  const anchor = label.fitsRight ? { x: label.left } : { x: label.right, "text-anchor": "end" };
  return svg(
    "a",
    { href: row.run && address("run", { run: row.run }), "data-kind": row.among_best ? "success" : "active" },
    svg("title", `${row.policy}: reward ${suiteFigure(row.reward)}, ${costOf(row)}`),
    svg("line", { x1: cx, x2: cx, y1: low, y2: high, class: "whisker" }),
    svg("circle", { cx, cy, r: 5.5, class: "area" }),
    svg("text", { ...anchor, y: label.y, class: "point-label" }, row.policy),
  );
}
