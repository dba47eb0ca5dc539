// The page's address, which holds all that a reader has chosen, so that it can be shared.

/** "local", "signed-in", "signed-out" or "report". */
export const MODE = document.documentElement.dataset.mode;

const LIST_PARAMS = ["run", "outcome", "cause", "error", "text", "anywhere", "low", "high", "by", "value"];
const ORDER_PARAMS = ["order", "ungrouped", "page"];

export function queryString(params) {
  const given = Object.entries(params).filter(([, value]) => value != null && value !== "");
  return String(new URLSearchParams(given));
}

export function address(page, params = {}) {
  const query = queryString(params);
  return query ? `#/${page}?${query}` : `#/${page}`;
}

export function currentAddress() {
  const [, page, query] = location.hash.match(/^#\/(\w*)\??(.*)$/s) ?? [];
  return { page, params: Object.fromEntries(new URLSearchParams(query)) };
}

export function visit(href) {
  if (href) location.hash = href;
}

/** Updates the address without opening the page again, and without adding to the history. */
export function replaceAddress(page, params) {
  try {
    history.replaceState(null, "", address(page, params));
  } catch {
    // Safari rejects more than a few changes a second. The next change will bring the address up to date.
  }
}

export function only(params, names) {
  return Object.fromEntries(names.map((name) => [name, params[name]]));
}

/** Those of a page's parameters that select and order a run's episodes. */
export function listQuery(params) {
  return { ...only(params, [...LIST_PARAMS, ...ORDER_PARAMS]), run: params.run ?? "." };
}

/** The address of an episode. It keeps the list's filters, so that the next episode is the next match. */
export function episodeAddress(params, row) {
  const list = { ...listQuery(params), columns: params.columns, page: null };
  return address("episode", { ...list, task: row.task_id, sample: row.sample });
}

export function setTitle(title) {
  document.title = `${title} · episodes`;
}
