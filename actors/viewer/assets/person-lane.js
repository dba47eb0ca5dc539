// A person's lane, with their board, their controls and the briefing side by side.

import { moveControls } from "./controls.js";
import { reasonOf } from "./decision.js";
import { fill, h, redraw } from "./dom.js";
import { Lane } from "./lane.js";
import { valueView } from "./values.js";
import { fold, openFold, warnings } from "./widgets.js";

export const PERSON = "you";
// Key presses may come faster than turns, and so many are kept until their turn comes.
const MOST_EARLY_MOVES = 8;

/** `sendMove` gives a move's text to the server. */
export class PersonLane extends Lane {
  #sendMove;
  #isToMove = false;
  #earlyMoves = [];
  #over = new AbortController();
  status = h("b.turn-status", { role: "status" }, "Starting…");
  feedback = h("div.feedback");
  briefing = h("div.briefing");

  constructor(about, meta, sendMove, signal) {
    super(about);
    this.#sendMove = sendMove;
    this.controls = moveControls(meta, this, AbortSignal.any([signal, this.#over.signal]));
    this.panel = h("div.move-panel", this.status, this.controls.node, this.feedback);
    // Buttons explain themselves, and a form's fields do not.
    const rulesFold = this.controls.node.matches("form") ? openFold : fold;
    const rules = meta.rules && rulesFold("Rules", h("div.text", meta.rules));
    const beside = h("div", this.panel, this.briefing, rules, this.log);
    this.node = h("section.card.lane.own", this.head, h("div.columns", this.state, beside));
    this.drawHead();
  }

  /** Plays a move if it is the person's turn. */
  send(text) {
    if (!this.#isToMove) return;
    this.#setTurn(false, "Move sent.");
    this.#sendMove(text);
  }

  /** Plays a move now, or else when the person's turn comes. */
  queue(text) {
    if (this.#isToMove) this.send(text);
    else if (this.#earlyMoves.length < MOST_EARLY_MOVES) this.#earlyMoves.push(text);
  }

  onTurn({ briefing }) {
    // A briefing with lines of symbols holds a board, whose columns must line up.
    const isProse = typeof briefing === "string" && !/^[^\p{L}\n]{3,}$/mu.test(briefing);
    const text = isProse ? h("div.text", briefing) : valueView(briefing);
    redraw(this.briefing, briefing != null && openFold("Briefing", text));
    this.#setTurn(true, "It is your turn.");
    if (this.#earlyMoves.length > 0) this.send(this.#earlyMoves.shift());
  }

  /** `again` says that the same turn is still open. Otherwise the server begins another. */
  onRefusal({ message, again }) {
    this.#earlyMoves = [];
    fill(this.feedback, warnings([`That move was not played: ${message.replace(/\.$/, "")}. Try again.`]));
    if (again) this.#setTurn(true, "It is your turn.");
  }

  onWaiting(name) {
    this.#setTurn(false, `Waiting for ${name}. Your clock is stopped.`);
  }

  onStep(event) {
    super.onStep(event);
    const reason = reasonOf(event.step);
    fill(this.feedback, reason && h("p", h("span.dim", "Your last move: "), reason));
    this.controls.onPlayed();
  }

  onDone(end) {
    super.onDone(end);
    this.close();
  }

  /** Takes the controls away, when the game has ended or the server has gone. */
  close() {
    this.#over.abort();
    this.#isToMove = false;
    this.panel.remove();
  }

  #setTurn(isToMove, words) {
    this.#isToMove = isToMove;
    this.panel.classList.toggle("to-move", isToMove);
    fill(this.status, words);
  }
}
