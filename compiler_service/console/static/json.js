// Works on JSON as text. Parsing it would reorder keys that look like numbers, and round large ones.

const LEXEME = /"(?:[^"\\]|\\.)*"|\{\s*\}|\[\s*\]|[{}[\],:]|[^\s{}[\],:"]+/g;
const DATA_KEYWORDS = new Set(["const", "enum", "default", "examples"]);
const NAMED_SCHEMAS = new Set(["properties", "patternProperties", "dependencies", "dependentSchemas", "definitions", "$defs"]);

export function indented(text) {
  let depth = 0;
  const line = (change) => `\n${"  ".repeat((depth += change))}`;
  return text.replace(LEXEME, (lexeme) => {
    if (lexeme === "{" || lexeme === "[") return lexeme + line(1);
    if (lexeme === "}" || lexeme === "]") return line(-1) + lexeme;
    return lexeme === "," ? `,${line(0)}` : lexeme === ":" ? ": " : lexeme;
  });
}

// Yields each key, leaf value and opening bracket, with its place in the text and its JSON pointer.
function* walk(text) {
  const frames = [];
  let expectsKey = false;
  for (const { 0: lexeme, index: start } of text.matchAll(LEXEME)) {
    const frame = frames.at(-1);
    if (lexeme === "}" || lexeme === "]") frames.pop();
    else if (lexeme === "," && frame?.keys) expectsKey = true;
    else if (lexeme === "," && frame) frame.step += 1;
    else if (lexeme !== "," && lexeme !== ":") {
      const isKey = expectsKey && lexeme.startsWith('"');
      if (isKey) frame.step = stringOf(lexeme).replaceAll("~", "~0").replaceAll("/", "~1");
      const [pointer, opens] = [frame ? `${frame.pointer}/${frame.step}` : "", lexeme === "{" || lexeme === "["];
      const role = isKey ? "key" : opens ? "opening" : "leaf";
      yield { role, pointer, lexeme, start, end: start + lexeme.length, isRepeat: isKey && frame.keys.has(frame.step) };
      if (isKey) frame.keys.add(frame.step);
      if (opens) frames.push({ pointer, step: 0, keys: lexeme === "{" && new Set() });
      expectsKey = lexeme === "{";
    }
    if (!frames.at(-1)?.keys) expectsKey = false;
  }
}

function stringOf(lexeme) {
  try {
    return JSON.parse(lexeme);
  } catch {
    return lexeme;
  }
}

export const leaves = (text) => [...walk(text)].filter(({ role }) => role === "leaf");

// The key or value that comes closest to a JSON pointer.
export function locate(text, pointer) {
  let best;
  for (const here of walk(text)) {
    const isCloser = !best || here.pointer.length > best.pointer.length || (here.pointer === pointer && here.role === "leaf");
    if (isCloser && `${pointer}/`.startsWith(`${here.pointer}/`)) best = here;
  }
  return best;
}

// The first key that an object has twice, in both its places.
export function repeatedKey(text) {
  const keys = [...walk(text)].filter(({ role }) => role === "key");
  const second = keys.find(({ isRepeat }) => isRepeat);
  return second && [keys.findLast((one) => one.pointer === second.pointer && one.start < second.start), second];
}

// Writes each `$ref` to a named reference as a `registry:` URI, which is the only form that a request can hold.
export function withRegistryUris(text, references) {
  const values = leaves(text).filter(({ lexeme }) => lexeme.startsWith('"'));
  const id = values.find(({ pointer }) => pointer === "/$id" || pointer === "/id");
  const absolute = (uri, base = "https://schema.invalid/") => URL.parse(uri, base)?.href ?? uri;
  const resolved = (uri) => absolute(uri, id && absolute(stringOf(id.lexeme)));
  const targets = new Map(references.map((one) => [resolved(one.name), `registry:${one.subject}/${one.version}`]));
  for (const { lexeme, start, end } of values.filter(({ pointer }) => isReference(pointer)).reverse()) {
    const [name, ...fragment] = stringOf(lexeme).split("#");
    const target = name && targets.get(resolved(name));
    if (target) text = text.slice(0, start) + JSON.stringify([target, ...fragment].join("#")) + text.slice(end);
  }
  return text;
}

// Whether a pointer leads to the keyword `$ref`, and not to data or a property of that name.
function isReference(pointer) {
  const steps = pointer.split("/");
  while (steps.length > 1) {
    const step = steps.shift();
    if (DATA_KEYWORDS.has(step)) return false;
    if (NAMED_SCHEMAS.has(step)) steps.shift();
  }
  return steps[0] === "$ref";
}
