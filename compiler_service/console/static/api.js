// Requests to the registry and to the inference API, with the key that the user has typed.

import { byId } from "./dom.js";

async function send(url, body, signal) {
  const key = byId("key").value.trim();
  const headers = { ...(key && { Authorization: `Bearer ${key}` }), ...(body && { "Content-Type": "application/json" }) };
  const options = { method: body ? "POST" : "GET", headers, body: body && JSON.stringify(body), signal, credentials: "omit" };
  const response = await fetch(url, options).catch((error) => {
    throw signal?.aborted ? error : new Error(`Cannot reach ${url}. It may be down, or may not allow this page's origin.`);
  });
  if (response.ok) return response;
  const reply = await response.json().catch(() => ({}));
  const problem = reply.error ?? reply;
  const message = response.status === 401 ? "This server needs a valid API key." : problem.message;
  throw Object.assign(new Error(), problem, { message: message ?? `Status ${response.status}` });
}

export async function registry(path, body) {
  return (await send(path, body)).json();
}

let inferenceUrl;

export async function inference(path, body, signal) {
  inferenceUrl ??= (await registry("info")).inference_url;
  if (!inferenceUrl) throw new Error("Start the compiler with --inference-url to use this page.");
  return send(`${inferenceUrl.replace(/(\/v1)?\/?$/, "")}/${path}`, body, signal);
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
