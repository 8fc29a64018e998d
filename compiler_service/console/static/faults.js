// Finds where in a grammar's text the registry's error lies, and says what to do about the commonest ones.

import { sentence } from "./dom.js";
import { locate, repeatedKey } from "./json.js";

const BACKREFERENCE = /\\(?:[1-9]\d*|k<\w+>)|\(\?P=\w+\)/;

export const lineAt = (text, offset) => text.slice(0, offset).split("\n").length;
export const isJson = (text) => /^\s*(\{|true\s*$)/.test(text);

// The `start` and `end` of a line and column, or of a JSON pointer. A pointer into another document has none.
export function rangeOf({ line, column, pointer }, text) {
  if (line) {
    const lines = text.split("\n");
    const before = [...(lines[line - 1] ?? "")].slice(0, column - 1).join("");
    const start = Math.min([...lines.slice(0, line - 1), before].join("\n").length, text.length);
    return { start, end: start + (/^\w+/.exec(text.slice(start))?.[0].length ?? 1) };
  }
  return /^(\/|$)/.test(pointer ?? "none") && isJson(text) ? locate(text, pointer) : undefined;
}

// Returns an error's `message` for a user and, if it has a place, its `range`.
export function faultOf(error, text, schemaType) {
  const range = rangeOf(error, text);
  const reason = range ? error.message.replace(/ \(at (#|line \d).*\)$/s, "") : error.message;
  const keys = !range && /has the key .* twice/s.test(reason) && repeatedKey(text);
  if (keys) {
    return { range: keys[1], message: `The key ${keys[1].lexeme} is already on line ${lineAt(text, keys[0].start)}. Keep one of the two.` };
  }
  if (/has a backreference|bad escape \\k/.test(reason)) {
    const found = schemaType === "REGEX" && [...text.matchAll(new RegExp(`${BACKREFERENCE.source}|\\\\.`, "g"))].find(([one]) => BACKREFERENCE.test(one));
    const message = "A backreference, such as \\1, repeats what a group has matched, and that cannot be enforced. Write the choices out, as in aa|bb.";
    return { range: found ? { start: found.index, end: found.index + found[0].length } : range, message };
  }
  if (range && /names nothing in this schema/.test(reason)) {
    const cure = range.lexeme?.startsWith('"#')
      ? "is not defined in this schema. Correct its spelling, or add the definition."
      : "is not part of this schema, and nothing is fetched. Register it, and refer to it as registry:SUBJECT/VERSION.";
    if (range.role === "leaf") return { range, message: `The target ${range.lexeme} ${cure}` };
  }
  return { range, message: sentence(reason) };
}
