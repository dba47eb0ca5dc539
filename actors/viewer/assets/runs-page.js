// The list of all runs and suites, from which two runs are picked to compare.

import { address, currentAddress, replaceAddress, setTitle, visit } from "./address.js";
import { fill, h, region } from "./dom.js";
import { percent } from "./format.js";
import { progressView, runSubtitle, runWarnings } from "./run-overview.js";
import { rewardText, scoredOf, summaryShares } from "./scores.js";
import { fetchView, Poller } from "./server.js";
import { card, labelledCell, linkedRow, pager, plainRow, stackingTable, tag } from "./widgets.js";

const LIST_SECONDS = 2;

export function runsPage(page, params, signal) {
  const at = Number(params.page ?? 0);
  const picked = ["a", "b"].map((side) => params[side]).filter(Boolean);
  const choice = region(comparisonChoice);
  const list = region((data) => [suitesCard(data.suites), runsCard(data, at, picked, pick)]);
  let latest;

  function show() {
    choice.show(picked);
    list.show(latest, picked);
  }
  function pick(name) {
    if (picked.includes(name)) picked.splice(picked.indexOf(name), 1);
    else picked[Math.min(picked.length, 1)] = name;
    replaceAddress("runs", { page: at || null, a: picked[0], b: picked[1] });
    show();
  }
  async function update() {
    latest = await fetchView("runs", { page: at }, signal);
    if (latest.runs[0]?.name === ".") location.replace(address("run", { run: "." }));
    // A suite that is served by itself opens as its table. The link "Runs" still leads to this list.
    else if (latest.suites[0] === "." && !currentAddress().page)
      location.replace(address("suite", { suite: "." }));
    else show();
    return LIST_SECONDS;
  }

  setTitle("Runs");
  fill(page, h("div.row.heading", h("h1.gap", "Runs"), choice), list);
  return new Poller(update, signal).run();
}

function comparisonChoice([a, b]) {
  if (b) return h("a.button.primary", { href: address("compare", { a, b }) }, "Compare A and B");
  return h("span.dim", a ? "Tick a second run to compare it with A." : "Tick two runs to compare them.");
}

function suitesCard(names) {
  const link = (suite) =>
    h("a.chip", { href: address("suite", { suite }) }, suite === "." ? "This folder's table" : suite);
  return names.length > 0 && card("Suites", h("div.row", names.map(link)));
}

function runsCard({ runs, count: total, page_size: size }, at, picked, pick) {
  if (total === 0) {
    const ways = [
      h("code", "episodes run sokoban"),
      ", or ",
      h("a", { href: address("play") }, "play a game"),
    ];
    return card(null, h("p.empty", "There are no runs here yet. Start one with ", ways, "."));
  }
  const rows = runs.map((run) => (run.problem ? unreadableRow(run) : runRow(run, picked, pick)));
  const turnTo = (page) => visit(address("runs", { page, a: picked[0], b: picked[1] }));
  const headings = ["Run", "Status", "Mean reward", "Success", "Steps"];
  return card(null, stackingTable(headings, rows), pager(total, size, at, turnTo));
}

function unreadableRow({ name, problem }) {
  return plainRow([h("b", name), h("div.caution", problem)], tag("unreadable"), null, null, null);
}

function pickBox(name, picked, pick) {
  const attributes = { type: "checkbox", "data-key": name, "aria-label": `Compare ${name}` };
  const box = h("input", { ...attributes, checked: picked.includes(name), onchange: () => pick(name) });
  return h("label.pick-run", box, h("b", ["A", "B"][picked.indexOf(name)]));
}

function runRow(run, picked, pick) {
  const { summary } = run;
  const href = address("run", { run: run.name });
  const cautions = runWarnings(run).map((text) => h("div.caution", text));
  const about = h("div", h("a", { href }, run.name), h("div.dim", runSubtitle(run)), cautions);
  const reward = [h("b", rewardText(summary.reward?.mean)), h("div.dim.whole", scoredOf(summary))];
  return linkedRow(
    href,
    labelledCell(null, { class: "run" }, h("div.with-box", pickBox(run.name, picked, pick), about)),
    labelledCell(
      "Status",
      {},
      tag(run.progress.status),
      run.is_feed && [" ", tag("feed", "active")],
      progressView(run),
    ),
    labelledCell("Reward", {}, reward),
    labelledCell(
      "Success",
      {},
      summary.success ? percent(summary.success.mean) : h("span.dim.whole", "not reported"),
    ),
    labelledCell("Steps", { class: "steps" }, summaryShares(summary)),
  );
}
