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
  node.replaceChildren();
  for (const child of children.flat(Infinity)) if (child) node.append(child);
  return node;
}

export function figures(pairs) {
  return h("p", { class: "figures" }, pairs.map(([value, name]) => h("span", {}, h("b", {}, String(value)), ` ${name}`)));
}

export function widthReport(report) {
  const findings = (list, style) =>
    list.map(({ place, message }) => h("li", { class: style }, h("code", {}, place), `: ${message}`));
  return [
    figures([
      [report.states.toLocaleString(), "states"],
      [report.snapshot_bytes.toLocaleString(), "bytes"],
      [`${Math.round(1000 * report.compile_seconds)} ms`, "to compile"],
      [`${Math.round(100 * report.forced_share)}%`, "forced"],
    ]),
    h("ul", {}, findings(report.warnings, "warning"), findings(report.wide, "faint")),
  ];
}
