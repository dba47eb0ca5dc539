// What a run's page says about the whole run: how it stands, its figures, and why episodes were lost.

import { h } from "./dom.js";
import { asText, costText, count, dateTime, dotted, number, percent, plural } from "./format.js";
import { loadCharts } from "./run-charts.js";
import {
  intervalText,
  rewardText,
  scoredOf,
  spendTable,
  strip,
  summaryShares,
  tokensText,
} from "./scores.js";
import { card, definitionList, fold, tag, tile, warnings } from "./widgets.js";

const SHOWN_CAUSES = 6;

export function runSubtitle(run) {
  return dotted(run.env, run.model ?? run.policy, dateTime(run.started));
}

export function isUnderWay(run) {
  return run.progress.status === "running" || run.progress.status === "waiting";
}

/** Cancelled episodes are not counted as done, because a resume plays them again. */
export function progressView({ progress, summary, is_feed: isFeed }) {
  if (isFeed || ["complete", "enough"].includes(progress.status)) return null;
  const done = summary.episodes - summary.cancelled;
  if (!progress.expected) return h("div.progress.dim", `${plural(done, "episode")} done`);
  const words = `${count(done)} of ${plural(progress.expected, "episode")} done`;
  return h(
    "div.progress",
    strip([[progress.status, Math.min(1, done / progress.expected)]]),
    h("div.dim", words),
  );
}

/** What a reader must know before believing the figures. */
export function runWarnings(run) {
  const { status, waiting, last_written: lastWritten } = run.progress;
  const remedy = run.is_feed ? "Restart it from a checkpoint, with state=." : "Resume it with --resume.";
  const death = `This run's process is gone. It last wrote at ${dateTime(lastWritten)}. ${remedy}`;
  return [
    ...(status === "dead" ? [death] : waiting),
    ...(run.stopped_because ? [`Stopped: ${run.stopped_because}`] : []),
    ...run.summary.warnings,
  ];
}

export function runHeading(run) {
  return [
    h("div.row", h("h1", run.title), tag(run.progress.status)),
    h("p.dim.lead", runSubtitle(run)),
    progressView(run),
    warnings(runWarnings(run)),
  ];
}

export function summaryTiles(summary) {
  const { reward, success, spend } = summary;
  const rest = ["failed", "cancelled", "unscored"]
    .filter((kind) => summary[kind] > 0)
    .map((kind) => `${count(summary[kind])} ${kind}`);
  return h(
    "div.tiles",
    tile("Mean reward", rewardText(reward?.mean), scoredOf(summary), reward && intervalText(reward, number)),
    success && successTile(summary),
    tile("Episodes", count(summary.episodes), rest.join(", ") || "none failed"),
    tile("Steps", count(summary.steps), summaryShares(summary)),
    spend.calls > 0 && spendTile(spend),
  );
}

function successTile({ success, pass_at_k: passAtK }) {
  const [k, passed] = Object.entries(passAtK).at(-1) ?? [];
  return tile(
    "Success",
    percent(success.mean),
    `of ${plural(success.count, "scored episode")}`,
    intervalText(success, percent),
    k > 1 && `pass@${k} ${percent(passed.mean)}`,
  );
}

function spendTile(spend) {
  const unknown =
    spend.calls_without_cost > 0 ? `, and unknown for ${plural(spend.calls_without_cost, "call")}` : "";
  const estimate = spend.estimated_cost != null && "from list prices";
  return tile(
    "Model calls",
    count(spend.calls),
    tokensText(spend),
    spend.cost != null && dotted(`cost ${costText(spend.cost)}${unknown}`, estimate),
  );
}

/** Each cause is a list of its words, its number of episodes, and whether those failed with an error. */
export function causesView({ causes, kinds, chosen }, onpick) {
  if (causes.length === 0) return h("p.empty", "No episode is known to be lost.");
  const most = causes[0][1];
  function line([cause, episodes, isError]) {
    const onclick = () => onpick(cause === chosen ? null : cause);
    return h(
      "button.cause",
      { onclick, "data-key": cause, "aria-pressed": String(cause === chosen) },
      h("b", count(episodes)),
      h("span", cause, strip([[isError ? "error" : "no success", episodes / most]])),
    );
  }
  const rest = causes.slice(SHOWN_CAUSES);
  return [
    causes.slice(0, SHOWN_CAUSES).map(line),
    rest.length > 0 && fold("Rarer causes", rest.map(line)),
    kinds > causes.length &&
      h("p.dim", `${plural(kinds - causes.length, "still rarer cause")} are not listed.`),
  ];
}

export function runDetails(run) {
  const { summary } = run;
  return h(
    "div.columns",
    card(
      "Load of each stage",
      loadCharts(run.load, run.limits),
      h("p.dim", summary.pace?.bottleneck?.sentence),
    ),
    card(
      "Details",
      summary.spend.calls > 0 && spendTable(summary.spend_by_role),
      fold("Full summary", definitionList(run.lines)),
      fold("Settings", h("pre", asText(run.settings, 2))),
    ),
  );
}
