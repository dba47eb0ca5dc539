// A recorded game, one step at a time.

import { curveEndsAt, decisionTitle, decisionView, logLine, markCurrent, rewardCurve } from "./decision.js";
import { fill, h, onKeys, redraw } from "./dom.js";
import { stateView, valueView } from "./values.js";
import { card, fold } from "./widgets.js";

const PLAYBACK_SECONDS = 0.6;
export const STEPPER_KEYS = [
  ["← →", "step"],
  ["Home End", "first and last"],
  ["Space", "play"],
];

/** `onstep` is told the number of the step that is shown. Step 0 is the reset. */
export class Stepper {
  #at = 0;
  #playback = null;

  constructor({ episode, pictures }, onstep, signal) {
    this.steps = episode.steps;
    this.observations = [episode.initial, ...this.steps.map((step) => step.observation)];
    this.pictures = pictures;
    this.onstep = onstep;
    this.state = h("div");
    this.decision = h("div");
    this.curve = curveEndsAt(this.steps, episode.reward) ? h("div") : null;
    this.position = h("span.position", { role: "status" });
    this.lines = this.steps.map((step, index) => logLine(step, index + 1, () => this.goToStep(index + 1)));
    this.log = h("div.log", this.lines);
    this.playButton = h("button.play.stepping", { onclick: () => this.#togglePlayback() }, "Play");
    const oninput = () => this.goToStep(Number(this.slider.value));
    this.slider = h("input", {
      type: "range",
      min: 0,
      max: this.steps.length,
      "aria-label": "step",
      oninput,
    });
    this.node = this.#layOut();
    this.#bindKeys(signal);
    signal.addEventListener("abort", () => this.#stop());
  }

  goToStep(step) {
    this.#stop();
    this.#show(step);
  }

  #layOut() {
    const stepButton = (title, sign, by) =>
      h("button.stepping", { "aria-label": title, onclick: () => this.goToStep(this.#at + by) }, sign);
    const buttons = [stepButton("Previous step", "←", -1), this.playButton, stepButton("Next step", "→", 1)];
    const hasModel = this.steps.some((step) => step.calls.length > 0);
    return h(
      "div",
      h("div.card.row.stepper", buttons, this.slider, this.position),
      h(
        "div.columns",
        h("div", card("State", this.state), this.curve && card("Reward curve", this.curve)),
        h(
          "div",
          card(decisionTitle(hasModel), this.decision),
          this.steps.length > 0 && card("Steps", this.log),
        ),
      ),
    );
  }

  #bindKeys(signal) {
    onKeys(signal, {
      ArrowLeft: () => this.goToStep(this.#at - 1),
      ArrowRight: () => this.goToStep(this.#at + 1),
      Home: () => this.goToStep(0),
      End: () => this.goToStep(this.steps.length),
      " ": () => this.#togglePlayback(),
    });
  }

  /** An invalid action does not change the environment, so its state is that after the last valid step. */
  #lastValidStep(step) {
    return this.steps.slice(0, step).findLastIndex((each) => each.invalid == null) + 1;
  }

  #show(wanted) {
    const at = Math.max(0, Math.min(this.steps.length, Math.trunc(wanted) || 0));
    const [step, shown] = [this.steps[at - 1], this.#lastValidStep(at)];
    this.#at = at;
    this.slider.value = at;
    fill(this.position, `Step ${at} of ${this.steps.length}`);
    const info = step && Object.keys(step.info).length > 0 && fold("Step info", valueView(step.info));
    redraw(this.state, stateView(this.observations[shown], this.pictures[shown]), info);
    redraw(this.decision, decisionView(step, step && this.observations[this.#lastValidStep(at - 1)]));
    if (this.curve)
      fill(
        this.curve,
        rewardCurve(this.steps, at, (turn) => this.goToStep(turn)),
      );
    markCurrent(this.log, this.lines[at - 1]);
    this.log.scrollTop = (this.lines[at - 1]?.offsetTop ?? 0) - this.log.clientHeight / 3;
    this.onstep(at);
  }

  #togglePlayback() {
    if (this.#playback) return this.#stop();
    if (this.#at === this.steps.length) this.#show(0);
    fill(this.playButton, "Pause");
    this.#playback = setInterval(() => this.#playOn(), PLAYBACK_SECONDS * 1000);
  }

  #playOn() {
    this.#show(this.#at + 1);
    if (this.#at === this.steps.length) this.#stop();
  }

  #stop() {
    clearInterval(this.#playback);
    this.#playback = null;
    fill(this.playButton, "Play");
  }
}
