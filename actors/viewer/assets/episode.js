// One episode, step by step.

const PLAYBACK_SECONDS = 0.6;

function episodeHeader(run, { episode, row, previous, next, name }) {
  const neighbour = (other, title) => other && h("a.button", { href: episodeAddress(run, other) }, title);
  const { error } = episode;
  const inherited = episode.steps.filter((step) => step.inherited).length;
  return [
    h("a.dim", { href: address("run", { run }) }, `← ${runTitle(name ?? run)}`),
    h("div.row", h("h1", `${row.task_id} #${row.sample}`), tag(row.outcome), h("span.gap"), neighbour(previous, "Previous episode"), neighbour(next, "Next episode")),
    moveWarnings(row.labels),
    warnings(inherited ? [`This branch inherited its first ${inherited > 1 ? plural(inherited, "step") : "step"}. Its reward includes what was earned there.`] : []),
    error && h("div.warning.failure", `${row.error}: ${error.message}`, error.traceback && collapsible("Traceback", h("pre", error.traceback))),
    h(
      "div.card.row.figures",
      h("div", h("h2", "Reward"), h("div.big", rewardText(episode.reward))),
      Object.entries(episode.scores).map(([score, value]) => h("div", h("h2", score), h("div.big", number(value)))),
      h("div", h("h2", "Ending"), h("div.big", episode.ending ?? episode.stop)),
      h("div.gap", h("h2", `Who made the ${plural(sum(row.labels), inherited ? "new move" : "move")}`), shares(row.labels)),
    ),
  ];
}

function taskCard({ task, explanation, notes, retried }) {
  const retries = retried.map((failure) => `${failure.type} in ${failure.stage}: ${failure.message}`);
  const parts = { input: task.input, target: task.target, explanation, notes: notes.join("\n"), retried: retries.join("\n") };
  return card(null, collapsible("Task and verdict", definitionList(Object.entries(parts).map(([name, value]) => [name, value === "" ? null : valueView(value)]))));
}

async function episodePage(page, params, signal) {
  const { run = ".", task = "", sample = 0 } = params;
  let data;
  while (!(data = await fetchView("episode", { run, task, sample }, signal)).episode) {
    fill(page, h("p.empty", `Looking for the episode: ${Math.floor(data.reading * 100)}% of the run is read.`));
  }
  const { episode, pictures } = data;
  const { steps } = episode;
  const observations = [episode.initial, ...steps.map((step) => step.observation)];
  // An invalid action does not change the environment, so show the state after the last valid step.
  const lastValidStep = (at) => (at && steps[at - 1].invalid != null ? lastValidStep(at - 1) : at);
  let at, playback;

  const [state, decision, curve, position] = [h("div"), h("div"), h("div"), h("span.position", { role: "status" })];
  const slider = h("input", { type: "range", min: 0, max: steps.length, "aria-label": "step", oninput: () => go(Number(slider.value)) });
  const entries = steps.map((step, index) => logLine(step, index + 1, { onclick: () => go(index + 1) }));
  const log = h("div.log", entries);
  const turns = isChat(episode.initial) && !pictures[0] && observations.map((seen, index) =>
    h("div.turn", chatTurn(steps[index - 1]?.action ?? steps[index - 1]?.reply, seen)));
  const chat = turns && h("div.chat", turns);
  const playButton = h("button.play", { onclick: () => toggle() }, "Play");

  function show(to) {
    at = Math.max(0, Math.min(steps.length, Math.trunc(to) || 0));
    slider.value = at;
    fill(position, `Step ${at} of ${steps.length}`);
    const info = steps[at - 1]?.info ?? {};
    if (!chat) redraw(state, stateView(observations[lastValidStep(at)], pictures[lastValidStep(at)]), Object.keys(info).length > 0 && collapsible("Step info", valueView(info)));
    redraw(decision, decisionView(steps[at - 1], at && observations[lastValidStep(at - 1)]));
    fill(curve, rewardCurve(steps, at, go));
    for (const [list, nodes, index] of [[log, entries, at - 1], ...(chat ? [[chat, turns, at]] : [])]) {
      list.querySelector("[aria-current]")?.removeAttribute("aria-current");
      nodes[index]?.setAttribute("aria-current", "step");
      list.scrollTop = (nodes[index]?.offsetTop ?? 0) - list.clientHeight / 3;
    }
    replaceAddress("episode", { run, task, sample, step: at });
  }
  function stop() {
    clearInterval(playback);
    playback = null;
    fill(playButton, "Play");
  }
  function go(to) {
    stop();
    show(to);
  }
  function toggle() {
    if (playback) return stop();
    if (at === steps.length) show(0);
    fill(playButton, "Pause");
    playback = setInterval(() => (at < steps.length ? show(at + 1) : stop()), PLAYBACK_SECONDS * 1000);
  }

  const visit = (row) => row && (location.hash = episodeAddress(run, row));
  onKeys(signal, {
    ArrowLeft: () => go(at - 1),
    ArrowRight: () => go(at + 1),
    Home: () => go(0),
    End: () => go(steps.length),
    " ": toggle,
    p: () => visit(data.previous),
    n: () => visit(data.next),
    Escape: () => (location.hash = address("run", { run })),
  });
  signal.addEventListener("abort", stop);
  const stepper = (title, sign, by) => h("button", { "aria-label": title, onclick: () => go(at + by) }, sign);
  document.title = `${task} · episodes`;
  fill(
    page,
    episodeHeader(run, data),
    h("div.card.row.stepper", stepper("Previous step", "←", -1), playButton, stepper("Next step", "→", 1), slider, position),
    h(
      "div.columns",
      h("div", card(chat ? "Chat" : "State", chat || state), taskCard(episode)),
      h("div", card("Model's mind", decision), card("Reward curve", curve), steps.length > 0 && card("Steps", log)),
    ),
    traceCard(data),
    h("p.dim.keys", [["← →", "step"], ["Home End", "first and last"], ["Space", "play"], ["p n", "previous and next episode"], ["Esc", "the run"]].map(([keys, does]) => [h("kbd", keys), does])),
  );
  show(Number(params.step ?? 1));
}
