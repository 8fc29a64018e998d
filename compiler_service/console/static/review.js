// The dialog in which a change to the registry is looked at before it is made.

import { registry } from "./api.js";
import { byId, enable, fill, h, isEnabled, note, sentence } from "./dom.js";

const TYPING_PAUSE = 350;
const [dialog, name, confirm, cancel] = ["review", "review-name", "review-confirm", "review-cancel"].map(byId);
let [change, plan, timer, turns, isWriting] = [null, null, null, 0, false];

// `prepare` takes the typed name and gives a plan: its `findings` and, if it can be carried out, `commit` and
// `isCurrent`, which tells whether the registry is still as the findings say. `suggestions` may be a promise: the dialog
// opens at once, so that the page cannot change between the click and the review.
export async function review({ title, field, value, suggestions, action, prepare }) {
  const own = (change = { field, prepare });
  fill(byId("review-title"), title);
  fill(byId("review-field"), field);
  fill(byId("review-names"));
  fill(confirm, action);
  name.value = value;
  dialog.showModal();
  name.select();
  look();
  const names = await suggestions;
  if (own === change) fill(byId("review-names"), names.map((one) => h("option", { value: one })));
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

// A change that has been sent cannot be called back, so the dialog stays as it is until the registry has answered.
function setWriting(value) {
  isWriting = name.readOnly = value;
  enable(cancel, !value);
}

async function carryOut(event) {
  event.preventDefault();
  if (!isEnabled(confirm)) return;
  const [approved, show, turn] = [plan, wait("Changing the registry…"), turns];
  try {
    const isSame = await approved.isCurrent();
    if (turn !== turns) return;
    if (!isSame) return await look(note("warning", "The registry has changed meanwhile, so nothing was done. This is the new comparison."));
    setWriting(true);
    await approved.commit().finally(() => setWriting(false));
    dialog.close();
  } catch (error) {
    show(approved, note("bad", sentence(error.message)));
  }
}

name.addEventListener("input", () => {
  wait("Comparing…");
  timer = setTimeout(look, TYPING_PAUSE);
});
// An Enter that opened the dialog, and is still held, must not confirm what has yet to be read.
name.addEventListener("keydown", (event) => event.key === "Enter" && event.repeat && event.preventDefault());
dialog.addEventListener("submit", carryOut);
dialog.addEventListener("close", () => dialog.open || (isWriting ? dialog.showModal() : wait("")));
cancel.addEventListener("click", () => isEnabled(cancel) && dialog.close());
