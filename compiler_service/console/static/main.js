// Shows the page that the address names, keeps it fresh, and says what went wrong.

import { byId, fill } from "./dom.js";
import * as metrics from "./metrics.js";
import * as playground from "./playground.js";
import * as registry from "./registry.js";

const PAGES = new Map(Object.entries({ registry, playground, metrics }));
const REFRESH_MS = 2000;
let [page, isShown] = [registry, false];

async function update() {
  const [name, ...steps] = location.hash.slice(1).split("/");
  const id = PAGES.has(name) ? name : "registry";
  page = PAGES.get(id);
  for (const main of document.querySelectorAll("main")) main.hidden = main.id !== id;
  for (const link of document.querySelectorAll("nav a")) link.ariaCurrent = link.hash === `#${id}` ? "page" : null;
  let problem = "";
  try {
    if (!isShown) await page.show?.(...steps.map(decodeURIComponent));
    isShown = true;
    await page.refresh?.();
  } catch (error) {
    problem = error.message;
  }
  fill(byId("problem"), problem).hidden = !problem;
}

function navigate() {
  isShown = false;
  return update();
}

// The key lasts as long as the tab.
byId("key").value = sessionStorage.getItem("key") ?? "";
byId("key").addEventListener("change", ({ target }) => {
  sessionStorage.setItem("key", target.value);
  navigate();
});
addEventListener("hashchange", navigate);
for (await navigate(); ; await update()) await new Promise((resume) => setTimeout(resume, REFRESH_MS));
