// The charts of a run: its rewards, and the load of its stages.

import { areaMark, barMark, chart, legend } from "./charts.js";
import { h } from "./dom.js";
import { largest, number, plural } from "./format.js";

const STAGES = ["env", "policy", "scorer", "recorder"];

/** `onpick` is given the `low` and `high` of the bar that is clicked. The last bar has no `high`. */
export function distributionChart(bins, onpick) {
  if (bins.length === 0) return h("p.empty", "No episode has a reward.");
  const [low, high] = [bins[0][0], bins.at(-1)[1]];
  const margin = low === high ? Math.max(1, Math.abs(low)) / 2 : 0;
  const axes = {
    title: "Episodes by reward",
    height: 170,
    x: { range: [low - margin, high + margin] },
    y: { range: [0, largest(bins.map(([, , episodes]) => episodes))], isWhole: true },
  };
  function bar([from, to, episodes], x, y) {
    const sides = [x(from - margin / 15) + 1, x(to + margin / 15) - 1];
    const onclick = () => onpick({ low: from, high: to === high ? null : to });
    const title = `${plural(episodes, "episode")}: ${number(from)} to ${number(to)}`;
    return barMark(sides, [y(0), Math.min(y(episodes), y(0) - 3)], { class: "area pick", onclick }, title);
  }
  const filled = bins.filter(([, , episodes]) => episodes > 0);
  return chart(axes, (x, y) => filled.map((bin) => bar(bin, x, y)));
}

/** One chart for each stage. */
export function loadCharts(samples, limits) {
  if (samples.length < 2) return h("p.empty", "There are no samples: a very short run has none.");
  const times = timesAcrossLegs(samples);
  const stageView = (stage) =>
    h(
      "div",
      h("h3", stage, limits?.[stage] && h("span.dim", ` · limit ${limits[stage]}`)),
      loadChart(stage, samples, times),
    );
  return [h("div.multiples", STAGES.map(stageView)), legend(["active", "at work"], ["queued", "queued"])];
}

/** A run's legs, which are its start and each resume, are joined without the time between them. */
function timesAcrossLegs(samples) {
  let before = 0;
  return samples.map((sample, at) => {
    if (at > 0 && sample.leg !== samples[at - 1].leg) before += samples[at - 1].seconds;
    return before + sample.seconds;
  });
}

function timeUnitFor(seconds) {
  if (seconds > 7200) return ["h", 3600];
  return seconds > 300 ? ["m", 60] : ["s", 1];
}

function loadChart(stage, samples, times) {
  const [unit, seconds] = timeUnitFor(times.at(-1));
  const active = samples.map((sample) => sample.active[stage] ?? 0);
  const total = samples.map((sample, at) => active[at] + (sample.queued[stage] ?? 0));
  const axes = {
    title: `Load of the ${stage} stage`,
    height: 84,
    x: { range: [times[0] / seconds, times.at(-1) / seconds], form: (value) => `${number(value)}${unit}` },
    y: { range: [0, largest(total)], isWhole: true },
  };
  return chart(axes, (x, y) => {
    const outline = (values) => values.map((value, at) => [x(times[at] / seconds), y(value)]);
    return [areaMark(outline(total), y(0), "queued"), areaMark(outline(active), y(0), "active")];
  });
}
