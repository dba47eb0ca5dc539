// A lane of a match: one policy's copy of the game.

import { curveEndsAt, decisionTitle, decisionView, logLine, markCurrent, rewardCurve } from "./decision.js";
import { fill, h, redraw } from "./dom.js";
import { dotted, number, sum } from "./format.js";
import { labelCounts, moveWarnings, rewardText, shares } from "./scores.js";
import { isChat, stateView, valueView } from "./values.js";
import { card, fold, tag, warnings } from "./widgets.js";

const FALLBACK_NOTE = "fallback: ";

/** The tag for the `done` event of a lane. */
export function endingTag({ outcome, ending }) {
  if (outcome === "error" || outcome === "cancelled") return tag(outcome);
  if (outcome === "success") return tag("won", "success");
  if (ending === "truncated" || ending === "max_turns") return tag("out of turns", "interrupted");
  return outcome === "no success" || ending !== "terminated"
    ? tag("lost", "error")
    : tag("finished", "scored");
}

function endingReason({ cause, explanation, stopped }) {
  const parts = [
    stopped && `Stopped: ${stopped}`,
    !stopped && cause && `${cause}.`,
    explanation !== stopped && explanation,
  ];
  return parts.filter(Boolean).join(" ");
}

export function scoresText(scores) {
  return dotted(...Object.entries(scores).map(([name, value]) => `${name} ${number(value)}`));
}

/** What every lane has. `onReset`, `onStep` and `onDone` take the server's events. */
export class Lane {
  steps = [];
  observations = [];
  end = null;
  head = h("div.lane-head");
  state = h("div.state");
  log = h("div.log");

  constructor({ name, model }) {
    this.name = name;
    this.model = model;
  }

  get total() {
    return sum(this.steps.map((step) => step.reward));
  }

  onReset({ observation, picture }) {
    this.observations.push(observation);
    const isShownAsChat = isChat(this.observations[0]) && !picture;
    redraw(this.state, isShownAsChat ? this.#chatSoFar() : stateView(observation, picture));
    this.drawHead();
  }

  onStep(event) {
    const { step, turn } = event;
    const seen = this.observations.at(-1);
    const line = logLine(step, turn, () => this.onPick(line, step, seen));
    this.steps.push(step);
    this.log.prepend(line);
    if (step.invalid == null) this.onReset(event);
    else this.drawHead();
  }

  onDone(end) {
    this.end = end;
    this.drawHead();
  }

  /** A line of the log was clicked. */
  onPick() {}

  /** What the head says below the lane's name. */
  about() {
    return null;
  }

  drawHead() {
    const { end, steps } = this;
    const reason = end && endingReason(end);
    const reward = end ? rewardText(end.reward) : number(this.total);
    fill(
      this.head,
      h(
        "div.row",
        h("h2.name", this.name),
        end && endingTag(end),
        h("span.gap"),
        h("span.dim.turns", `Turn ${steps.length}`),
      ),
      h("div.row", h("span.big", reward), h("span.dim", end ? scoresText(end.scores) : "reward so far")),
      this.about(),
      reason && h(end.outcome === "error" ? "p.warning.failure.ending" : "p.warning.neutral.ending", reason),
    );
  }

  #chatSoFar() {
    const actions = this.steps.filter((step) => step.invalid == null).map((step) => step.action);
    return this.observations.map((seen, at) => [
      valueView(actions[at - 1]),
      seen?.length !== 0 && valueView(seen),
    ]);
  }
}

/** A policy's lane, which also shows how each move was chosen. `isAlone` gives it the page's whole width. */
export class PolicyLane extends Lane {
  decision = h("div.decision", decisionView());
  curve = h("div");
  #pinned = null;

  constructor(about, isAlone) {
    super(about);
    const title = decisionTitle(Boolean(this.model));
    this.fold = fold(title, this.decision);
    this.isAlone = isAlone;
    const { head, state, log, decision, curve } = this;
    this.node = isAlone
      ? h(
          "div.columns.lane",
          card(null, head, state),
          h("div", card(title, decision), curve, card("Log", log)),
        )
      : h("section.card.lane", head, state, log, this.fold);
    this.drawHead();
  }

  onStep(event) {
    const seen = this.observations.at(-1);
    super.onStep(event);
    if (!this.#pinned) redraw(this.decision, decisionView(event.step, seen));
    if (this.isAlone)
      fill(
        this.curve,
        card(
          "Reward curve",
          rewardCurve(this.steps, this.steps.length, () => {}),
        ),
      );
  }

  onDone(end) {
    super.onDone(end);
    if (!curveEndsAt(this.steps, end.reward)) fill(this.curve);
  }

  /** A turn that is picked stays shown until it is clicked again. */
  onPick(line, step, seen) {
    this.#pinned = this.#pinned === line ? null : line;
    markCurrent(this.log, this.#pinned);
    redraw(this.decision, decisionView(step, seen));
    if (this.#pinned) this.fold.open = true;
  }

  about() {
    const labels = labelCounts(this.steps);
    const model =
      this.model === ""
        ? "No model is loaded, so every move is a rescue."
        : this.model && `model ${this.model}`;
    return [
      shares(labels),
      h("p.dim", model),
      this.model && this.#fallbackWarning(),
      this.end && moveWarnings(labels),
    ];
  }

  #fallbackWarning() {
    const last = this.steps.at(-1);
    const note = last?.notes.find((each) => each.startsWith(FALLBACK_NOTE));
    return warnings([
      note && `The model gave no move, so its fallback is playing: ${note.slice(FALLBACK_NOTE.length)}`,
    ]);
  }
}
