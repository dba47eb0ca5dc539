// Results for each value of a field of the tasks' metadata, as `--by` gives them.

import { h } from "./dom.js";
import { count, number, plural, signed } from "./format.js";
import { intervalBar, rangeText, rewardText, scaleOf, verdictOf } from "./scores.js";
import { fold, plainOptions, plainRow, select, table, toggle, warnings } from "./widgets.js";

const SHOWN_GROUPS = 12;

export function fieldChooser(fields, chosen, onchange) {
  const options = [["", "Choose a field"], ...plainOptions(fields)];
  return select(options, chosen, onchange, { "aria-label": "Break down by", "data-key": "by" });
}

/** A table of the first rows, with the rest in a fold. The totals are always shown. */
function groupTables(headings, rows, totals) {
  const rest = rows.slice(SHOWN_GROUPS);
  return h(
    "div.breakdown",
    table(headings, [rows.slice(0, SHOWN_GROUPS), totals]),
    rest.length > 0 && fold(plural(rest.length, "more value"), table(headings, rest)),
  );
}

function leftOutOf(breakdown, value) {
  const leftOut = Object.hasOwn(breakdown.left_out, value) && breakdown.left_out[value];
  return leftOut && h("span.dim", ` +${count(leftOut)} left out`);
}

/** The mean reward of each group. `onpick` is given a value, to list only its episodes. */
export function rewardBreakdown({ breakdown, values, problem }, chosen, onpick) {
  if (problem) return warnings([problem]);
  const scale = scaleOf(Object.values(breakdown.groups).filter(Boolean));
  function row(name, estimate, leftOut) {
    if (!estimate) return plainRow(name, rewardText(null), null, null, leftOut);
    const range = h("span.dim", rangeText(estimate, number));
    return plainRow(name, number(estimate.mean), intervalBar(estimate, scale), range, [
      count(estimate.count),
      leftOut,
    ]);
  }
  function groupRow(value) {
    const button = toggle(value, value === chosen, () => onpick(value === chosen ? null : value), value);
    return row(button, breakdown.groups[value], leftOutOf(breakdown, value));
  }
  const totals = [row("over tasks", breakdown.over_tasks), row("over groups", breakdown.over_groups)];
  return groupTables([breakdown.by, "Reward", "", "95% interval", "Scored"], values.map(groupRow), totals);
}

/** The difference in reward of each group, B minus A. */
export function differenceBreakdown(breakdown, values) {
  const scale = scaleOf(Object.values(breakdown.groups).filter(Boolean));
  function row(name, gap, leftOut) {
    if (!gap) return plainRow(name, h("span.dim", "no pair"), null, null, null, null, leftOut);
    return plainRow(
      name,
      h("b", signed(number)(gap.mean)),
      intervalBar(gap, scale, verdictOf(gap).kind),
      h("span.dim", rangeText(gap, signed(number))),
      number(gap.a),
      number(gap.b),
      [count(gap.tasks), leftOut],
    );
  }
  const rows = values.map((value) => row(value, breakdown.groups[value], leftOutOf(breakdown, value)));
  const totals = [row("over tasks", breakdown.over_tasks), row("over groups", breakdown.over_groups)];
  return groupTables([breakdown.by, "B minus A", "", "95% interval", "A", "B", "Tasks"], rows, totals);
}
