// Loads each page's data: from the server or, in a report, from the copy inside the page.

import { MODE, queryString } from "./address.js";
import { fill, h } from "./dom.js";
import { asText } from "./format.js";
import { reportView } from "./report-data.js";
import { showFailure } from "./widgets.js";

const RETRY_SECONDS = 1;
const SECONDS_AFTER_FAILURE = 5;
const UNREACHABLE_STATUSES = [502, 503, 504];

/** The data of one of the server's views. While the server cannot be reached, it keeps trying. */
export async function fetchView(view, params, signal) {
  const data = await (MODE === "report" ? reportView(view, params) : serverView(view, params, signal));
  signal.throwIfAborted();
  return data;
}

async function serverView(view, params, signal) {
  for (;;) {
    const answer = await answerTo(`api/${view}?${queryString(params)}`, { signal });
    signal.throwIfAborted();
    showConnection(answer != null);
    if (answer != null) return bodyOf(answer);
    await sleep(RETRY_SECONDS, signal);
  }
}

/** The response with its body, or null if none came whole. */
async function answerTo(path, options) {
  try {
    const response = await fetch(path, options);
    return UNREACHABLE_STATUSES.includes(response.status) ? null : { response, text: await response.text() };
  } catch {
    return null;
  }
}

function bodyOf({ response, text }) {
  if (response.ok) return JSON.parse(text);
  if (response.status === 401 && MODE === "signed-in") location.reload();
  const isJson = response.headers.get("Content-Type")?.includes("json");
  const detail = isJson ? JSON.parse(text).detail : null;
  throw new Error(detail?.error?.message ?? asText(detail ?? `The server answered ${response.status}.`));
}

export async function post(path, headers = {}) {
  const answer = await answerTo(path, { method: "POST", headers });
  if (answer == null) throw new Error("The server does not answer. Is it still running?");
  return bodyOf(answer);
}

function showConnection(isConnected) {
  const message = "The server does not answer, so this page may be out of date. Reconnecting…";
  fill(document.getElementById("connection"), !isConnected && message);
}

async function sleep(seconds, signal) {
  await new Promise((resolve) => setTimeout(resolve, seconds * 1000));
  signal.throwIfAborted();
}

/**
 * Calls `update` again and again until `signal` aborts. `update` returns the seconds to wait.
 * If it throws, the page says so until it next succeeds, as the reader's next choice may well work.
 */
export class Poller {
  #update;
  #signal;
  #isStale = false;
  #wake = () => {};
  #failure;

  constructor(update, signal) {
    this.#update = update;
    this.#signal = signal;
  }

  async run() {
    while (!this.#signal.aborted) {
      this.#isStale = false;
      const seconds = await this.#attempt();
      if (seconds > 0 && !this.#isStale) await this.#rest(seconds);
    }
  }

  /** Updates now, or as soon as the update that is under way has ended. */
  refresh() {
    this.#isStale = true;
    this.#wake();
  }

  async #attempt() {
    try {
      const seconds = await this.#update();
      this.#failure?.remove();
      return seconds;
    } catch (error) {
      this.#signal.throwIfAborted();
      this.#showFailure(error);
      return SECONDS_AFTER_FAILURE;
    }
  }

  #showFailure(error) {
    // Drawing the same notice anew would have a screen reader repeat it.
    if (this.#failure?.isConnected && this.#failure.firstChild.textContent === error.message) return;
    this.#failure?.remove();
    const retry = MODE !== "report" && h("button", { onclick: () => this.refresh() }, "Try again");
    this.#failure = showFailure(error, retry);
  }

  #rest(seconds) {
    return new Promise((resolve) => {
      this.#wake = resolve;
      if (MODE !== "report") setTimeout(resolve, seconds * 1000);
    });
  }
}
