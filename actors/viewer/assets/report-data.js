// Answers, in a report, what a page would ask of a server. report.py says what the file holds.

import { queryString } from "./address.js";
import { groupedBy, largest, sum } from "./format.js";

const NOT_HELD = "This report does not hold that episode. `episodes report --episodes N` holds more.";
const NO_BREAKDOWN = { problem: "This report has no breakdown by that field." };

/** For each order, the sort key of one episode or of the samples of one task, as in listing.py. */
const REPORT_ORDERS = {
  lowest: (episodes) => meanReward(episodes) ?? Number.MAX_VALUE,
  highest: (episodes) => -(meanReward(episodes) ?? -Number.MAX_VALUE),
  longest: (episodes) => -largest(episodes.map(({ row }) => sum(row.labels))),
  newest: (episodes) => -largest(episodes.map(({ order }) => order)),
};

const REPORT_VIEWS = {
  start: (report) => report.start,
  suite: (report) => held(report.suite, "suite"),
  feed: (report, params) => heldRun(report, params.run).feed,
  breakdown: (report, params) => breakdownOf(heldRun(report, params.run), params.by)?.view ?? NO_BREAKDOWN,
  run: runFromReport,
  episode: episodeFromReport,
  transcript: transcriptFromReport,
  comparison: comparisonFromReport,
  pair: pairFromReport,
};

let unpackedReport;

export async function reportView(view, params) {
  unpackedReport ??= unpackReport();
  const asSent = Object.fromEntries(new URLSearchParams(queryString(params)));
  return REPORT_VIEWS[view](await unpackedReport, asSent);
}

function unpackReport() {
  const packed = atob(document.getElementById("data").textContent);
  const bytes = Uint8Array.from(packed, (character) => character.charCodeAt(0));
  const unpacked = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  return new Response(unpacked).json();
}

function held(found, what) {
  if (found == null) throw new Error(`This report does not hold that ${what}.`);
  return found;
}

function heldRun(report, name) {
  const isNamed = (run) => run.name === name;
  return held(report.runs.find(isNamed), "run");
}

function breakdownOf(runOrComparison, by) {
  return runOrComparison.breakdowns.find((breakdown) => breakdown.by === by);
}

function findEpisode(run, task, sample) {
  return run.episodes.find(({ row }) => row.task_id === task && row.sample === Number(sample ?? 0));
}

function heldEpisode(run, { task, sample }) {
  const episode = findEpisode(run, task, sample);
  if (!episode) throw new Error(NOT_HELD);
  return episode;
}

/** A report holds each image once, and its episodes hold references. */
function withImages(data, images) {
  const restore = (_, value) =>
    typeof value === "string" && Object.hasOwn(images, value) ? images[value] : value;
  return JSON.parse(JSON.stringify(data), restore);
}

function meanReward(episodes) {
  const rewards = episodes.map(({ row }) => row.reward).filter((reward) => reward != null);
  return rewards.length > 0 ? sum(rewards) / rewards.length : null;
}

function isHeldTaskId(run, query) {
  return !query.anywhere && run.episodes.some(({ row }) => row.task_id === query.text);
}

function passesFilters(row, query) {
  if (query.outcome && row.outcome !== query.outcome) return false;
  if (query.cause && row.cause !== query.cause) return false;
  if (query.error && row.cause?.split(": ")[0] !== query.error) return false;
  if (query.low == null && query.high == null) return true;
  const [low, high] = [Number(query.low ?? -Infinity), Number(query.high ?? Infinity)];
  return row.reward != null && row.reward >= low && row.reward < high;
}

/** As `caseless` in index.py. */
function caseless(text) {
  return text.toLowerCase().toUpperCase();
}

function selectedEpisodes(run, query) {
  let { episodes } = run;
  if (query.by && query.value) {
    const { groups } = held(breakdownOf(run, query.by), "breakdown");
    episodes = episodes.filter((_, at) => groups[at].includes(query.value));
  }
  if (isHeldTaskId(run, query)) episodes = episodes.filter(({ row }) => row.task_id === query.text);
  else if (query.text) episodes = episodes.filter((each) => each.held.text.includes(caseless(query.text)));
  episodes = episodes.filter(({ row }) => passesFilters(row, query));

  if (!Object.hasOwn(REPORT_ORDERS, query.order)) return episodes;
  const keyOf = REPORT_ORDERS[query.order];
  const groups = groupedBy(episodes, (each) => (query.ungrouped ? each : each.row.task_id));
  return [...groups.values()].sort((one, other) => keyOf(one) - keyOf(other)).flat();
}

