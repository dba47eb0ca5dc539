// One episode's page: its verdict, and then its transcript or, for a game, its steps.

import { address, episodeAddress, listQuery, replaceAddress, setTitle } from "./address.js";
import { curveEndsAt, rewardCurve } from "./decision.js";
import { fill, h } from "./dom.js";
import { fetchView } from "./server.js";
import { STEPPER_KEYS, Stepper } from "./stepper.js";
import { timelineCard } from "./timeline.js";
import { rawSwitch, Transcript, toolsFold } from "./transcript.js";
import { sampleLinks, verdictView } from "./verdict.js";
import { card, keyHints, listNavigation, pageHolding, tag } from "./widgets.js";

export const LIST_KEYS = [
  ["p n", "previous and next"],
  ["Esc", "back to the list"],
];

/** An episode's details. A large run is read a slice at a time, so `onreading` may be told how far it has got. */
export async function fetchEpisode(params, signal, onreading) {
  const query = { ...listQuery(params), task: params.task ?? "", sample: params.sample };
  for (;;) {
    const details = await fetchView("episode", query, signal);
    // The neighbours in a filtered list are not known until all of it has been read.
    if (details.episode && (details.reading === 1 || details.next)) return details;
    onreading(
      h("p.empty", `Looking for the episode: ${Math.floor(details.reading * 100)}% of the run is read.`),
    );
  }
}

export async function episodePage(page, params, signal) {
  const details = await fetchEpisode(params, signal, (notice) => fill(page, notice));
  const { row } = details;
  const hasSteps = details.is_game && details.episode.steps.length > 0;
  const isStepped = hasSteps && (params.view ?? (details.has_trace ? "transcript" : "steps")) === "steps";
  const heading = [
    episodeNavigation(details, params, signal),
    h(
      "div.row",
      h("h1", `Task ${row.task_id} #${row.sample}`),
      tag(row.outcome),
      h("span.gap"),
      sampleLinks(details, (each) => episodeAddress(params, each)),
      hasSteps && viewLinks(params, isStepped),
    ),
  ];
  setTitle(row.task_id);
  await (isStepped ? showSteps : showTranscript)({ page, heading, details, params }, signal);
}

function episodeNavigation(details, params, signal) {
  const list = { ...listQuery(params), columns: params.columns, page: pageHolding(details) };
  const isFiltered = ["outcome", "cause", "error", "text", "low", "value"].some((name) => params[name]);
  const navigation = {
    back: address("run", list),
    backTitle: isFiltered ? `${details.title}, filtered` : details.title,
    noun: "episode",
    place: details,
    addressOf: (row) => episodeAddress(params, row),
  };
  return listNavigation(navigation, signal);
}

function viewLinks(params, isStepped) {
  const link = (view, title, isCurrent) =>
    h(
      "a.chip",
      { href: address("episode", { ...params, view }), "aria-current": isCurrent && "true" },
      title,
    );
  return h(
    "span.row",
    link("steps", "Step by step", isStepped),
    link("transcript", "Transcript", !isStepped),
  );
}

function showSteps({ page, heading, details, params }, signal) {
  const stepper = new Stepper(details, (step) => replaceAddress("episode", { ...params, step }), signal);
  function goToStep(step) {
    stepper.goToStep(step);
    stepper.node.scrollIntoView();
  }
  const hints = keyHints([...STEPPER_KEYS, ...LIST_KEYS]);
  fill(page, heading, verdictView(details), stepper.node, timelineCard(details.timeline, goToStep), hints);
  stepper.goToStep(Number(params.step ?? 1));
}

async function showTranscript({ page, heading, details, params }, signal) {
  const { episode, row } = details;
  const transcript = new Transcript();
  function goToStep(step) {
    transcript.goToStep(step);
    replaceAddress("episode", { ...params, step });
  }
  const { steps, reward } = episode;
  const curve =
    curveEndsAt(steps, reward) && card("Reward curve", rewardCurve(steps, steps.length, goToStep));
  const title = h("div.row", h("h2.gap", "Transcript"), rawSwitch(transcript));
  const columns = h(
    "div.reading",
    h("div.outcome-of-episode", verdictView(details)),
    h("section.card.main-column", title, toolsFold(details.has_trace ? [] : details.tools), transcript.node),
    h("aside", timelineCard(details.timeline, goToStep), curve),
  );
  fill(page, heading, columns, keyHints(LIST_KEYS));

  let hasArrived = !(params.step > 1);
  await transcript.load({ run: params.run ?? ".", task: row.task_id, sample: row.sample }, signal, () => {
    if (!hasArrived) hasArrived = transcript.goToStep(params.step);
  });
}
