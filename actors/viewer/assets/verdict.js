// How an episode came out, and why. None of it is in a fold, as it is what a reader has come for.

import { h } from "./dom.js";
import { asText, count, dotted, isRecord, number, plural, sum } from "./format.js";
import { moveWarnings, rewardText, shares } from "./scores.js";
import { imagesIn, valueView, verbatim } from "./values.js";
import { definitionList, fold, shortened, warnings } from "./widgets.js";

const LONGEST_SHORT_ANSWER = 200;
const LONGEST_BRIEF_FIELD = 100;

/** The warnings, the error and the verdict of an episode. */
export function verdictView(details) {
  const { episode, row } = details;
  return [
    moveWarnings(row.labels),
    inheritanceWarning(episode),
    failureView(episode.error),
    verdictCard(details),
  ];
}

function inheritedSteps(episode) {
  return episode.steps.filter((step) => step.inherited).length;
}

function inheritanceWarning(episode) {
  const inherited = inheritedSteps(episode);
  const steps = inherited > 1 ? plural(inherited, "step") : "step";
  return warnings([
    inherited && `This branch inherited its first ${steps}. Its reward includes what was earned there.`,
  ]);
}

function failureText({ type, stage, message }) {
  return `${type} in ${stage}: ${message}`;
}

function failureView(error) {
  if (!error) return null;
  const traceback = error.traceback && fold("Traceback", verbatim(error.traceback));
  return h("div.warning.failure", h("div.text", failureText(error)), traceback);
}

function figure(title, value) {
  return h("div", h("h2", title), h("div.big", value));
}

function figuresOf({ episode, row }) {
  const moves = plural(sum(row.labels), inheritedSteps(episode) ? "new move" : "move");
  const isAllOwn = row.labels[0] === sum(row.labels) && !inheritedSteps(episode);
  return h(
    "div.row.figures",
    figure("Reward", rewardText(episode.reward)),
    Object.entries(episode.scores).map(([name, value]) => figure(name, number(value))),
    figure("Ending", episode.ending ?? episode.stop),
    isAllOwn
      ? figure("Steps", count(sum(row.labels)))
      : h("div.gap", h("h2", `Who made the ${moves}`), shares(row.labels)),
  );
}

/** Text of one line reads as prose. More lines are usually a program's output. */
function proseOrOutput(text) {
  if (!text) return null;
  return text.includes("\n") ? verbatim(text) : shortened(h("div.text", text), text);
}

/** A long answer is in the transcript, and its conclusion is at its end. */
function endOfAnswer(answer) {
  if (answer.length <= LONGEST_SHORT_ANSWER) return answer && h("div.text", answer);
  const fromAWord = answer.slice(-LONGEST_SHORT_ANSWER).replace(/^\S*\s+/, "");
  return h("div.text", `… ${fromAWord}`);
}

/** What the environment made of its final state, unless that is the episode's own score over again. */
function gradeView({ grade, reward, explanation }) {
  if (!grade || (grade.reward === reward && grade.explanation === explanation)) return null;
  const scores = Object.entries(grade.scores ?? {}).map(([name, value]) => `${name} ${number(value)}`);
  const own = grade.reward == null ? "no reward" : `reward ${number(grade.reward)}`;
  return [h("div", dotted(own, ...scores)), proseOrOutput(grade.explanation)];
}

function scorerReasoning(episode) {
  const calls = episode.calls.filter((call) => call.stage === "scorer" && call.reasoning);
  return (
    calls.length > 0 && calls.map((call) => fold(`Reasoning of ${call.model}`, verbatim(call.reasoning)))
  );
}

/** A field that is long, such as a task's tests, is folded. */
function metadataView(metadata) {
  const fields = Object.entries(metadata);
  if (fields.length === 0) return null;
  const isBrief = ([, value]) => asText(value).length <= LONGEST_BRIEF_FIELD;
  const pair = ([name, value]) => h("span.pair", h("span.dim", `${name} `), asText(value));
  const long = fields.filter((each) => !isBrief(each));
  return [
    h("div.row", fields.filter(isBrief).map(pair)),
    long.map(([name, value]) => fold(name, valueView(value))),
    imagesIn(fields.filter(isBrief)),
  ];
}

function verdictCard(details) {
  const { episode, cause, answer, explanation, is_game: isGame } = details;
  const { task, error } = episode;
  const isPlain = ["string", "number", "boolean"].includes(typeof task.target);
  const target = isPlain ? proseOrOutput(asText(task.target)) : valueView(task.target);
  const lines = [
    ["Cause", !error && cause],
    ["Answer", endOfAnswer(answer)],
    ["Target", isGame && isRecord(task.target) ? fold("The game's target", target) : target],
    [
      episode.grade?.explanation === explanation ? "Grading output" : "Explanation",
      !error && proseOrOutput(explanation),
    ],
    ["Grade", gradeView(episode)],
    ["Scorer", scorerReasoning(episode)],
    ["Metadata", metadataView(task.metadata)],
    ["Notes", proseOrOutput(episode.notes.join("\n"))],
    ["Earlier tries", proseOrOutput(episode.retried.map(failureText).join("\n"))],
    ["Input", task.input != null && fold("The task's input", valueView(task.input))],
  ];
  return h("section.card.verdict", figuresOf(details), definitionList(lines));
}

/** A link to each of a task's samples, coloured by its outcome. */
export function sampleLinks({ samples, row }, addressOf) {
  if (samples.length < 2) return null;
  function link(each) {
    const attributes = {
      href: addressOf(each),
      title: each.outcome,
      "aria-current": each.sample === row.sample && "true",
    };
    return h("a.chip", attributes, h("i.swatch", { "data-kind": each.outcome }), `#${each.sample}`);
  }
  return h("span.row.samples", samples.map(link));
}
