// Charts of a decoder's metrics, over the last minutes for which this page has been open.

import { inference } from "./api.js";
import { byId, fill, h } from "./dom.js";

const [SECONDS, WIDTH, HEIGHT, LEFT, TOP] = [180, 340, 120, 44, 8];
const percent = (value) => `${Math.round(100 * value)}%`;
const short = (value) => Number(value.toPrecision(3)).toLocaleString();
const gauge = (name) => (now) => now[name] ?? {};
const rise = (now, before, name, label = "") => Math.max((now[name]?.[label] ?? 0) - (before[name]?.[label] ?? 0), 0);

const CHARTS = [
  {
    title: "Tokens a second",
    format: short,
    read: (now, before) =>
      Object.fromEntries(
        ["sampled", "forced", "drafted"].map((one) => [one, rise(now, before, "generation_tokens_total", one) / (now.time - before.time)]),
      ),
  },
  {
    title: "Prompt tokens from the prefix cache",
    format: percent,
    read: (now, before) => ({ "": rise(now, before, "prompt_tokens_cached_total") / rise(now, before, "prompt_tokens_total") }),
  },
  { title: "Grammar cache hit rate", format: percent, read: gauge("grammar_cache_hit_rate") },
  { title: "Masked share of the vocabulary", format: percent, read: gauge("masked_vocab_ratio") },
  { title: "Batch mix", format: percent, read: gauge("constrained_batch_mix") },
  { title: "P95 latency in seconds", format: short, read: gauge("tail_p95_seconds") },
];
let scrapes = [];

// By name, and then by the value of the first label.
function parse(text) {
  const scrape = { time: performance.now() / 1000 };
  for (const [, name, label = "", value] of text.matchAll(/^guiderail_(\w+)(?:\{\w+="([^"]*)".*\})? (\S+)$/gm)) {
    (scrape[name] ??= {})[label] = Number(value);
  }
  return scrape;
}

function chart({ title, format, read }) {
  const end = scrapes.at(-1).time;
  const points = scrapes.map((now, index) => [now.time, read(now, scrapes[Math.max(index - 1, 0)])]);
  const series = Object.keys(points.at(-1)[1]).map((label) => ({
    label,
    line: points.map(([time, values]) => [time, values[label]]).filter(([, value]) => Number.isFinite(value)),
  }));
  const most = format === percent ? 1 : Math.max(...series.flatMap(({ line }) => line.map(([, value]) => value)), 0) || 1;
  const x = (time) => LEFT + (WIDTH - LEFT - 2) * (1 - (end - time) / SECONDS);
  const y = (value) => TOP + (HEIGHT - TOP) * (1 - value / most);
  const grid = [0, most / 2, most].map((value) => [
    h("line", { x1: LEFT, x2: WIDTH, y1: y(value), y2: y(value) }),
    h("text", { x: LEFT - 6, y: y(value) + 3, "text-anchor": "end" }, format(value)),
  ]);
  const times = [h("text", { x: LEFT, y: HEIGHT + 14 }, `${SECONDS / 60} minutes ago`), h("text", { x: WIDTH, y: HEIGHT + 14, "text-anchor": "end" }, "now")];
  const lines = series.map(({ line }, index) => {
    const steps = line.map(([time, value]) => `${x(time)} ${y(value)}`);
    return steps.length > 0 && h("path", { class: `series-${index}`, d: `M${steps[0]}L${steps.join("L")}` });
  });
  const latest = series.map(({ label, line }, index) =>
    h("span", { class: `series-${index}` }, h("b", {}, line.length ? format(line.at(-1)[1]) : "–"), ` ${label}`),
  );
  const picture = h("svg", { viewBox: `0 0 ${WIDTH} ${HEIGHT + 18}`, role: "img", "aria-label": title }, grid, times, lines);
  return h("section", {}, h("h2", {}, title), h("p", { class: "figures" }, latest), picture);
}

export async function refresh() {
  const scrape = parse(await (await inference("metrics")).text());
  scrapes = [...scrapes.filter((one) => one.time > scrape.time - SECONDS), scrape];
  fill(byId("metrics"), CHARTS.map(chart));
}
