// Requests to the registry and to the inference API, with the key that the user has typed.

import { byId } from "./dom.js";

const [READ_SECONDS, COMPILE_SECONDS] = [5, 120];
export const INVALID_SUBJECT = 42208;

// Without a signal of its own, a request gives up in time, so that a server that hangs cannot stop a page.
async function send(url, body, { method = body ? "POST" : "GET", signal, seconds = body ? COMPILE_SECONDS : READ_SECONDS }) {
  // A browser resolves such a step, however it is escaped, and would ask for another route.
  if (/\/\.\.?(\/|\?|$)/.test(url)) throw Object.assign(new Error("A browser cannot ask for the name “.” or “..”."), { error_code: INVALID_SUBJECT });
  const key = byId("key").value.trim();
  if (/[^ -~]/.test(key)) throw new Error("An API key has only ASCII characters.");
  const headers = { ...(key && { Authorization: `Bearer ${key}` }), ...(body && { "Content-Type": "application/json" }) };
  const options = { method, headers, body: body && JSON.stringify(body), credentials: "omit" };
  const response = await fetch(url, { ...options, signal: signal ?? AbortSignal.timeout(1000 * seconds) }).catch((error) => {
    const { origin } = new URL(url, location);
    if (signal?.aborted) throw error;
    if (error.name === "TimeoutError") throw new Error(`${origin} has not answered for ${seconds} seconds.`);
    throw new Error(`Cannot reach ${origin}. It may be down${origin === location.origin ? "" : ", or may not allow this page's origin"}.`);
  });
  if (response.ok) return response;
  const reply = await response.json().catch(() => ({}));
  const problem = reply.error ?? reply;
  const message = response.status === 401 ? "This server needs a valid API key." : problem.message;
  throw Object.assign(new Error(), problem, { status: response.status, message: message ?? `Status ${response.status}` });
}

// Joins the steps of a path, or of a page's address.
export const pathOf = (...steps) => steps.map(encodeURIComponent).join("/");
export const address = (...steps) => `#${pathOf(...steps)}`;

export async function registry(path, body, options = {}) {
  return (await send(path, body, options)).json();
}

// Confluent's code for an unknown label is not a 404.
export const isMissing = (error) => error.status === 404 || error.error_code === 42202;

// The same as `registry`, but with null for what does not exist.
export function find(path, body) {
  return registry(path, body).catch((error) => (isMissing(error) ? null : Promise.reject(error)));
}

export function diffOf(subject, number, against) {
  const path = `${pathOf("subjects", subject, "versions", number)}/diff?from=${encodeURIComponent(against)}`;
  return registry(path, undefined, { seconds: COMPILE_SECONDS });
}

let inferenceUrl;

export async function decoderUrl() {
  inferenceUrl ??= (await registry("info")).inference_url;
  if (!inferenceUrl) throw new Error("Start the compiler with --inference-url to use this page.");
  return inferenceUrl.replace(/(\/v1)?\/?$/, "");
}

export async function inference(path, body, signal) {
  return send(`${await decoderUrl()}/${path}`, body, { signal });
}

export async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value, done } = await reader.read();
    if (done) throw new Error("The stream ended before its reply did.");
    const frames = (rest + value).split("\n\n");
    rest = frames.pop();
    for (const frame of frames) {
      if (frame === "data: [DONE]") return;
      const event = JSON.parse(frame.slice("data: ".length));
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
}
