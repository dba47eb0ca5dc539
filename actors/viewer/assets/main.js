// The entry point: the navigation bar, and routing from the address to a page.

import { address, currentAddress, MODE } from "./address.js";
import { comparePage } from "./compare-page.js";
import { fill, h } from "./dom.js";
import { episodePage } from "./episode-page.js";
import { pairPage } from "./pair-page.js";
import { playPage } from "./play-page.js";
import { runPage } from "./run-page.js";
import { runsPage } from "./runs-page.js";
import { fetchView } from "./server.js";
import { signInPage, signOut } from "./sign-in.js";
import { suitePage } from "./suite-page.js";
import { showFailure } from "./widgets.js";

const READING_PAGES = {
  run: runPage,
  episode: episodePage,
  compare: comparePage,
  pair: pairPage,
  suite: suitePage,
};
const PAGES =
  MODE === "report" ? READING_PAGES : { ...READING_PAGES, runs: runsPage, play: playPage, race: playPage };
const SECTIONS = { runs: "Runs", play: "Play", race: "Race" };

let pageController;

function drawBar(current) {
  const section = Object.hasOwn(SECTIONS, current) ? current : "runs";
  const link = ([page, title]) =>
    h("a", { href: address(page), "aria-current": page === section && "page" }, title);
  const onSignOut = () => signOut().catch(showError);
  fill(
    document.getElementById("bar"),
    h("a.brand", { href: "#/" }, MODE === "report" ? "episodes report" : "episodes"),
    (MODE === "local" || MODE === "signed-in") && h("nav", Object.entries(SECTIONS).map(link)),
    h("span.gap"),
    MODE === "signed-in" && h("button", { onclick: onSignOut }, "Sign out"),
  );
}

function showError(error) {
  showFailure(error, MODE !== "report" && h("button", { onclick: openPage }, "Try again"));
}

/** The page that the address names, or else the list of runs, or the first page of a report. */
function pageToOpen(signal) {
  const asked = currentAddress();
  if (Object.hasOwn(PAGES, asked.page)) return asked;
  return MODE === "report" ? fetchView("start", {}, signal) : { page: "runs", params: {} };
}

async function openPage() {
  pageController?.abort();
  pageController = new AbortController();
  const { signal } = pageController;
  const main = document.getElementById("page");
  drawBar(currentAddress().page);
  if (MODE === "signed-out") return signInPage(main);
  fill(main, h("p.empty", "Loading…"));
  scrollTo(0, 0);
  try {
    const { page, params } = await pageToOpen(signal);
    await PAGES[page](main, params, signal, page);
  } catch (error) {
    if (!signal.aborted) showError(error);
  }
}

addEventListener("hashchange", openPage);
openPage();