function pageOf(items, page, size) {
  const start = Number(page ?? 0) * size;
  return items.slice(start, start + size);
}

/** Where an item is in a list, as the server's views say it. `at` is -1 for one that is not in it. */
function placeIn(items, at, pageSize) {
  const position = at < 0 ? null : at;
  return { position, count: items.length, page_size: pageSize, previous: items[at - 1], next: items[at + 1] };
}

/** Only the episodes that are held can be filtered. So with no other filter, the counts are the whole run's. */
function outcomeCounts(run, query) {
  const isFiltered = ["cause", "error", "text", "low", "high", "value"].some((name) => name in query);
  if (!isFiltered) return run.view.outcomes;
  const matching = groupedBy(selectedEpisodes(run, { ...query, outcome: null }), ({ row }) => row.outcome);
  return run.view.outcomes.map(([outcome]) => [outcome, matching.get(outcome)?.length ?? 0]);
}

function runFromReport(report, query) {
  const run = heldRun(report, query.run);
  const rows = selectedEpisodes(run, query).map(({ row }) => row);
  return {
    ...run.view,
    rows: pageOf(rows, query.page, run.view.page_size),
    count: rows.length,
    outcomes: outcomeCounts(run, query),
    held: run.episodes.length,
    is_task_id: isHeldTaskId(run, query),
    break_down_by: run.breakdowns.map(({ by }) => by),
  };
}

function episodeFromReport(report, params) {
  const run = heldRun(report, params.run);
  const episode = heldEpisode(run, params);
  const rows = selectedEpisodes(run, params).map(({ row }) => row);
  const details = withImages(episode.held.details, report.images);
  return {
    ...details,
    ...placeIn(rows, rows.indexOf(episode.row), run.view.page_size),
    samples: details.samples.filter((row) => findEpisode(run, row.task_id, row.sample)),
    title: run.view.title,
    reading: 1,
  };
}

function transcriptFromReport(report, params) {
  const { entries } = heldEpisode(heldRun(report, params.run), params).held;
  return { entries: withImages(entries.slice(Number(params.start)), report.images), count: entries.length };
}

function heldComparison(report, { a, b }) {
  const isOfBoth = (comparison) => comparison.a === a && comparison.b === b;
  return held(report.comparisons.find(isOfBoth), "comparison");
}

function hasBothAttempts(report, params, flipped) {
  const isHeld = (side) =>
    findEpisode(heldRun(report, params[side]), flipped.flip.task_id, flipped[side].sample);
  return ["a", "b"].every(isHeld);
}

function comparisonFromReport(report, params) {
  const comparison = heldComparison(report, params);
  const view = comparison[params.flips === "gained" ? "gained" : "lost"];
  const {
    breakdown = null,
    values = [],
    problem,
  } = params.by ? (breakdownOf(comparison, params.by) ?? NO_BREAKDOWN) : {};
  const marked = (flipped) => ({ ...flipped, is_left_out: !hasBothAttempts(report, params, flipped) });
  return {
    ...view,
    comparison: { ...view.comparison, breakdown },
    values,
    problem,
    flips: pageOf(view.flips, params.page, view.page_size).map(marked),
    listed: view.flips.length,
    break_down_by: comparison.breakdowns.map(({ by }) => by),
  };
}

function pairFromReport(report, params) {
  const view = heldComparison(report, params)[params.flips === "gained" ? "gained" : "lost"];
  const whole = view.flips.filter((flipped) => hasBothAttempts(report, params, flipped));
  const flips = whole.map(({ flip }) => flip);
  const at = flips.findIndex((flip) => flip.task_id === params.task);
  if (at < 0) throw new Error(NOT_HELD);
  const samples = { a: whole[at].a.sample, b: whole[at].b.sample };
  return { samples, ...placeIn(flips, at, view.page_size) };
}
