// The grammar's editor: numbered lines, and the registry's verdict, with an error beside its place.

import { registry } from "./api.js";
import { byId, fill, h, note, sentence } from "./dom.js";
import { faultOf, isJson, lineAt, rangeOf } from "./faults.js";
import { widthReport } from "./views.js";

const [TYPING_PAUSE, LONGEST_TYPED] = [350, 80];
const [source, verdict] = [byId("source"), byId("verdict")];
let [timer, checks, unchecked, checkedLength] = [null, 0, null, 0];

// Draws the text again under the text area, a block for each line, with a fault's mark and message in their place.
function drawLines({ range, message } = {}) {
  let offset = 0;
  const lines = source.value.split("\n").map((line) => {
    const [start, end] = range ? [range.start - offset, range.end - offset] : [-1, -1];
    offset += line.length + 1;
    if (start < 0 || start > line.length) return h("div", {}, line);
    const mark = h("mark", {}, line.slice(start, end) || " ");
    return h("div", { class: "faulty" }, line.slice(0, start), mark, line.slice(end), h("span", { id: "callout" }, message));
  });
  fill(byId("marks"), lines);
  source.ariaInvalid = String(Boolean(message));
}

// Scrolls the editor alone, and not the page, so that a line is in its middle.
function reveal(offset) {
  const [editor, line] = [byId("editor"), byId("marks").children[lineAt(source.value, offset) - 1]];
  editor.scrollTop = line.offsetTop - editor.clientHeight / 2;
}

function lineLink(range) {
  if (!range) return null;
  const select = () => {
    source.setSelectionRange(range.start, range.end);
    source.focus({ preventScroll: true });
    reveal(range.start);
  };
  return [h("button", { class: "link", click: select }, `Line ${lineAt(source.value, range.start)}`), " "];
}

function rangeOfPlace(place, text) {
  const [, line, column] = /^line (\d+), column (\d+)/.exec(place) ?? [];
  return rangeOf({ line, column, pointer: place.startsWith("#") ? place.slice(1) : null }, text);
}

async function check(content) {
  const [turn, text] = [checks, content.schema];
  // The view goes to an error in a text that was opened or pasted, but is not pulled away from someone who types.
  const mayScroll = document.activeElement !== source || Math.abs(text.length - checkedLength) > LONGEST_TYPED;
  checkedLength = text.length;
  try {
    const { report, samples } = await registry("check", { ...content, samples: 1 });
    if (turn !== checks) return;
    const isYaml = content.schemaType === "JSON" && !isJson(text);
    fill(
      verdict,
      isYaml && note("warning", "A request takes its schema as JSON. To try this YAML, save it as a version."),
      widthReport(report, (place) => lineLink(rangeOfPlace(place, text))),
      samples.map((one) => note("faint", "A random text: ", h("code", {}, one))),
    );
  } catch (error) {
    if (turn !== checks) return;
    if (![400, 413, 422].includes(error.status)) {
      unchecked = content;
      return fill(verdict, note("warning", `The grammar is not checked. ${sentence(error.message)}`));
    }
    const fault = faultOf(error, text, content.schemaType);
    drawLines(fault);
    fill(verdict, note("bad", lineLink(fault.range), fault.message));
    if (fault.range && mayScroll) reveal(fault.range.start);
  }
}

// Has the editor's `content` checked, after a pause.
export function changed(content) {
  [checks, unchecked] = [checks + 1, null];
  drawLines();
  fill(verdict, content && note("faint", "Checking…"));
  clearTimeout(timer);
  if (content) timer = setTimeout(check, TYPING_PAUSE, content);
}

// Checks again, if the last check failed for a reason outside the grammar.
export function retry() {
  const content = unchecked;
  unchecked = null;
  if (content) check(content);
}

// The message covers the next lines, so it makes way for whoever clicks there. It stays below the editor.
source.addEventListener("click", () => byId("callout")?.remove());
