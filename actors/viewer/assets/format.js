// Values as text, and a little arithmetic.

/** Whether a value is a plain object, as JSON has them. */
export function isRecord(value) {
  return value != null && Object.getPrototypeOf(value) === Object.prototype;
}

/** Whether a value is an image that may be drawn. SVG is not among them, and a link is never followed. */
export function isImageData(value) {
  return typeof value === "string" && /^data:image\/(png|jpeg|gif|webp);base64,/.test(value);
}

/** Text as it is, and anything else as JSON. An image's data is left out. */
export function asText(value, indent) {
  const withoutImage = (item) => (isImageData(item) ? "[image]" : item);
  if (typeof value === "string") return withoutImage(value);
  return JSON.stringify(value, (_, item) => withoutImage(item), indent);
}

export function count(amount) {
  return amount.toLocaleString("en");
}

export function plural(amount, noun) {
  return `${count(amount)} ${noun}${amount === 1 ? "" : "s"}`;
}

/** Four significant digits, as the command line gives. */
export function number(value) {
  return withDigits(value, 4);
}

export function withDigits(value, digits) {
  return String(Math.abs(value) < 10 ** digits ? Number(value.toPrecision(digits)) : Math.round(value));
}

/** A share as a percentage, without ever rounding it to 0% or 100%. */
export function percent(share) {
  if (share === 0 || share === 1) return `${share * 100}%`;
  if (share > 0 && share < 0.001) return "<0.1%";
  if (share > 0.999 && share < 1) return ">99.9%";
  return `${(share * 100).toFixed(1)}%`;
}

/** Turns a formatter into one for differences, which always have a sign. */
export function signed(form) {
  return (value) => `${value < 0 ? "-" : "+"}${form(Math.abs(value))}`;
}

export function duration(seconds) {
  if (seconds < 1) return `${Number((seconds * 1000).toPrecision(3))} ms`;
  return seconds < 120 ? `${Number(seconds.toPrecision(3))} s` : `${(seconds / 60).toFixed(1)} min`;
}

export function costText(cost) {
  return cost.toLocaleString("en", { minimumFractionDigits: 4, maximumFractionDigits: 4 });
}

export function dateTime(seconds) {
  if (!seconds) return null;
  const text = new Date(seconds * 1000).toLocaleString(undefined, {
    dateStyle: "medium",
    timeStyle: "short",
  });
  return text.replaceAll(" ", "\u00a0"); // So that a line never breaks inside it.
}

/** Joins the parts that are there with a middle dot. */
export function dotted(...parts) {
  const given = parts.filter(Boolean);
  return given.map((part) => asText(part)).join(" · ");
}

export function sum(values) {
  return values.reduce((total, value) => total + value, 0);
}

// Math.max takes its values as arguments, and a long list would overflow the stack.
export function largest(values) {
  return values.reduce((most, value) => Math.max(most, value), -Infinity);
}

export function smallest(values) {
  return values.reduce((least, value) => Math.min(least, value), Infinity);
}

/** A Map from each key, in the order first seen, to its items. */
export function groupedBy(items, keyOf) {
  const groups = new Map();
  for (const item of items) {
    const key = keyOf(item);
    if (!groups.has(key)) groups.set(key, []);
    groups.get(key).push(item);
  }
  return groups;
}
