// Builds elements. Every string becomes a text node, so no schema or reply is ever read as markup.

const SHAPES = new Set(["svg", "path", "line", "text"]);

export const byId = (id) => document.getElementById(id);

export function h(tag, attributes, ...children) {
  const node = SHAPES.has(tag) ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name, value);
    else if (value !== false) node.setAttribute(name, value);
  }
  return fill(node, ...children);
}

export function fill(node, ...children) {
  const fragment = document.createDocumentFragment();
  for (const child of children.flat(Infinity)) if (child) fragment.append(child);
  node.replaceChildren(fragment);
  return node;
}

// Fills a node that is refreshed while it is in use. What is unchanged keeps its selection, and the focus stays on the
// control that has the same id or address.
export function update(node, ...children) {
  const next = fill(node.cloneNode(), children);
  if (next.isEqualNode(node)) return node;
  const focused = node.contains(document.activeElement) && document.activeElement;
  fill(node, [...next.childNodes]);
  if (focused) {
    const twin = [...node.querySelectorAll("a, button, select")].find((one) => one.id === focused.id && one.hash === focused.hash);
    (twin ?? node.closest("main"))?.focus({ preventScroll: true });
  }
  return node;
}

// A button that is switched off in this way keeps the focus, which `disabled` would drop.
export function enable(button, isEnabled) {
  button.ariaDisabled = String(!isEnabled);
}

export const isEnabled = (button) => button.ariaDisabled !== "true";
export const note = (style, ...children) => h("p", { class: style }, children);

// Only none is 0%, and only all is 100%.
export function percent(share) {
  const rounded = Math.round(100 * share);
  return rounded === 0 && share > 0 ? "<1%" : rounded === 100 && share < 1 ? ">99%" : `${rounded}%`;
}

// A message that starts with a name from the API, or with an address, keeps its case.
export const sentence = (text) => text.replace(/^[a-z](?=[a-z]* )/, (letter) => letter.toUpperCase()).replace(/(?<![.?])$/, ".");

export function figures(pairs) {
  return note("figures", pairs.map(([value, name]) => h("span", {}, h("b", {}, String(value)), ` ${name}`)));
}

export function table(headings, rows) {
  const row = (tag, cells) => h("tr", {}, cells.map((cell) => h(tag, {}, cell)));
  return h("table", {}, h("thead", {}, row("th", headings)), h("tbody", {}, rows.map((cells) => row("td", cells))));
}
