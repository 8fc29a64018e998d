// The playground's page. Its address names a version, or nothing for the scratch pad. Each address has its own draft,
// which lasts as long as the tab, so opening one never replaces another's edits.

import { address, find, pathOf, registry } from "./api.js";
import { saveVersion } from "./changes.js";
import { byId, enable, h, isEnabled, note, update } from "./dom.js";
import * as editor from "./editor.js";
import { withRegistryUris } from "./json.js";
import * as reply from "./reply.js";
import { referenceList, sourceOf, versionLink } from "./views.js";

const [source, kind, form] = ["source", "kind", "request"].map(byId);
const SCRATCH = address("playground");
const EXAMPLE = { schema: source.defaultValue, schemaType: "JSON" };
const drafts = new Map(JSON.parse(sessionStorage.getItem("drafts") ?? "[]")); // By address.

// `base` is what the address names: undefined until it has loaded, and null if the registry does not have it.
let [here, wanted, base, references] = [null, null, undefined, []];

// A text area has no carriage returns.
const isEdited = () => source.value !== base?.schema.replace(/\r\n?/g, "\n") || kind.value !== base.schemaType;
const content = () => ({ schema: source.value, schemaType: kind.value, references: kind.value === "JSON" ? references : [] });

export function open(subject, selector = "latest") {
  const next = subject ? address("playground", subject, selector) : SCRATCH;
  if (next === here) return;
  [here, wanted, base] = [next, subject && { subject, version: selector }, subject ? undefined : EXAMPLE];
  load(drafts.get(here) ?? base);
}

export async function refresh() {
  const version = wanted ? await find(pathOf("subjects", wanted.subject, "versions", wanted.version)) : await registry("info");
  return () => {
    editor.retry();
    if (!wanted) return;
    // A label may move, and a draft must keep its base.
    if (version && `${version.version}` !== wanted.version) return location.replace(address("playground", wanted.subject, version.version));
    const isNew = version && version.guid !== base?.guid; // A permanent delete frees a number for other content.
    base = version && { ...version, schema: sourceOf(version) };
    if (isNew && !drafts.has(here)) load(base);
    else describe();
  };
}

function load(grammar) {
  [source.value, kind.value, references] = [grammar?.schema ?? "", grammar?.schemaType ?? "JSON", grammar?.references ?? []];
  source.readOnly = kind.disabled = !grammar;
  byId("editor").scrollTop = 0;
  editor.changed(grammar && content());
  reply.clear();
  describe();
}

function edited() {
  keep(isEdited() && { label: labelOf(wanted), ...content(), references });
  editor.changed(content());
  reply.clear();
  describe();
}

// Stores the draft for an address, or removes it.
function keep(draft, place = here) {
  if (draft) drafts.set(place, draft);
  else drafts.delete(place);
  store("drafts", [...drafts]);
}

function store(name, value) {
  try {
    sessionStorage.setItem(name, JSON.stringify(value));
    removeEventListener("beforeunload", askBeforeLeaving);
  } catch {
    addEventListener("beforeunload", askBeforeLeaving); // It is too large to survive a reload.
  }
}

const askBeforeLeaving = (event) => event.preventDefault();
const labelOf = (version) => (version ? `${version.subject} v${version.version}` : "Scratch pad");

// Shows which grammar this is, and the others that have edits.
function describe() {
  const labels = new Map([[SCRATCH, labelOf(null)], [here, labelOf(wanted)]]);
  for (const [href, { label }] of drafts) labels.set(href, `${label} · edited`);
  const chips = [...labels].sort().map(([href, label]) => h("a", { class: "chip", href, "aria-current": href === here }, label));
  update(byId("drafts"), chips);
  update(
    byId("base"),
    base === undefined && source.readOnly && note("faint", "Nothing has loaded yet."),
    base === null && note("warning", `The registry has no ${labelOf(wanted)}. It may have been deleted.`),
    wanted && base && note("faint", isEdited() ? "This is your edit of " : "This is the registered ", versionLink(base), "."),
    referenceList(content().references),
  );
  byId("discard").hidden = !drafts.has(here);
  enable(byId("save"), !source.readOnly);
}

// An unedited version is asked for by name, as an application would.
function constraint() {
  if (wanted && !isEdited()) return { registry: `${base.subject}/${base.version}` };
  const hasNames = kind.value === "JSON" && references.length > 0;
  return { [kind.value.toLowerCase()]: hasNames ? withRegistryUris(source.value, references) : source.value };
}

function discard() {
  if (!confirm("Discard your edits to this grammar?")) return;
  keep(null);
  load(base);
  source.focus();
}

function save({ target }) {
  const from = here;
  const forget = () => {
    if (from === SCRATCH) return; // It is not the edit of a version, and may go on to become another.
    keep(null, from);
    here = null;
  };
  if (isEnabled(target)) saveVersion(content(), wanted?.subject ?? "", forget);
}

const settings = [...form.elements].filter(({ name }) => name);
const stored = JSON.parse(sessionStorage.getItem("request") ?? "{}");
const property = (control) => (control.type === "checkbox" ? "checked" : "value");
for (const control of settings) {
  control[property(control)] = stored[control.name] ?? control[property(control)];
  control.addEventListener("input", () => store("request", Object.fromEntries(settings.map((one) => [one.name, one[property(one)]]))));
}
form.addEventListener("submit", (event) => {
  event.preventDefault();
  if (!source.readOnly) reply.generate(constraint(), kind.value === "JSON");
});
source.addEventListener("input", edited);
kind.addEventListener("change", edited);
byId("discard").addEventListener("click", discard);
byId("save").addEventListener("click", save);
