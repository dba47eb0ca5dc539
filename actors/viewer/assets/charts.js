// Axes and marks, as SVG that the style sheet colours.

import { fill, h, svg } from "./dom.js";
import { largest, number, smallest } from "./format.js";

const MARGIN = { left: 44, right: 14, top: 10, bottom: 24 };
const PIXELS_FOR_A_TICK = { x: 70, y: 32 };

/**
 * A chart that is drawn at its real width, so that its labels keep their size on any screen.
 * `axes` has a `title`, a `height`, and for `x` and `y` a `range` and optionally `isWhole` and `form`.
 * `marks` is given the two scales, and returns what is drawn between the axes.
 */
export function chart(axes, marks) {
  const box = h("div.chart", {
    role: "img",
    "aria-label": axes.title,
    style: { height: `${axes.height}px` },
  });
  const observer = new ResizeObserver(() => {
    if (box.clientWidth > 0) fill(box, drawChart(axes, marks, box.clientWidth));
  });
  observer.observe(box);
  return box;
}

function drawChart(axes, marks, width) {
  const { height } = axes;
  const x = linearScale(axes.x.range, MARGIN.left, width - MARGIN.right);
  const y = linearScale(axes.y.range, height - MARGIN.bottom, MARGIN.top);
  const gridLine = (value) => [
    svg("line", { x1: MARGIN.left, x2: width - MARGIN.right, y1: y(value), y2: y(value), class: "grid" }),
    svg("text", { x: MARGIN.left - 7, y: y(value) + 4, "text-anchor": "end" }, tickText(axes.y, value)),
  ];
  const label = (value) =>
    svg("text", { x: x(value), y: height - 6, "text-anchor": "middle" }, tickText(axes.x, value));
  return svg(
    "svg",
    { width, height },
    ticks(axes.y, Math.round(height / PIXELS_FOR_A_TICK.y)).map(gridLine),
    ticks(axes.x, Math.round(width / PIXELS_FOR_A_TICK.x)).map(label),
    marks(x, y),
  );
}

function withSomeWidth([low, high]) {
  return high > low ? [low, high] : [low, low + Math.max(1, Math.abs(low))];
}

function linearScale(range, from, to) {
  const [low, high] = withSomeWidth(range);
  return (value) => from + ((value - low) / (high - low)) * (to - from);
}

/** Up to `wanted` steps of 1, 2 or 5 times a power of ten. */
function ticks(axis, wanted) {
  const [low, high] = withSomeWidth(axis.range);
  const rough = (high - low) / wanted;
  const power = 10 ** Math.floor(Math.log10(rough));
  const round = [1, 2, 5, 10].map((factor) => factor * power).find((size) => size >= rough);
  const step = axis.isWhole ? Math.max(round, 1) : round;
  const first = Math.ceil(low / step);
  const values = Array.from({ length: wanted + 1 }, (_, at) => (first + at) * step);
  return values.filter((value) => value <= high + step / 1e6);
}

function tickText(axis, value) {
  if (axis.form) return axis.form(value);
  return Math.abs(value) >= 1e4 ? value.toLocaleString("en", { notation: "compact" }) : number(value);
}

export function rangeOf(values) {
  return [smallest(values), largest(values)];
}

function pointList(points) {
  return points.map(([x, y]) => `${x.toFixed(1)},${y.toFixed(1)}`).join(" ");
}

export function lineMark(points, kind) {
  return svg("polyline", { points: pointList(points), class: "line", "data-kind": kind });
}

/** The area between some points and the height `base`. */
export function areaMark(points, base, kind) {
  const outline = [[points[0][0], base], ...points, [points.at(-1)[0], base]];
  return svg("polygon", { points: pointList(outline), class: "area", "data-kind": kind });
}

/** A rectangle between two corners, in pixels. `title` shows on hovering. */
export function barMark([left, right], [bottom, top], attributes, title) {
  const box = {
    x: left,
    width: Math.max(1, right - left),
    y: Math.min(top, bottom),
    height: Math.abs(bottom - top),
  };
  return svg("rect", { ...box, class: "area", ...attributes }, svg("title", title));
}

/** The left and the right edge of a bar at a whole number on the x axis. */
export function barSides(x, at) {
  const half = Math.min(11, (x(1) - x(0)) * 0.4);
  return [x(at) - half, x(at) + half];
}

/** Each entry is a pair of a kind, which gives the colour, and its words. */
export function legend(...entries) {
  return h(
    "div.words.legend",
    entries.map(([kind, words]) => h("span", { "data-kind": kind }, words)),
  );
}
