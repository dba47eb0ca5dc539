// A run's list of episodes: its filters, its columns, and the samples of each task together.

import { episodeAddress, listQuery, only } from "./address.js";
import { fill, h, region } from "./dom.js";
import { count, groupedBy, number, plural, sum } from "./format.js";
import { shares } from "./scores.js";
import { card, labelledCell, linkedRow, pager, select, stackingTable, tag, toggle } from "./widgets.js";

const TYPING_SECONDS = 0.2;
const ORDERS = [
  ["", "By task"],
  ["lowest", "Lowest reward"],
  ["highest", "Highest reward"],
  ["longest", "Most steps"],
  ["newest", "Newest"],
];

/** The card of the list. `change` is given the parameters that the reader has changed. */
export class EpisodeList {
  constructor(params, change) {
    this.outcomes = region((counts, chosen) => outcomeToggles(counts, chosen, change));
    this.options = region((...data) => listOptions(...data, change));
    this.filters = region((...data) => activeFilters(...data, change));
    this.table = region((...data) => episodeTable(...data, change));
    this.found = h("span.dim.found", { role: "status" });
    const orders = select(ORDERS, params.order, (order) => change({ order }), { "aria-label": "order" });
    this.node = card(
      "Episodes",
      h("div.row.tools", searchBox(params.text, change), orders, this.outcomes, this.found),
      h("div.row.tools", this.filters, this.options),
      this.table,
    );
  }

  show(run, params) {
    this.outcomes.show(run.outcomes, params.outcome);
    this.options.show(run.fields, run.settings.samples > 1, only(params, ["columns", "ungrouped"]));
    this.filters.show(listQuery(params), run.is_task_id);
    this.table.show(only(run, ["rows", "count", "page_size", "held"]), params);
    fill(this.found, foundText(run));
  }
}

function foundText({ count: found, read, reading, held: inReport }) {
  const words = `${count(found)} of ${plural(inReport ?? read, "episode")}`;
  if (reading < 1) return `${words} so far; ${Math.floor(reading * 100)}% read`;
  return inReport < read ? `${words} in this report; the figures cover all ${count(read)}` : words;
}

function searchBox(text, change) {
  let typing;
  function oninput(event) {
    clearTimeout(typing);
    typing = setTimeout(() => change({ text: event.target.value, anywhere: null }), TYPING_SECONDS * 1000);
  }
  const placeholder = "A task's id, or any text";
  return h("input", {
    type: "search",
    placeholder,
    "aria-label": "search",
    value: text,
    maxlength: 500,
    oninput,
  });
}

/** Buttons, and not a menu, so that their counts can change while one has the focus. */
function outcomeToggles(counts, chosen, change) {
  const isMissing = chosen && !counts.some(([outcome]) => outcome === chosen);
  return [...counts, ...(isMissing ? [[chosen, 0]] : [])].map(([outcome, episodes]) => {
    const onclick = () => change({ outcome: outcome === chosen ? null : outcome });
    return toggle(
      outcome,
      outcome === chosen,
      onclick,
      h("i.swatch", { "data-kind": outcome }),
      `${outcome} `,
      h("b.amount", count(episodes)),
    );
  });
}

/** In the address, bars divide the names. So a name's own bars are escaped. */
function columnsParam(names) {
  return names.map((name) => name.replace(/[%|]/g, encodeURIComponent)).join("|");
}

function chosenColumns(params) {
  const names = params.columns ? params.columns.split("|") : [];
  return names.map((name) => name.replace(/%25|%7C/g, decodeURIComponent));
}

function listOptions(fields, hasSamples, params, change) {
  const shown = chosenColumns(params);
  function columnToggle(name) {
    const columns = shown.includes(name) ? shown.filter((each) => each !== name) : [...shown, name];
    return toggle(
      `column ${name}`,
      shown.includes(name),
      () => change({ columns: columnsParam(columns) }),
      name,
    );
  }
  const regroup = () => change({ ungrouped: params.ungrouped ? null : 1 });
  return [
    hasSamples && toggle("grouping", !params.ungrouped, regroup, "Group samples by task"),
    fields.length > 0 && h("span.row.column-choice", h("span.dim", "Columns:"), fields.map(columnToggle)),
  ];
}

