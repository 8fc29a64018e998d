// Shows the page that the address names, keeps it fresh, and says when it is not.
//
// A page's `open` takes the steps of its address, and drops whatever belongs to another. Its `refresh` fetches, and
// returns a function that draws. That is called only if the address is still the same, so a late answer never shows.

import { byId, sentence, update } from "./dom.js";
import * as metrics from "./metrics.js";
import * as playground from "./playground.js";
import * as registry from "./registry.js";

const PAGES = new Map(Object.entries({ registry, playground, metrics }));
const REFRESH_MS = 2000;
const freshAt = new Map();
let [page, visits, timer] = ["registry", 0, null];

async function refresh() {
  const visit = visits;
  let problem = "";
  try {
    // Only the charts would miss what happens while the tab is out of sight.
    if (document.hidden && page !== "metrics" && freshAt.has(page)) return;
    const draw = await PAGES.get(page).refresh();
    if (visit !== visits) return;
    draw();
    freshAt.set(page, new Date());
  } catch (error) {
    if (visit !== visits) return;
    const since = freshAt.get(page)?.toLocaleTimeString();
    problem = sentence(error.message) + (since ? ` This page is stale: it was last updated at ${since}.` : "");
  }
  showProblem(problem);
  timer = setTimeout(refresh, REFRESH_MS);
}

function showProblem(text) {
  update(byId("problem"), text).hidden = !text;
  byId(page).classList.toggle("stale", Boolean(text));
}

function restart() {
  visits += 1;
  clearTimeout(timer);
  refresh();
}

function decoded(step) {
  try {
    return decodeURIComponent(step);
  } catch {
    return step;
  }
}

function navigate() {
  const [name, ...steps] = location.hash.slice(1).split("/");
  const [before, hadFocus] = [page, byId(page).contains(document.activeElement) || byId("review").open];
  page = PAGES.has(name) ? name : "registry";
  byId("review").close();
  for (const main of document.querySelectorAll("main")) main.hidden = main.id !== page;
  for (const link of document.querySelectorAll("nav a")) {
    link.ariaCurrent = link.hash.startsWith(`#${page}`) ? "page" : null;
    if (link.ariaCurrent && name === page) link.hash = location.hash; // Each link leads back to where its page was left.
  }
  if (page !== before) showProblem("");
  if (page !== before && hadFocus) byId(page).focus({ preventScroll: true });
  PAGES.get(page).open(...steps.map(decoded));
  restart();
}

// The key lasts as long as the tab.
byId("key").value = sessionStorage.getItem("key") ?? "";
byId("key").addEventListener("change", ({ target }) => {
  sessionStorage.setItem("key", target.value);
  restart();
});
addEventListener("hashchange", navigate);
document.addEventListener("visibilitychange", restart);
navigate();
