// The Play and Race pages: the form that sets a match up, above the match itself.

import { address, replaceAddress, setTitle, visit } from "./address.js";
import { fill, h, region } from "./dom.js";
import { asText } from "./format.js";
import { Match } from "./match.js";
import { PERSON } from "./person-lane.js";
import { fetchView } from "./server.js";
import { card, field, plainOptions, select, warnings } from "./widgets.js";

const SPEEDS = [
  [1.2, "Slow"],
  [0.5, "Normal"],
  [0.1, "Fast"],
  [0, "Instant"],
];
const MATCH_KINDS = {
  play: {
    title: "Play",
    leastLanes: 1,
    usualLanes: ["hybrid"],
    hint: "Watch a policy think, or choose “you” and play.",
  },
  race: {
    title: "Race",
    leastLanes: 2,
    usualLanes: ["trained", "heuristic", "random"],
    hint: "Every lane plays the same task, turn for turn. Tick “you” to take a lane.",
  },
};

export async function playPage(page, params, signal, kind) {
  const task = /^\d{1,9}$/.test(params.task ?? "") ? Number(params.task) : 0;
  const menu = await fetchView("menu", { game: params.game, args: params.args, task }, signal);
  const setup = new MatchSetup(kind, menu, { ...params, task }, signal);
  const missing = task >= menu.tasks.length && `There is no task ${task} here, so the first is chosen.`;
  setTitle(MATCH_KINDS[kind].title);
  fill(
    page,
    h("h1", MATCH_KINDS[kind].title),
    warnings([missing, ...menu.notes]),
    setup.form,
    setup.matchArea,
  );
}

function chosenLanes(offered, params, { leastLanes, usualLanes }) {
  const among = (names) => names.filter((name) => offered.includes(name));
  const asked = among((params.lanes ?? "").split("|"));
  if (asked.length > 0) return leastLanes === 1 ? asked.slice(0, 1) : asked;
  return among(usualLanes).length >= leastLanes ? among(usualLanes) : offered.slice(0, leastLanes);
}

/** The form is never redrawn while it is filled in, so a click or Enter that follows typing is not lost. */
class MatchSetup {
  #match = null;
  #isStarting = false;

  constructor(kind, menu, params, signal) {
    this.kind = kind;
    this.menu = menu;
    this.signal = signal;
    this.args = JSON.parse(params.args ?? "{}");
    const offered = [...menu.policies, PERSON];
    this.state = {
      game: menu.game,
      task: params.task < menu.tasks.length ? params.task : 0,
      seed: params.seed ?? 0,
      pause: params.pause ?? 0.5,
      lanes: chosenLanes(offered, params, MATCH_KINDS[kind]),
    };
    this.tasks = region((ids, task) =>
      select([...ids.entries()], task, (to) => this.#keep({ task: Number(to) })),
    );
    this.tasks.show(menu.tasks, this.state.task);
    this.matchArea = h("div", card(null, h("p.empty", MATCH_KINDS[kind].hint)));
    this.form = this.#drawForm(offered);
  }

  #drawForm(offered) {
    const { menu, state } = this;
    const changeGame = (game) => visit(address(this.kind, { game, pause: state.pause }));
    const onSeed = ({ target }) => this.#keep({ seed: target.value });
    return h(
      "form.card.row.fields",
      { onsubmit: (event) => this.#onSubmit(event) },
      field("game", select(plainOptions(menu.games), menu.game, changeGame)),
      Object.entries(menu.choices).map(([name, choices]) =>
        field(name, this.#argumentControl(name, choices)),
      ),
      field("task", this.tasks),
      field("seed", h("input", { type: "number", min: 0, value: state.seed, oninput: onSeed })),
      field(
        "speed",
        select(SPEEDS, state.pause, (pause) => this.#keep({ pause })),
      ),
      this.kind === "race" ? this.#laneBoxes(offered) : this.#playerMenu(offered),
      h("button.primary", "Start"),
    );
  }

  #playerMenu(offered) {
    return field(
      "player",
      select(plainOptions(offered), this.state.lanes[0], (name) => this.#keep({ lanes: [name] })),
    );
  }

  #laneBoxes(offered) {
    const boxes = offered.map((name) =>
      h("input", { type: "checkbox", value: name, checked: this.state.lanes.includes(name) }),
    );
    const onchange = () => this.#keep({ lanes: boxes.filter((box) => box.checked).map((box) => box.value) });
    const chips = boxes.map((box) => h("label.chip", box, box.value));
    return h("div.field", h("span", "lanes"), h("div.row", { onchange }, chips));
  }

  /** `choices` is a list of values, or a range of whole numbers. */
  #argumentControl(name, choices) {
    if (Array.isArray(choices)) {
      const options = [["", "default"], ...choices.map((choice) => [JSON.stringify(choice), asText(choice)])];
      const onchange = (text) => this.#setArgument(name, text === "" ? undefined : JSON.parse(text));
      return select(options, JSON.stringify(this.args[name]), onchange);
    }
    const oninput = ({ target }) => {
      if (target.validity.valid)
        this.#setArgument(name, target.value === "" ? undefined : target.valueAsNumber);
    };
    const range = { min: choices.from, max: choices.to };
    return h("input", { type: "number", ...range, placeholder: "default", value: this.args[name], oninput });
  }

  #setArgument(name, value) {
    this.args = { ...this.args, [name]: value };
    this.#keep({});
    this.#refreshMenu().catch((error) => this.#showProblem(error.message));
  }

  /** The tasks depend on the arguments, and the menu's token on the server's start. */
  async #refreshMenu() {
    const { args, state } = this;
    const menu = await fetchView(
      "menu",
      { game: state.game, args: JSON.stringify(args), task: state.task },
      this.signal,
    );
    if (args === this.args) {
      if (state.task >= menu.tasks.length) this.#keep({ task: 0 });
      this.tasks.show(menu.tasks, state.task);
    }
    return menu;
  }

  #keep(changes) {
    Object.assign(this.state, changes);
    const args = JSON.stringify(this.args);
    replaceAddress(this.kind, {
      ...this.state,
      lanes: this.state.lanes.join("|"),
      args: args === "{}" ? null : args,
    });
  }

  #showProblem(message) {
    if (!this.signal.aborted) this.matchArea.prepend(...warnings([message]));
  }

  async #onSubmit(event) {
    event.preventDefault();
    if (this.#isStarting) return;
    this.#isStarting = true;
    await this.#start().catch((error) => this.#showProblem(error.message));
    this.#isStarting = false;
  }

  async #start() {
    const { game, seed, pause, lanes } = this.state;
    const { leastLanes } = MATCH_KINDS[this.kind];
    this.#keep({});
    await this.#match?.stop();
    fill(this.matchArea);
    if (lanes.length < leastLanes || lanes.length > this.menu.max_lanes) {
      throw new Error(`A race takes ${leastLanes} to ${this.menu.max_lanes} lanes.`);
    }
    const { token } = await this.#refreshMenu();
    const settings = {
      token,
      game,
      args: this.args,
      task: this.state.task,
      seed: Number(seed),
      pause: Number(pause),
      lanes,
    };
    this.#match = new Match(settings, this.signal);
    fill(this.matchArea, this.#match.node);
    // With the focus left on Start, Space or Enter during the game would start it again.
    this.#match.node.focus({ preventScroll: true });
  }
}
