// Edit a grammar, see where it is wrong, and watch a reply arrive token by token.

import { events, inference, registry } from "./api.js";
import { byId, figures, fill, h, widthReport } from "./dom.js";
import { locate } from "./json.js";

const TYPING_PAUSE = 350;
const ONLY_JSON = "A request takes its schema as JSON. Register this YAML, and open it from the registry.";
const [source, kind] = [byId("source"), byId("kind")];
let [timer, running, checks] = [null, null, 0];

function rangeOf(error, text) {
  if (error.line) {
    const lines = text.split("\n");
    const before = [...(lines[error.line - 1] ?? "")].slice(0, error.column - 1).join("");
    const start = Math.min([...lines.slice(0, error.line - 1), before].join("\n").length, text.length);
    return [start, start + (/^\w+/.exec(text.slice(start))?.[0].length ?? 1)];
  }
  return error.pointer != null && /^\s*\{/.test(text) ? locate(text, error.pointer) : [];
}

function mark(start, end) {
  const text = `${source.value} \n`;
  const parts = start === undefined ? text : [text.slice(0, start), h("mark", {}, text.slice(start, end)), text.slice(end)];
  fill(byId("marks"), parts);
}

export async function show() {
  const [text, turn] = [source.value, ++checks];
  mark();
  try {
    const { report, samples } = await registry("check", { schema: text, schemaType: kind.value, samples: 1 });
    if (kind.value === "JSON" && !/^\s*(\{|true)/.test(text)) throw new Error(ONLY_JSON);
    const sample = samples.map((one) => h("p", { class: "faint" }, "A random text: ", h("code", {}, one)));
    if (turn === checks) fill(byId("verdict"), widthReport(report), sample);
  } catch (error) {
    if (turn !== checks) return;
    fill(byId("verdict"), h("p", { class: "bad" }, error.message));
    mark(...rangeOf(error, text));
  }
}

export function load(schemaType, text) {
  [kind.value, source.value, location.hash] = [schemaType, text, "#playground"];
}

function edited() {
  checks += 1;
  mark();
  clearTimeout(timer);
  timer = setTimeout(show, TYPING_PAUSE);
}

function summary(details, seconds) {
  const counts = ["sampled", "forced", "drafted"].map((origin) => [details[`${origin}_tokens`], origin]);
  const closed = `The budget closed the reply early. ${details.closed_fields.join(", ")}`;
  return [
    figures([...counts, [seconds.toFixed(2), "seconds"]]),
    details.closed_early && h("p", { class: "warning" }, closed),
    (details.overruled_fields ?? []).map(({ field, keyword }) =>
      h("p", { class: "warning" }, `The schema's ${keyword} overruled the model at ${field || "the whole value"}.`),
    ),
    details.relaxed_violations.map((one) => h("p", { class: "warning" }, `${one.field} breaks its ${one.keyword}.`)),
  ];
}

async function generate() {
  if (running) return running.abort();
  running = new AbortController();
  const [reply, start] = [fill(byId("reply")), performance.now()];
  const relaxation = kind.value === "JSON" ? { task_kind: "mixed" } : { tail: "text" };
  const body = {
    messages: [{ role: "user", content: byId("prompt").value }],
    structured_outputs: { [kind.value.toLowerCase()]: source.value },
    max_tokens: byId("budget").valueAsNumber,
    temperature: byId("temperature").valueAsNumber,
    stream: true,
    stream_options: { include_tokens: true },
    ...(byId("relaxed").checked && relaxation),
  };
  fill(byId("summary"));
  fill(byId("run"), "Stop");
  try {
    for await (const { choices: [choice] } of events(await inference("v1/chat/completions", body, running.signal))) {
      for (const { text, origin, part } of choice.guiderail?.tokens ?? []) {
        reply.append(h("span", { class: `${origin} ${part}`, title: `${origin}, ${part}` }, text));
      }
      if (choice.finish_reason) fill(byId("summary"), summary(choice.guiderail, (performance.now() - start) / 1000));
    }
  } catch (error) {
    if (!running.signal.aborted) fill(byId("summary"), h("p", { class: "bad" }, error.message));
  }
  running = null;
  fill(byId("run"), "Generate");
}

source.addEventListener("input", edited);
kind.addEventListener("change", edited);
byId("run").addEventListener("click", generate);
