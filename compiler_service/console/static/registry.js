// Subjects, their versions and labels, and the decoders. The address names what is shown.

import { registry } from "./api.js";
import { byId, fill, h, widthReport } from "./dom.js";
import { indented } from "./json.js";
import { load } from "./playground.js";

const MOST_LISTED = 200;
const DIFF_STYLES = { "+": "added", "-": "removed", "@": "faint" };
let subjects = [];
let shown;

const address = (...steps) => ["#registry", ...steps.map(encodeURIComponent)].join("/");

function listSubjects() {
  const wanted = byId("filter").value.toLowerCase();
  const found = subjects.filter((name) => name.toLowerCase().includes(wanted));
  const link = (name) => h("a", { href: address(name), "aria-current": name === shown }, name);
  const more = found.length > MOST_LISTED && h("li", { class: "faint" }, `and ${found.length - MOST_LISTED} more`);
  fill(byId("subjects"), found.slice(0, MOST_LISTED).map((name) => h("li", {}, link(name))), more);
}

async function versionView(subject, selector, against) {
  const path = `subjects/${encodeURIComponent(subject)}`;
  const [numbers, labels, version] = await Promise.all(
    ["versions", "labels", `versions/${encodeURIComponent(selector)}`].map((end) => registry(`${path}/${end}`)),
  );
  const own = `${path}/versions/${version.version}`;
  const [report, decoders] = await Promise.all([registry(`${own}/report`), registry(`${own}/decoders`)]);
  const diff = against && (await registry(`${own}/diff?from=${encodeURIComponent(against)}`)).diff;
  const source = version.schemaType === "JSON" ? indented(version.schema) : version.schema;
  const chip = (number) => {
    const names = Object.keys(labels).filter((name) => labels[name] === number);
    const attributes = { class: "chip", href: address(subject, number), "aria-current": number === version.version };
    return h("a", attributes, [`v${number}`, ...names].join(" · "));
  };
  const others = numbers.filter((number) => number !== version.version);
  const compare = ({ target }) => (location.hash = address(subject, version.version, target.value));
  const choices = others.map((number) => h("option", { value: number, selected: `${number}` === against }, `Changes from v${number}`));
  const tryIt = h("button", { class: "primary", click: () => load(version.schemaType, source) }, "Try it");
  return [
    h("div", { class: "bar" }, h("h2", {}, subject), h("span", { class: "faint" }, version.schemaType), tryIt),
    h("div", { class: "bar" }, numbers.map(chip)),
    widthReport(report),
    h("p", { class: "faint" }, `${decoders.filter((one) => one.holds).length} of ${decoders.length} decoders hold it.`),
    others.length > 0 && h("div", {}, h("select", { "aria-label": "Compare", change: compare }, h("option", { value: "" }, "Source"), choices)),
    h("pre", {}, diff ? diff.map((line) => h("div", { class: DIFF_STYLES[line[0]] ?? false }, line)) : source),
  ];
}

export async function show(subject, selector = "latest", against = "") {
  const here = location.hash;
  subjects = await registry("subjects");
  shown = subject ?? subjects[0];
  listSubjects();
  const empty = h("p", { class: "faint" }, "Nothing is registered. Run: ", h("code", {}, "guiderail schema register NAME FILE"));
  const view = shown ? await versionView(shown, selector, against) : empty;
  if (location.hash === here) fill(byId("version"), view);
}

export async function refresh() {
  if (!shown) await show();
  const decoders = await registry("decoders");
  const state = (one) => h("b", { class: one.in_step ? "good" : "warning" }, one.in_step ? "in step" : "catching up");
  const rows = decoders.map((one) => h("li", {}, state(one), ` ${one.model} `, h("span", { class: "faint" }, one.id)));
  fill(byId("decoders"), rows.length ? rows : h("li", { class: "warning" }, "None is connected."));
}

byId("filter").addEventListener("input", listSubjects);
