// One run's page, which keeps itself up to date.

import { listQuery, only, replaceAddress, setTitle } from "./address.js";
import { fieldChooser, rewardBreakdown } from "./breakdown.js";
import { fill, h, region } from "./dom.js";
import { EpisodeList } from "./episode-list.js";
import { feedView } from "./feed.js";
import { distributionChart } from "./run-charts.js";
import { causesView, isUnderWay, runDetails, runHeading, summaryTiles } from "./run-overview.js";
import { fetchView, Poller } from "./server.js";
import { card } from "./widgets.js";

const LIVE_SECONDS = 1;
// A run that has ended is still polled, because it may be resumed.
export const IDLE_SECONDS = 5;

export function runPage(page, params, signal) {
  return new RunPage(page, params, signal).run();
}

class RunPage {
  constructor(page, params, signal) {
    this.page = page;
    this.params = { ...params, run: params.run ?? "." };
    this.signal = signal;
    // A breakdown reads the whole run, so it has a poller of its own and holds up nothing else.
    this.runPoller = new Poller(() => this.updateRun(), signal);
    this.breakdownPoller = new Poller(() => this.updateBreakdown(), signal);

    const change = (changes) => this.change(changes);
    const narrow = (changes) => this.narrow(changes);
    this.heading = region(runHeading);
    this.feed = region(feedView);
    this.tiles = region(summaryTiles);
    this.causes = region((data) =>
      causesView(data, (cause) => narrow({ cause, outcome: null, error: null })),
    );
    this.distribution = region((bins) => distributionChart(bins, narrow));
    this.fields = region((fields, by) => fieldChooser(fields, by, (to) => change({ by: to, value: null })));
    this.breakdown = region(
      (view, chosen) => view && rewardBreakdown(view, chosen, (value) => narrow({ value })),
    );
    this.breakdownCard = card(null, h("div.row", h("h2", "Reward by"), this.fields), this.breakdown);
    this.list = new EpisodeList(this.params, change);
    this.details = region(runDetails);
  }

  run() {
    return Promise.all([this.runPoller.run(), this.breakdownPoller.run()]);
  }

  change(changes) {
    if (this.signal.aborted) return;
    this.params = { ...this.params, page: null, ...changes };
    replaceAddress("run", this.params);
    this.runPoller.refresh();
    this.breakdownPoller.refresh();
  }

  /** Changes a filter from outside the list, and brings the list into view. */
  narrow(changes) {
    this.change(changes);
    if (this.list.node.getBoundingClientRect().top > innerHeight * 0.8) this.list.node.scrollIntoView();
  }

  async updateRun() {
    const { params, signal } = this;
    const run = await fetchView("run", listQuery(params), signal);
    if (run.is_feed) this.feed.show((await fetchView("feed", { run: params.run }, signal)).versions);
    if (!this.heading.isConnected) this.layOut();
    this.show(run, params);
    this.isLive = isUnderWay(run);
    if (run.reading < 1) return 0;
    return this.isLive ? LIVE_SECONDS : IDLE_SECONDS;
  }

  async updateBreakdown() {
    const { run, by, value } = this.params;
    this.breakdown.show(by ? await fetchView("breakdown", { run, by }, this.signal) : null, value);
    return this.isLive ? LIVE_SECONDS : IDLE_SECONDS;
  }

  layOut() {
    const triage = h(
      "div.columns",
      card("Why episodes were lost", this.causes),
      card("Reward distribution", this.distribution),
    );
    fill(
      this.page,
      this.heading,
      this.feed,
      this.tiles,
      triage,
      this.breakdownCard,
      this.list.node,
      this.details,
    );
  }

  show(run, params) {
    setTitle(run.title);
    const about = ["title", "env", "policy", "model", "started", "progress", "stopped_because", "is_feed"];
    this.heading.show(only(run, [...about, "summary"]));
    this.tiles.show(run.summary);
    this.causes.show({ causes: run.causes, kinds: run.kinds_of_cause, chosen: params.cause });
    this.distribution.show(run.distribution);
    this.fields.show(run.break_down_by ?? run.fields, params.by);
    this.breakdownCard.hidden = run.fields.length === 0;
    this.list.show(run, params);
    this.details.show(only(run, ["summary", "load", "limits", "lines", "settings"]));
  }
}
