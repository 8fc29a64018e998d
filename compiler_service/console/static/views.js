// The views of a grammar that several pages share.

import { address } from "./api.js";
import { figures, h, note, percent } from "./dom.js";
import { indented } from "./json.js";

const DIFF_STYLES = { "+": "added", "-": "removed", "@": "faint" };

export const sourceOf = ({ schemaType, schema }) => (schemaType === "JSON" ? indented(schema) : schema);

export function versionLink({ subject, version }) {
  return h("a", { class: "link", href: address("registry", subject, version) }, `${subject} v${version}`);
}

export function referenceList(references = []) {
  return references.map((one) => note("reference", h("code", {}, one.name), " refers to ", versionLink(one)));
}

// `linkTo` gives a link to a place's line, if there is an editor.
export function widthReport(report, linkTo = () => null) {
  const findings = (list, style) => list.map(({ place, message }) => note(style, linkTo(place), h("code", {}, place), `: ${message}`));
  return [
    figures([
      [report.states.toLocaleString(), "automaton states"],
      [report.snapshot_bytes.toLocaleString(), "bytes"],
      [`${Math.round(1000 * report.compile_seconds)} ms`, "to compile"],
      [percent(report.forced_share), "of a text is forced"],
    ]),
    findings(report.warnings, "warning"),
    findings(report.wide, "faint"),
  ];
}

// The first two lines of a diff only name its sides.
export function diffLines(diff) {
  if (diff.length === 0) return h("div", { class: "faint" }, "No line differs.");
  return diff.map((line, index) => h("div", { class: index < 2 ? "faint" : (DIFF_STYLES[line[0]] ?? false) }, line));
}
