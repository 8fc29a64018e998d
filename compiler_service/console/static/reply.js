// Generates the playground's reply, and shows it shaded by the origin of its tokens or the confidence of its fields.

import { events, inference } from "./api.js";
import { byId, enable, figures, fill, h, note, sentence, table } from "./dom.js";
import { leaves } from "./json.js";

const [PATIENCE_MS, MOST_OPTIONS] = [5000, 4];
const EARLIER_PROMPT = "This reply is to the earlier prompt.";
const settings = byId("request").elements;
let [running, reply] = [null, null];

const band = (confidence) => (confidence >= 0.9 ? "sure" : confidence >= 0.5 ? "unsure" : "doubtful");
const score = (value) => (Math.floor(100 * value + 1e-9) / 100).toFixed(2); // Rounded up, it could contradict its shade.
const tokenView = ({ text, origin, part }) => h("span", { class: `${origin} ${part}`, title: `${origin}, ${part}` }, text);
const fieldName = (pointer) => pointer || "the whole reply";

function say(style, text) {
  fill(byId("status"), text).className = style;
}

function setRunning(controller) {
  running = controller;
  enable(byId("run"), !running);
  enable(byId("stop"), Boolean(running));
}

// Ends and removes the reply, which belongs to a grammar that is no longer shown.
export function clear() {
  running?.abort();
  setRunning(null);
  if (reply) say("faint", "The grammar has changed. Generate again.");
  reply = null;
  draw();
}

export async function generate(constraint, isJson) {
  if (running) return;
  const [controller, start] = [new AbortController(), performance.now()];
  const body = {
    messages: [{ role: "user", content: settings.prompt.value }],
    structured_outputs: constraint,
    max_tokens: settings.budget.valueAsNumber,
    temperature: settings.temperature.valueAsNumber,
    stream: true,
    stream_options: { include_tokens: true },
    ...(settings.shading.value === "confidence" && { field_confidence: true }),
    ...(settings.relaxed.checked && (isJson ? { task_kind: "mixed" } : { tail: "text" })),
  };
  const own = (reply = { tokens: [], isJson });
  let watch;
  const heard = (text) => {
    say("faint", text);
    clearTimeout(watch);
    watch = setTimeout(() => running === controller && say("warning", `Nothing has come for ${PATIENCE_MS / 1000} seconds. The decoder is busy, or hangs.`), PATIENCE_MS);
  };
  setRunning(controller);
  draw();
  heard("Waiting for the decoder…");
  try {
    for await (const { choices: [choice] } of events(await inference("v1/chat/completions", body, controller.signal))) {
      controller.signal.throwIfAborted();
      const tokens = choice.guiderail?.tokens ?? [];
      if (tokens.length > 0) heard("Generating…");
      for (const token of tokens) {
        own.tokens.push(token);
        byId("reply").append(settings.shading.value === "origin" ? tokenView(token) : token.text);
      }
      if (choice.finish_reason) own.details = choice.guiderail;
    }
    controller.signal.throwIfAborted();
    const seconds = ((performance.now() - start) / 1000).toFixed(2);
    say("faint", settings.prompt.value === body.messages[0].content ? `Done in ${seconds} seconds.` : EARLIER_PROMPT);
  } catch (error) {
    if (controller.signal.aborted) return;
    say("bad", sentence(error.message) + (own.tokens.length > 0 ? " The reply is incomplete." : ""));
  } finally {
    clearTimeout(watch);
  }
  setRunning(null);
  draw();
}

function stop() {
  if (!running) return;
  running.abort();
  setRunning(null);
  say("warning", reply.tokens.length > 0 ? "Stopped. The reply is incomplete." : "Stopped before the first token.");
}

function draw() {
  const byOrigin = settings.shading.value === "origin";
  [byId("origin-legend").hidden, byId("confidence-legend").hidden] = [!byOrigin, byOrigin];
  fill(byId("reply"), reply && (byOrigin ? reply.tokens.map(tokenView) : shadedFields(reply)));
  fill(byId("summary"), reply?.details && [!byOrigin && fieldTable(reply.details), summary(reply.details)]);
}

function shadedFields({ tokens, isJson, details }) {
  const textOf = (...parts) => tokens.map(({ text, part }) => (parts.includes(part) ? text : "")).join("");
  const [thought, answer] = [textOf("reasoning"), textOf("core", "tail", "text")];
  const values = isJson ? leaves(answer) : [{ pointer: "", start: 0, end: textOf("core").length }];
  const pieces = [thought && h("div", { class: "faint", title: "The model's reasoning" }, thought)];
  let offset = 0;
  for (const { pointer, start, end } of values) {
    const confidence = details?.confidence?.[pointer];
    if (typeof confidence !== "number") continue;
    const title = `${fieldName(pointer)}: ${score(confidence)}`;
    pieces.push(answer.slice(offset, start), h("mark", { class: band(confidence), title }, answer.slice(start, end)));
    offset = end;
  }
  return [pieces, answer.slice(offset)];
}

// Gives the numbers behind the shades, the most doubtful first.
function fieldTable({ confidence, probabilities }) {
  if (!confidence) return note("faint", "This reply came without confidences. Generate again to get them.");
  const options = (pointer) =>
    Object.entries(probabilities?.[pointer] ?? {})
      .sort(([, one], [, other]) => other - one)
      .slice(0, MOST_OPTIONS)
      .map(([option, probability]) => `${option}\u00a0${probability.toFixed(2)}`);
  const rows = Object.entries(confidence)
    .sort(([, one], [, other]) => one - other)
    .map(([pointer, value]) => [h("code", {}, fieldName(pointer)), h("mark", { class: band(value) }, score(value)), options(pointer).join(", ")]);
  return rows.length > 0 && table(["Field", "Confidence", "Likeliest options"], rows);
}

function summary(details) {
  const closed = details.closed_fields.map(fieldName).join(", ");
  return [
    figures(["sampled", "drafted", "forced"].map((origin) => [details[`${origin}_tokens`], `${origin} tokens`])),
    details.closed_early && note("warning", `The reply ran out of tokens, and was closed early${closed && ` at ${closed}`}. Raise “Most tokens”.`),
    (details.overruled_fields ?? []).map(({ field, keyword }) => note("warning", `The schema's ${keyword} overruled the model at ${fieldName(field)}.`)),
    details.relaxed_violations.map(({ field, keyword }) => note("warning", `${field} breaks its ${keyword}.`)),
  ];
}

// The second click of a double click would start again if the first has failed at once, or the reply is quick.
byId("run").addEventListener("click", (event) => event.detail > 1 && event.preventDefault());
byId("stop").addEventListener("click", stop);
byId("shading").addEventListener("change", draw);
byId("prompt").addEventListener("input", () => reply?.details && say("faint", EARLIER_PROMPT));