/** The filters that were chosen elsewhere on the page, each as a button that removes it. */
function activeFilters(query, isTaskId, change) {
  const removable = (words, cleared) => toggle(words, true, () => change(cleared), words, h("span.dim", "✕"));
  const upTo = query.high == null ? "and above" : `to ${number(Number(query.high))}`;
  const searchAll = () => change({ anywhere: 1 });
  return [
    query.cause && removable(query.cause, { cause: null }),
    query.error && removable(query.error, { error: null }),
    query.by && query.value && removable(`${query.by}: ${query.value}`, { value: null }),
    query.low != null && removable(`reward ${number(Number(query.low))} ${upTo}`, { low: null, high: null }),
    isTaskId &&
      h("button.chip", { onclick: searchAll }, `This is task ${query.text}. Search all text instead`),
  ];
}

function textColumn(title, isOfTask, textOf) {
  return {
    title,
    isOfTask,
    kind: "prose",
    draw: (row) => textOf(row.preview),
    isUseful: (row) => textOf(row.preview),
  };
}

function metadataColumn(name) {
  const textOf = ({ metadata }) => (Object.hasOwn(metadata, name) ? metadata[name] : "");
  return { ...textColumn(name, true, textOf), kind: "short", isUseful: () => true };
}

/** The columns that say something about these rows. One that `isOfTask` is the same for a task's samples. */
function columnsFor(rows, params) {
  const always = () => true;
  const columns = [
    { title: "Task", isOfTask: true, kind: "task", draw: (row) => taskCell(row, params), isUseful: always },
    textColumn("Input", true, (preview) => preview.input),
    ...chosenColumns(params).map(metadataColumn),
    { ...textColumn("Target", true, (preview) => preview.target), kind: "short" },
    textColumn("Answer", false, (preview) => preview.answer),
    { title: "Outcome", kind: "outcome", draw: (row) => outcomeCell(row, params), isUseful: always },
    {
      title: "Steps",
      kind: "steps",
      draw: stepsCell,
      isUseful: ({ labels }) => sum(labels) > Math.min(1, labels[0]),
    },
    { title: "Explanation", kind: "prose", draw: explanationOf, isUseful: explanationOf },
  ];
  return columns.filter((column) => rows.some(column.isUseful));
}

function explanationOf(row) {
  return row.preview.explanation || row.cause;
}

function taskCell(row, params) {
  const { samples, scored, won, reward } = row.task;
  const figures = won == null ? `mean ${number(reward)}` : `won ${won} of ${scored}`;
  return [
    h("a", { href: episodeAddress(params, row) }, row.task_id),
    samples > 1 && scored > 0 && h("div.dim.whole", figures),
  ];
}

function outcomeCell(row, params) {
  const hasSiblings = row.task.samples > 1 || row.sample > 0;
  const sample = hasSiblings && h("a", { href: episodeAddress(params, row) }, `#${row.sample}`);
  const reward = row.outcome !== `reward ${row.reward}` && rewardCell(row);
  return [tag(row.outcome), h("div.whole", sample, sample && reward && " · ", reward)];
}

function rewardCell({ reward }) {
  return h("span.dim.reward", reward == null ? "no reward" : `reward ${number(reward)}`);
}

function stepsCell({ labels }) {
  return [count(sum(labels)), labels[0] < sum(labels) && shares(labels)];
}

function episodeTable({ rows, count: total, page_size: size, held: inReport }, params, change) {
  const pages = pager(total, size, Number(params.page ?? 0), (page) => change({ page: page || null }));
  const nothing = inReport == null ? "No episodes to show." : "This report holds no such episode.";
  if (rows.length === 0) return [h("p.empty", nothing), pages];
  const columns = columnsFor(rows, params);
  const groups = groupedBy(rows, (row) => (params.ungrouped ? row : row.task_id));
  const lines = [...groups.values()].map((samples) => sampleRows(samples, columns, params));
  return [
    stackingTable(
      columns.map(({ title }) => title),
      lines,
    ),
    pages,
  ];
}

/** The rows of one task. What they share is in cells that span them all. */
function sampleRows(samples, columns, params) {
  function cell({ title, kind, isOfTask, draw }, row) {
    return labelledCell(title, { class: kind, rowspan: isOfTask && samples.length }, draw(row));
  }
  return samples.map((row, at) => {
    const own = columns.filter((column) => at === 0 || !column.isOfTask);
    const line = linkedRow(
      episodeAddress(params, row),
      own.map((column) => cell(column, row)),
    );
    line.classList.toggle("further-sample", at > 0);
    return line;
  });
}
