// The dialog in which a change to the registry is looked at before it is made.

import { registry } from "./api.js";
import { byId, enable, fill, h, isEnabled, note, sentence } from "./dom.js";

const TYPING_PAUSE = 350;
const [dialog, name, confirm] = ["review", "review-name", "review-confirm"].map(byId);
let [change, plan, timer, turns] = [null, null, null, 0];

// `prepare` takes the typed name and gives a plan: its `findings` and, if it can be carried out, `commit` and
// `isCurrent`, which tells whether the registry is still as the findings say.
export function review({ title, field, value, suggestions, action, prepare }) {
  change = { field, prepare };
  fill(byId("review-title"), title);
  fill(byId("review-field"), field);
  fill(byId("review-names"), suggestions.map((one) => h("option", { value: one })));
  fill(confirm, action);
  name.value = value;
  dialog.showModal();
  name.select();
  look();
}

// Withdraws the plan, and returns a function that shows the next one unless something has happened since.
function wait(message) {
  const turn = ++turns;
  const show = (next, ...remarks) => {
    if (turn !== turns) return;
    plan = next;
    fill(byId("review-findings"), next?.findings, remarks);
    enable(confirm, Boolean(next?.commit));
  };
  clearTimeout(timer);
  show(null, note("faint", message));
  return show;
}

async function look(...remarks) {
  if (!name.value.trim()) return wait(`Type a ${change.field.toLowerCase()}.`);
  const show = wait("Comparing…");
  try {
    const [next, { may_write: mayWrite }] = await Promise.all([change.prepare(name.value.trim()), registry("info")]);
    if (mayWrite) show(next, remarks);
    else show({ findings: next.findings }, note("warning", "This key may only read. Give a register key to change the registry."));
  } catch (error) {
    show(null, note("bad", sentence(error.message)));
  }
}

async function carryOut(event) {
  event.preventDefault();
  if (!isEnabled(confirm)) return;
  const [{ findings, isCurrent, commit }, show, turn] = [plan, wait("Changing the registry…"), turns];
  try {
    const isSame = await isCurrent();
    if (turn !== turns) return;
    if (!isSame) return await look(note("warning", "The registry has changed meanwhile, so nothing was done. This is the new comparison."));
    await commit();
    if (turn === turns) dialog.close();
  } catch (error) {
    show({ findings, isCurrent, commit }, note("bad", sentence(error.message)));
  }
}

name.addEventListener("input", () => {
  wait("Comparing…");
  timer = setTimeout(look, TYPING_PAUSE);
});
// An Enter that opened the dialog, and is still held, must not confirm what has yet to be read.
name.addEventListener("keydown", (event) => event.key === "Enter" && event.repeat && event.preventDefault());
dialog.addEventListener("submit", carryOut);
dialog.addEventListener("close", () => dialog.open || wait(""));
byId("review-cancel").addEventListener("click", () => dialog.close());
