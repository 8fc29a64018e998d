// Draws one chart of the last minutes. A value that is not a number is a gap, and never a zero.

import { h, note, percent } from "./dom.js";

export const SECONDS = 180;
const [WIDTH, HEIGHT, LEFT, TOP, LONGEST_STEP] = [340, 120, 44, 8, 10];

// `points` are pairs of a time in seconds and the values by label. `styles` has each label's class.
export function chart({ title, meaning, format, styles, idle }, points) {
  const [end, latest] = points.at(-1);
  const numbers = points.flatMap(([, values]) => Object.values(values)).filter(Number.isFinite);
  const most = format === percent ? 1 : Math.max(...numbers, 0) || 1;
  const x = (time) => LEFT + (WIDTH - LEFT - 2) * (1 - (end - time) / SECONDS);
  const y = (value) => TOP + (HEIGHT - TOP) * (1 - value / most);
  const grid = [0, most / 2, most].map((value) => [
    h("line", { x1: LEFT, x2: WIDTH, y1: y(value), y2: y(value) }),
    numbers.length > 0 && h("text", { x: LEFT - 6, y: y(value) + 3, "text-anchor": "end" }, format(value)),
  ]);
  const times = [h("text", { x: LEFT, y: HEIGHT + 14 }, `${SECONDS / 60} minutes ago`), h("text", { x: WIDTH, y: HEIGHT + 14, "text-anchor": "end" }, "now")];
  const line = ([label, style]) => {
    const steps = points.map(([time, values], index) => {
      if (!Number.isFinite(values[label])) return "";
      const [place, before] = [`${x(time)} ${y(values[label])}`, points[index - 1]];
      return Number.isFinite(before?.[1][label]) && time - before[0] < LONGEST_STEP ? `L${place}` : `M${place}L${place}`;
    });
    return steps.some(Boolean) && h("path", { class: `series ${style}`, d: steps.join("") });
  };
  const figure = ([label, style]) =>
    h("span", { class: `series ${style}` }, Number.isFinite(latest[label]) ? [h("b", {}, format(latest[label])), ` ${label}`] : `${label}: none`);
  const series = Object.entries(styles);
  const legend = Object.values(latest).some(Number.isFinite) ? series.map(figure) : idle;
  const picture = h("svg", { viewBox: `0 0 ${WIDTH} ${HEIGHT + 18}`, role: "img", "aria-label": title }, grid, times, series.map(line));
  return h("section", {}, h("h2", {}, title), note("figures", legend), picture, note("faint", meaning));
}
