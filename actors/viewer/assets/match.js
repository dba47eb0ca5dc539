// A match in progress: its connection to the server, its lanes and its result.

import { fill, h } from "./dom.js";
import { count, dotted, number, sum } from "./format.js";
import { endingTag, PolicyLane, scoresText } from "./lane.js";
import { PERSON, PersonLane } from "./person-lane.js";
import { labelCounts, rewardText, shares } from "./scores.js";
import { card, labelledCell, stackingTable, warnings } from "./widgets.js";

export class Match {
  node = h("div.match", { tabindex: -1 });
  #notices = h("div");
  #awaited = h("div.awaited", { role: "status" });
  #totals = h("span.dim.totals");
  #result = h("div");
  #pauseButton = h("button", { onclick: () => this.#setPaused(!this.#isPaused) }, "Pause");
  #bar = h("div.row.match-bar", this.#pauseButton, this.#totals, this.#awaited);
  #lanes = new Map();
  #isPaused = false;
  #isOver = false;
  #socket;
  #closed;
  #signal;

  /** Starts a match, which ends when `signal` aborts. match_socket.py describes the messages. */
  constructor(settings, signal) {
    const url = new URL("api/match", location.href);
    url.protocol = url.protocol.replace("http", "ws");
    this.#signal = signal;
    this.#socket = new WebSocket(url);
    this.#socket.addEventListener("open", () => this.#send(settings));
    this.#socket.addEventListener("message", ({ data }) => this.#handle(JSON.parse(data)));
    this.#closed = new Promise((resolve) => this.#socket.addEventListener("close", resolve));
    this.#closed.then(() => this.#onClosed());
    signal.addEventListener("abort", () => this.#socket.close());
    fill(this.node, this.#notices);
  }

  /** Ends the match. It resolves once the server has freed its place, which a new match may need. */
  stop() {
    this.#isOver = true;
    if (this.#socket.readyState === WebSocket.CONNECTING) this.#socket.close();
    this.#send({ stop: true });
    return this.#closed;
  }

  #send(message) {
    if (this.#socket.readyState === WebSocket.OPEN) this.#socket.send(JSON.stringify(message));
  }

  #handle({ event, data }) {
    const lane = this.#lanes.get(data.lane);
    const handlers = {
      refused: () => this.#endWith(data.message),
      meta: () => this.#layOut(data),
      reset: () => lane.onReset(data),
      step: () => lane.onStep(data),
      done: () => lane.onDone(data),
      your_turn: () => lane.onTurn(data),
      move_refused: () => this.#lanes.get(PERSON).onRefusal(data),
      waiting: () => this.#showAwaited(data),
      result: () => this.#showResult(data),
    };
    if (event !== "waiting") this.#clearAwaited();
    handlers[event]();
    this.#showTotals();
  }

  #layOut(meta) {
    const sendMove = (move) => this.#send({ move });
    for (const about of meta.lanes) {
      const isPerson = about.name === PERSON;
      const lane = isPerson
        ? new PersonLane(about, meta, sendMove, this.#signal)
        : new PolicyLane(about, meta.lanes.length === 1);
      this.#lanes.set(about.name, lane);
    }
    const person = this.#lanes.get(PERSON);
    const others = [...this.#lanes.values()].filter((lane) => lane !== person).map((lane) => lane.node);
    this.#bar.prepend(h("b.task-name", `Task ${meta.task_id}`));
    fill(
      this.node,
      this.#notices,
      this.#bar,
      this.#result,
      person?.node,
      meta.lanes.length > 1 ? h("div.lanes", others) : others,
    );
    if (others.length === 0) this.#pauseButton.remove();
    if (person) this.node.scrollIntoView();
  }

  /** The bar stays in view, so a person can follow the race without looking away from their board. */
  #showTotals() {
    const totals = [...this.#lanes.values()].map((lane) => `${lane.name} ${number(lane.total)}`);
    fill(this.#totals, totals.length > 1 && !this.#isOver && dotted(...totals));
  }

  #setPaused(isPaused) {
    this.#isPaused = isPaused;
    fill(this.#pauseButton, isPaused ? "Resume" : "Pause");
    this.#send({ paused: isPaused });
  }

  #showAwaited({ lane: name, seconds, outages }) {
    if (!this.#awaited.firstChild) {
      const canGoOn = this.#lanes.size > 1;
      const drop =
        canGoOn && h("button", { onclick: () => this.#send({ drop: name }) }, `Go on without ${name}`);
      fill(this.#awaited, h("span"), drop);
      this.#lanes.get(name).node.classList.add("is-awaited");
      this.#lanes.get(PERSON)?.onWaiting(name);
    }
    fill(
      this.#awaited.firstChild,
      [`Waiting for ${name}, ${Math.round(seconds)} s so far.`, ...outages].join(" "),
    );
  }

  #clearAwaited() {
    fill(this.#awaited);
    this.node.querySelector(".is-awaited")?.classList.remove("is-awaited");
  }

  #showResult({ places, stopped }) {
    this.#isOver = true;
    this.#pauseButton.remove();
    for (const [name, reason] of Object.entries(stopped)) {
      const lane = this.#lanes.get(name);
      lane.onDone({ ...lane.end, stopped: reason });
    }
    const ranked = places.map(([name, place]) => [this.#lanes.get(name), place]);
    if (ranked.length > 1) fill(this.#result, resultCard(ranked));
  }

  #onClosed() {
    if (!this.#isOver) this.#endWith("The connection to the server was lost, so this match has ended.");
    this.#lanes.get(PERSON)?.close();
    this.#clearAwaited();
    this.#pauseButton.remove();
  }

  #endWith(message) {
    this.#isOver = true;
    fill(this.#notices, warnings([message]));
  }
}

/** `ranked` has pairs of a lane and its place. */
function resultCard(ranked) {
  function row([{ name, end, steps }, place]) {
    const labels = labelCounts(steps);
    const hasNoOwnMove = sum(labels) > 0 && labels[0] === 0;
    return h(
      "tr",
      labelledCell(
        null,
        {},
        h("b", `${place ?? "–"}. ${name}`),
        hasNoOwnMove && h("div.caution", "made no move of its own"),
      ),
      labelledCell("Verdict", {}, endingTag(end)),
      labelledCell("Reward", {}, h("b", rewardText(end.reward))),
      labelledCell("Scores", {}, scoresText(end.scores)),
      labelledCell("Turns", {}, count(steps.length)),
      labelledCell("Who moved", { class: "steps" }, name === PERSON ? "you" : shares(labels)),
    );
  }
  const headings = ["Lane", "Verdict", "Reward", "Scores", "Turns", "Who moved"];
  const caveat = h(
    "p.dim",
    "One episode each, so this order may be luck. ",
    h("code", "episodes race"),
    " plays many.",
  );
  return card("Result", stackingTable(headings, ranked.map(row)), caveat);
}
