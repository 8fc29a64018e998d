// Works on JSON as text. Parsing it would reorder keys that look like numbers, and round large ones.

const LEXEME = /"(?:[^"\\]|\\.)*"|\{\s*\}|\[\s*\]|[{}[\],:]|[^\s{}[\],:"]+/g;

export function indented(text) {
  let depth = 0;
  const line = (change) => `\n${"  ".repeat((depth += change))}`;
  return text.replace(LEXEME, (lexeme) => {
    if (lexeme === "{" || lexeme === "[") return lexeme + line(1);
    if (lexeme === "}" || lexeme === "]") return line(-1) + lexeme;
    return lexeme === "," ? `,${line(0)}` : lexeme === ":" ? ": " : lexeme;
  });
}

// The start and end of the key or value that comes closest to a JSON pointer.
export function locate(text, pointer) {
  const path = [];
  let [best, depth, isKey] = [[0, 1], 0, false];
  for (const { 0: lexeme, index } of text.matchAll(LEXEME)) {
    const isInArray = typeof path.at(-1) === "number";
    if (lexeme === "}" || lexeme === "]") path.pop();
    else if (lexeme === ",") isInArray ? path.push(path.pop() + 1) : (isKey = true);
    else if (lexeme === ":") isKey = false;
    else {
      const isName = isKey && !isInArray && lexeme.startsWith('"');
      if (isName) path[path.length - 1] = JSON.parse(lexeme).replaceAll("~", "~0").replaceAll("/", "~1");
      const here = path.map((step) => `/${step}`).join("");
      const isCloser = path.length > depth || (here === pointer && !"{[".includes(lexeme));
      if (`${pointer}/`.startsWith(`${here}/`) && isCloser) [best, depth] = [[index, index + lexeme.length], path.length];
      if (lexeme === "{" || lexeme === "[") path.push(lexeme === "[" ? 0 : "");
      isKey = lexeme === "{";
    }
  }
  return best;
}
