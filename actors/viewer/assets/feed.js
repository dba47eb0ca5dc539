// A training feed's reward, staleness and dropped groups, by the version of the weights.

import { barMark, barSides, chart, legend, lineMark, rangeOf } from "./charts.js";
import { h, svg } from "./dom.js";
import { count, dotted, largest, number, plural, sum } from "./format.js";
import { card, fold, plainRow, table } from "./widgets.js";

const DROP_REASONS = { equal: "all rewards equal", stale: "too stale", failed: "failed" };
const LISTED_VERSIONS = 100;
const MOST_DOTS = 200;

export function feedView(versions) {
  return [versionsCard(versions), h("h2.section", "The latest episodes")];
}

function versionsCard(versions) {
  if (versions.length === 0)
    return card("Training", h("p.empty", "The first version is still being played."));
  const latest = versions.slice(-LISTED_VERSIONS).reverse();
  return h(
    "section.card.feed",
    h("h2", "Training, by version of the weights"),
    h("p.dim", feedTotals(versions)),
    h(
      "div.columns.three",
      h("div", h("h3", "Mean reward"), versionLines("Reward by version", versions, { reward: "active" })),
      h(
        "div",
        h("h3", "Staleness, in versions"),
        versionLines("Staleness by version", versions, { max_staleness: "queued", staleness: "active" }),
        legend(["active", "mean"], ["queued", "greatest"]),
      ),
      h("div", h("h3", "Dropped groups"), droppedChart(versions), legend(...reasonsIn(versions))),
    ),
    fold(
      latest.length < versions.length ? `The last ${latest.length} versions` : "Each version",
      versionTable(latest),
    ),
  );
}

function totalOf(byReason) {
  return sum(Object.values(byReason));
}

function feedTotals(versions) {
  const total = (amountOf) => sum(versions.map(amountOf));
  const groups = total((each) => each.groups);
  const tokens = total((each) => each.tokens);
  const droppedGroups = total((each) => totalOf(each.dropped));
  const droppedTokens = total((each) => totalOf(each.dropped_tokens));
  const taken = `Taken up to version ${versions.at(-1).version}: ${plural(groups, "group")}`;
  const dropped = `Dropped: ${plural(droppedGroups, "group")}, ${plural(droppedTokens, "token")}`;
  return `${taken}, ${plural(tokens, "token")}. ${dropped}.`;
}

/** Pairs of a reason for dropping a group and its words. */
function reasonsIn(versions) {
  const reasons = new Set([
    ...Object.keys(DROP_REASONS),
    ...versions.flatMap((each) => Object.keys(each.dropped)),
  ]);
  return [...reasons].map((reason) => [
    reason,
    Object.hasOwn(DROP_REASONS, reason) ? DROP_REASONS[reason] : reason,
  ]);
}

function versionAxis(versions) {
  return { range: [versions[0].version - 0.5, versions.at(-1).version + 0.5], isWhole: true };
}

/** A line for each field in `kinds`, which also gives its colour. A version without the figure has no point. */
function versionLines(title, versions, kinds) {
  const having = (name) => versions.filter((each) => each[name] != null);
  const values = Object.keys(kinds).flatMap((name) => having(name).map((each) => each[name]));
  const axes = { title, height: 170, x: versionAxis(versions), y: { range: rangeOf([0, ...values]) } };
  function series([name, kind], x, y) {
    const points = having(name).map((each) => [x(each.version), y(each[name])]);
    function dot(each, at) {
      const [cx, cy] = points[at];
      const hint = svg("title", `Version ${each.version}: ${number(each[name])}`);
      return svg("circle", { cx, cy, r: 2.5, class: "area", "data-kind": kind }, hint);
    }
    return [lineMark(points, kind), points.length <= MOST_DOTS && having(name).map(dot)];
  }
  return chart(axes, (x, y) => Object.entries(kinds).map((entry) => series(entry, x, y)));
}

function droppedChart(versions) {
  const most = largest(versions.map((each) => totalOf(each.dropped)));
  const axes = {
    title: "Dropped groups by version",
    height: 170,
    x: versionAxis(versions),
    y: { range: [0, most], isWhole: true },
  };
  function stack({ version, dropped }, x, y) {
    let below = 0;
    return Object.entries(dropped).map(([reason, groups]) => {
      below += groups;
      const title = `Version ${version}: ${plural(groups, "group")}, ${reason}`;
      return (
        groups > 0 &&
        barMark(barSides(x, version), [y(below - groups), y(below)], { "data-kind": reason }, title)
      );
    });
  }
  return chart(axes, (x, y) => versions.map((each) => stack(each, x, y)));
}

function versionTable(versions) {
  const known = (value) => (value == null ? "–" : number(value));
  const reasons = (dropped) => Object.entries(dropped).filter(([, groups]) => groups > 0);
  const row = (each) =>
    plainRow(
      String(each.version),
      known(each.reward),
      count(each.episodes),
      count(each.groups),
      known(each.staleness),
      known(each.max_staleness),
      dotted(...reasons(each.dropped).map(([reason, groups]) => `${count(groups)} ${reason}`)) || "0",
      count(each.tokens),
      count(totalOf(each.dropped_tokens)),
    );
  const headings = ["Version", "Reward", "Episodes", "Groups", "Staleness", "Greatest", "Dropped"];
  return table([...headings, "Tokens", "Dropped tokens"], versions.map(row));
}
