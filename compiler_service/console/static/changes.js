// The two changes that the console can make to the registry, each with what a user should see first.

import { address, diffOf, find, pathOf, registry } from "./api.js";
import { h, note } from "./dom.js";
import { review } from "./review.js";
import { diffLines, versionLink } from "./views.js";

const LABEL = /^(?!latest$)[A-Za-z][\w.-]{0,63}$/;

const versionPath = (subject, selector) => pathOf("subjects", subject, "versions", selector);
const diffView = (diff) => h("pre", { tabindex: 0, role: "group", "aria-label": "Changes" }, diffLines(diff));

// Says in both directions how a grammar stands to a version, whatever the subject's level asks.
function compatibility(content, name, { subject, version }) {
  const direction = async (level, inner, outer) => {
    const { witnesses, messages } = await registry(`compatibility/${versionPath(subject, version)}?verbose=true&level=${level}`, content);
    const word = level.toLowerCase();
    if (witnesses.length > 0) {
      const witness = witnesses[0].document ? h("code", {}, witnesses[0].document) : "the empty text";
      return note("", h("b", { class: "warning" }, `Not ${word} compatible: `), `${inner} accepts `, witness, `, which ${outer} rejects.`);
    }
    if (messages.length > 0) return note("", h("b", { class: "warning" }, "Undecided: "), `${outer} may not accept all that ${inner} does.`);
    return note("", h("b", { class: "good" }, `${level[0]}${word.slice(1)} compatible: `), `${outer} accepts all that ${inner} does.`);
  };
  return Promise.all([direction("BACKWARD", `v${version}`, name), direction("FORWARD", name, `v${version}`)]);
}

// Takes pairs of a selector and the version that it named, and returns a function that tells whether all still do.
function stillNames(subject, ...pairs) {
  const isSame = async ([selector, before]) => {
    const now = await find(versionPath(subject, selector));
    return now?.version === before?.version && now?.guid === before?.guid;
  };
  return async () => (await Promise.all(pairs.map(isSame))).every(Boolean);
}

// `content` has the fields of a registration. `onSaved` is called before the new version's page opens.
export function saveVersion(content, suggested, onSaved) {
  const prepare = async (subject) => {
    const [latest, same, { compatibilityLevel: level }, gate] = await Promise.all([
      find(versionPath(subject, "latest")),
      find(pathOf("subjects", subject), content),
      registry(`${pathOf("config", subject)}?defaultToGlobal=true`),
      registry(`${pathOf("compatibility", "subjects", subject, "versions")}?verbose=true`, content),
    ]);
    if (same) return { findings: note("", "This grammar is already ", versionLink(same), ".") };
    const commit = async () => {
      const { version } = await registry(pathOf("subjects", subject, "versions"), content);
      onSaved();
      location.hash = address("registry", subject, version);
    };
    const plan = { isCurrent: stillNames(subject, ["latest", latest]), commit: gate.is_compatible && commit };
    if (!latest) return { ...plan, findings: note("", "This is a new subject, so there is nothing to compare.") };
    const [{ diff }, directions] = await Promise.all([
      registry(`${versionPath(subject, latest.version)}/diff`, content),
      compatibility(content, "the new version", latest),
    ]);
    const verdict = gate.is_compatible
      ? note("", `The subject's compatibility level, ${level}, allows it. Requests for ${subject}/latest will use it at once.`)
      : note("bad", `The subject's compatibility level, ${level}, refuses it: ${gate.messages.join("; ")}.`);
    return { ...plan, findings: [note("", `It follows v${latest.version}, with these changes:`), diffView(diff), directions, verdict] };
  };
  const suggestions = registry("subjects").catch(() => []); // The dialog says what is wrong.
  review({ title: "Save as a version", field: "Subject", value: suggested, suggestions, action: "Save", prepare });
}

export function moveLabel({ subject, version, guid, schema, schemaType, references }, labels) {
  const prepare = async (label) => {
    if (!LABEL.test(label)) throw new Error("A label is a letter and up to 63 more letters, digits, _, . or -, and is not “latest”.");
    // A permanent delete frees a number for other content.
    const [current, target] = await Promise.all([label, version].map((selector) => find(versionPath(subject, selector))));
    if (target?.guid !== guid) throw new Error(`This v${version} has been deleted since the page showed it.`);
    if (current?.version === version) return { findings: note("", `${label} is already on v${version}.`) };
    const commit = () => registry(pathOf("subjects", subject, "labels", label), { version }, { method: "PUT" });
    const plan = { isCurrent: stillNames(subject, [label, current], [version, target]), commit };
    if (!current) return { ...plan, findings: note("", `${label} is a new label, so there is nothing to compare.`) };
    const [{ diff }, directions] = await Promise.all([
      diffOf(subject, version, current.version),
      compatibility({ schema, schemaType, references }, `v${version}`, current),
    ]);
    const effect = note("", `Requests for ${subject}/${label} will use v${version} at once, on every decoder.`);
    return { ...plan, findings: [note("", `${label} moves from v${current.version} to v${version}:`), diffView(diff), directions, effect] };
  };
  const value = labels.length === 1 ? labels[0] : "production";
  review({ title: `Move a label to ${subject} v${version}`, field: "Label", value, suggestions: labels, action: "Move", prepare });
}
