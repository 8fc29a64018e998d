// The metrics' page: charts of one decoder over the last minutes for which the page was open, and its versions.

import { decoderUrl, inference } from "./api.js";
import { SECONDS, chart } from "./chart.js";
import { byId, h, note, percent, table, update } from "./dom.js";
import { versionLink } from "./views.js";

const ORIGINS = { sampled: "sampled", drafted: "drafted", forced: "forced" };
const MODES = { strict: "first", relaxed: "second", plain: "third" };
const FIVE_MINUTES = "Each point covers the five minutes before it.";
const [NO_REQUESTS, NO_GRAMMARS] = ["No requests in the last five minutes.", "No constrained requests in the last five minutes."];
let scrapes = [];

const short = (value) => Number(value.toPrecision(3)).toLocaleString();
const each = (styles, read) => Object.fromEntries(Object.keys(styles).map((label) => [label, read(label)]));
const total = (scrape, name, labels = {}) =>
  (scrape.samples[name] ?? []).reduce((sum, one) => sum + (Object.keys(labels).every((key) => one[key] === labels[key]) ? one.value : 0), 0);

// How much a counter has risen over some scrapes. One that falls has started again from zero, with its decoder.
function rise(span, ...metric) {
  const totals = span.map((scrape) => total(scrape, ...metric));
  return totals.slice(1).reduce((sum, now, index) => sum + (now < totals[index] ? now : now - totals[index]), 0);
}

// A decoder's gauges are 0 while there is nothing to count. The batch mix tells that apart from a true 0.
const hasTraffic = (now, ...modes) => modes.some((mode) => total(now, "constrained_batch_mix", { mode }) > 0);
const ifConstrained = (now, value) => (value > 0 || hasTraffic(now, "strict", "relaxed") ? value : NaN);

// Each `read` takes a scrape, and all of them up to that one.
const CHARTS = [
  {
    title: "Tokens a second",
    meaning: "The model picked the sampled ones. It also picked the drafted ones, which the server had guessed. The server supplied the forced ones. Each point covers the time since the last.",
    idle: "Waiting for a second reading.",
    format: short,
    styles: ORIGINS,
    read: (now, span) => each(ORIGINS, (origin) => rise(span.slice(-2), "generation_tokens_total", { origin }) / (now.time - span.at(-2)?.time)),
  },
  {
    title: "P95 latency in seconds",
    meaning: `19 requests in 20 took no longer. A strict request has a grammar, a relaxed one also a relaxed tail, and a plain one neither. ${FIVE_MINUTES}`,
    idle: NO_REQUESTS,
    format: short,
    styles: MODES,
    read: (now) => each(MODES, (mode) => total(now, "tail_p95_seconds", { mode }) || NaN),
  },
  {
    title: "Batch mix",
    meaning: `How the computed tokens divide among the three kinds of request. ${FIVE_MINUTES}`,
    idle: NO_REQUESTS,
    format: percent,
    styles: MODES,
    read: (now) => each(MODES, (mode) => (hasTraffic(now, ...Object.keys(MODES)) ? total(now, "constrained_batch_mix", { mode }) : NaN)),
  },
  {
    title: "Prompt tokens from the prefix cache",
    meaning: "The share that needed no computing, because an earlier prompt began in the same way. Each point covers the time since the chart's first.",
    idle: "No request has finished in this chart's time.",
    format: percent,
    styles: { cached: "only" },
    read: (_, span) => ({ cached: rise(span, "prompt_tokens_cached_total") / rise(span, "prompt_tokens_total") }),
  },
  {
    title: "Grammar cache hit rate",
    meaning: `How often a grammar was found already compiled, and a mask, the set of tokens that it allows next, already built. ${FIVE_MINUTES}`,
    idle: NO_GRAMMARS,
    format: percent,
    styles: { grammars: "only", masks: "other" },
    read: (now) => {
      const rate = (cache) => ifConstrained(now, total(now, "grammar_cache_hit_rate", { cache }));
      return { grammars: rate("plan"), masks: rate("state") };
    },
  },
  {
    title: "Masked share of the vocabulary",
    meaning: `The share of the model's tokens that a grammar banned at a step, on average. Free text bans few. ${FIVE_MINUTES}`,
    idle: NO_GRAMMARS,
    format: percent,
    styles: { banned: "only" },
    read: (now) => ({ banned: ifConstrained(now, total(now, "masked_vocab_ratio")) }),
  },
];

// Reads Prometheus's text format into the samples of each name, with their labels beside their `value`.
function parse(text) {
  const samples = {};
  for (const [, name, labels = "", value] of text.matchAll(/^guiderail_(\w+)(?<!_bucket)(?:\{(.*)\})? (\S+)$/gm)) {
    const pairs = [...labels.matchAll(/(\w+)="((?:[^"\\]|\\.)*)"/g)].map(([, label, own]) => [label, own.replace(/\\(.)/g, "$1")]);
    (samples[name] ??= []).push({ ...Object.fromEntries(pairs), value: Number(value) });
  }
  return { time: performance.now() / 1000, samples };
}

function versions(scrape) {
  const counted = scrape.samples.version_request_latency_seconds_count ?? [];
  const rows = counted
    .toSorted((one, other) => one.subject.localeCompare(other.subject) || one.version - other.version)
    .map(({ subject, version, value: replies }) => {
      const mean = (name) => total(scrape, `version_${name}`, { subject, version }) / replies;
      const shares = ["requests_closed_early_total", "requests_overruled_total"].map((name) => percent(mean(name)));
      return [subject ? versionLink({ subject, version }) : "Others", replies.toLocaleString(), short(mean("request_latency_seconds_sum")), ...shares];
    });
  return [
    h("h2", {}, "Registered versions"),
    rows.length > 0 ? table(["Version", "Replies", "Mean seconds", "Closed early", "Overruled"], rows) : note("", "No request has named a version."),
    note("faint", "Since the decoder started. A reply is closed early if it runs out of tokens, and overruled if the schema ends or bends a value."),
  ];
}

export function open() {}

export async function refresh() {
  const [url, scrape] = [await decoderUrl(), parse(await (await inference("metrics")).text())];
  return () => {
    scrapes = [...scrapes.filter((one) => one.time > scrape.time - SECONDS), scrape];
    const points = ({ read }) => scrapes.map((now, index) => [now.time, read(now, scrapes.slice(0, index + 1))]);
    update(byId("decoder"), `The decoder at ${url}, read every two seconds while this page is open.`);
    update(byId("charts"), CHARTS.map((one) => chart(one, points(one))));
    update(byId("rollouts"), versions(scrape)).hidden = false;
  };
}
