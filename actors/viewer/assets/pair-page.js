// Two runs' attempts at one task, side by side.

import { address, only, setTitle } from "./address.js";
import { COMPARISON_PARAMS, sideName } from "./compare-page.js";
import { fill, h } from "./dom.js";
import { fetchEpisode, LIST_KEYS } from "./episode-page.js";
import { fetchView } from "./server.js";
import { rawSwitch, Transcript, toolsFold } from "./transcript.js";
import { pictureView } from "./values.js";
import { sampleLinks, verdictView } from "./verdict.js";
import { card, keyHints, listNavigation, pageHolding, tag } from "./widgets.js";

export async function pairPage(page, params, signal) {
  const { task = "" } = params;
  const query = { ...only(params, COMPARISON_PARAMS), page: null };
  const pair = await fetchView("pair", { ...query, task }, signal);
  const attempts = [];
  for (const side of ["a", "b"]) {
    const episode = { run: params[side], task, sample: params[`sample_${side}`] ?? pair.samples[side] };
    const details = await fetchEpisode(episode, signal, (notice) => fill(page, notice));
    attempts.push({ side, episode, details, transcript: new Transcript() });
  }
  const navigation = {
    back: address("compare", { ...query, page: pageHolding(pair) }),
    backTitle: `Comparison, tasks ${params.flips ?? "lost"}`,
    noun: "task",
    place: pair,
    addressOf: (flip) => address("pair", { ...query, task: flip.task_id }),
  };
  setTitle(task);
  fill(
    page,
    listNavigation(navigation, signal),
    h("div.row", h("h1.gap", `Task ${task}`), rawSwitch(...attempts.map(({ transcript }) => transcript))),
    h(
      "div.attempts",
      attempts.map((attempt) => attemptView(attempt, params)),
    ),
    keyHints(LIST_KEYS),
  );
  await Promise.all(attempts.map(({ transcript, episode }) => transcript.load(episode, signal)));
}

function attemptView({ side, episode, details, transcript }, params) {
  const otherSample = (row) => address("pair", { ...params, [`sample_${side}`]: row.sample });
  const lastPicture = details.pictures.findLast(Boolean);
  return h(
    "div.attempt",
    h(
      "div.row.run-name",
      sideName(side),
      h("a", { href: address("episode", episode) }, details.title),
      tag(details.row.outcome),
      h("span.gap"),
      sampleLinks(details, otherSample),
    ),
    h("div", verdictView(details), lastPicture && card("Last state", pictureView(lastPicture))),
    card("Transcript", toolsFold(details.has_trace ? [] : details.tools), transcript.node),
  );
}
