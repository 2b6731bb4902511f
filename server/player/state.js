// The page's one state. Every change goes through `update`, and show.js makes the page show it.

import { $ } from "./dom.js";
import { Ledger } from "./ledger.js";

const EVENT_KEYS = 9;

// The page's World has the rest: the walk that is shown, its prompt, and whether it plays.
export const state = {
  model: null,
  ready: false,
  locked: false,
  closing: false,
  // What Start begins from. While a walk is shown, these are what it began from.
  images: [],
  image: null,
  size: "",
  seed: "",
  draft: null, // what has been typed as the prompt, until the server has taken it
  earlier: [], // walks that can be had back, the latest first
  onCanvas: null, // the walk whose picture the canvas has
  phase: "waiting", // or "playing"
  status: "",
  error: null,
  warnings: [],
  dismissed: [], // notes
  uploaded: null, // the share of a walk file
  shared: null, // {walk, link, copied}, from the last press of Share
  watchers: 0,
  motion: {},
  speed: 1,
  phrases: Array(EVENT_KEYS).fill(""),
  heldEvents: [],
  ledger: new Ledger(), // a new one wipes the figures
};
let show = null;
let willShow = false;

export function onUpdate(callback) {
  show = callback;
}

/** The page is shown once the present event has been dealt with, so it never has a state that is half changed. */
export function update(changes = {}) {
  Object.assign(state, changes);
  if (willShow) return;
  willShow = true;
  queueMicrotask(() => {
    willShow = false;
    show();
  });
}

export function fail(failure) {
  const locked = ["invalid_api_key", "token_expired", "token_revoked", "not_allowed"].includes(failure.code);
  update({ error: locked && failure.keyless ? null : failure, locked: state.locked || locked });
  queueMicrotask(() => {
    if (locked) $("api-key").select();
    $(locked ? "unlock" : "error").scrollIntoView({ block: "nearest" });
  });
}

export function focusStage() {
  $("stage").focus({ preventScroll: true }); // out of any field, so that the keys move the camera
  $("stage").scrollIntoView({ block: "nearest" });
}

export function focusBeginning() {
  queueMicrotask(() => $($("continue").hidden ? "start" : "continue").focus({ preventScroll: true }));
}
