// The registry's page: subjects, their versions and labels, and the decoders. The address names what is shown.

import { INVALID_SUBJECT, address, diffOf, isMissing, pathOf, registry } from "./api.js";
import { moveLabel } from "./changes.js";
import { byId, h, note, sentence, update } from "./dom.js";
import { diffLines, referenceList, sourceOf, widthReport } from "./views.js";

const MOST_LISTED = 200;
const seenDecoders = new Map(); // The registry forgets one that hangs or ends, which a user should not have to notice.
let [wanted, subjects, shown, costly] = [{}, null, null, {}];

export function open(subject, selector = "latest", against = "") {
  wanted = { subject, selector, against };
  if (shown?.version.subject !== subject) showInstead(note("faint", "Nothing has loaded yet."));
  else byId("version").ariaBusy = "true";
  if (subjects) listSubjects();
}

export async function refresh() {
  const asked = wanted;
  const [names, decoders, found] = await Promise.all([
    registry("subjects"),
    registry("decoders"),
    asked.subject && fetchVersion(asked).catch((error) => (isMissing(error) || error.error_code === INVALID_SUBJECT ? { error } : fail(error, asked))),
  ]);
  return () => {
    subjects = names;
    listSubjects();
    listDecoders(decoders);
    if (found?.error) showInstead(h("h2", {}, asked.subject), note("warning", sentence(found.error.message), isMissing(found.error) && " It may have been deleted."));
    else if (found) showVersion(found);
    // With the subject in the address, one that is added later cannot take its place.
    else if (names.length > 0) location.replace(address("registry", names[0]));
    else showInstead(note("faint", "Nothing is registered. Save a grammar from the playground, or run ", h("code", {}, "guiderail schema register NAME FILE")));
  };
}

// What was fetched for this address may stay, as stale. What was fetched for another may not.
function fail(error, asked) {
  if (asked === wanted && shown?.asked !== asked) showInstead(note("faint", "Nothing has loaded yet."));
  throw error;
}

async function fetchVersion(asked) {
  const get = (...steps) => registry(pathOf("subjects", asked.subject, ...steps));
  const [numbers, labels, version, other] = await Promise.all([
    get("versions"),
    get("labels"),
    get("versions", asked.selector),
    asked.against && get("versions", asked.against),
  ]);
  // A report and a diff depend only on content, and a diff takes a compile worker.
  const key = JSON.stringify([asked.subject, version.version, version.guid, other.version, other.guid]);
  let own = costly;
  if (own.key !== key) {
    const changes = other && diffOf(asked.subject, version.version, other.version);
    const [report, { diff }] = await Promise.all([get("versions", version.version, "report"), changes]);
    costly = own = { key, report, diff };
  }
  return { ...own, asked, numbers, labels, version, other, holders: await get("versions", version.version, "decoders") };
}

function showInstead(...children) {
  const hadFocus = byId("version").contains(document.activeElement);
  [shown, byId("version").hidden] = [null, true];
  update(byId("no-version"), children).hidden = false;
  if (hadFocus) byId("registry").focus({ preventScroll: true });
}

function showVersion(found) {
  const { numbers, labels, version, other, report, diff, holders } = (shown = found);
  const { subject, version: own } = version;
  const chip = (number) => {
    const names = Object.keys(labels).filter((name) => labels[name] === number);
    const attributes = { class: "chip", href: address("registry", subject, number), "aria-current": number === own };
    return h("a", attributes, [`v${number}`, ...names].join(" · "));
  };
  const choices = numbers
    .filter((number) => number !== own)
    .map((number) => h("option", { value: number, selected: number === other.version }, `Changes from v${number}`));
  update(byId("title"), h("h2", {}, subject), h("span", { class: "faint" }, `v${own} · ${version.schemaType}`));
  update(byId("versions"), numbers.map(chip));
  update(byId("facts"), widthReport(report), referenceList(version.references), holding(holders));
  update(byId("comparison"), choices.length > 0 && h("select", { "aria-label": "Compare" }, h("option", { value: "" }, "Source"), choices));
  update(byId("text"), diff ? diffLines(diff) : sourceOf(version));
  byId("try").href = address("playground", subject, own);
  [byId("no-version").hidden, byId("version").hidden, byId("version").ariaBusy] = [true, false, null];
}

function holding(decoders) {
  const names = (holds) => decoders.filter((one) => one.holds === holds).map(({ id }) => id);
  const [having, lacking] = [names(true), names(false)];
  if (decoders.length === 0) return note("warning", "No decoder is connected.");
  return [
    note("faint", `${having.length} of ${decoders.length} connected decoders hold it${having.length > 0 ? ": " : ""}${having.join(", ")}.`),
    lacking.length > 0 && note("warning", `Not yet on ${lacking.join(", ")}. A decoder fetches what it lacks on first use.`),
  ];
}

function listSubjects() {
  const text = byId("filter").value;
  const found = (subjects ?? []).filter((name) => name.toLowerCase().includes(text.toLowerCase()));
  const link = (name) => h("li", {}, h("a", { href: address("registry", name), "aria-current": name === wanted.subject }, name));
  const remark =
    found.length > MOST_LISTED ? `and ${found.length - MOST_LISTED} more` : found.length === 0 && (text ? `No subject matches “${text}”.` : "There are none.");
  update(byId("subjects"), found.slice(0, MOST_LISTED).map(link), remark && h("li", { class: "faint" }, remark));
}

function listDecoders(connected) {
  const now = new Date();
  for (const decoder of connected) seenDecoders.set(decoder.id, { ...decoder, seen: now });
  const row = ({ id, model, seen, in_step: isInStep }) => {
    const [style, state, meaning] =
      seen !== now
        ? ["bad", "gone", `It has stopped or hangs. Last seen at ${seen.toLocaleTimeString()}.`]
        : isInStep
          ? ["good", "in step", "It has heard of every change."]
          : ["warning", "behind", "It has yet to confirm a change."];
    return h("li", {}, h("b", { class: style }, state), ` ${id}`, note("faint", `It serves ${model}. ${meaning}`));
  };
  update(byId("decoders"), seenDecoders.size > 0 ? [...seenDecoders.values()].map(row) : h("li", { class: "warning" }, "None is connected."));
}

byId("filter").addEventListener("input", listSubjects);
byId("label").addEventListener("click", () => moveLabel(shown.version, Object.keys(shown.labels)));
byId("comparison").addEventListener("change", ({ target }) => {
  location.hash = address("registry", shown.version.subject, shown.version.version, target.value);
});
