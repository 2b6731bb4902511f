// What the stage shows: the start image or the world, the status, messages, and the sticks.

import { $, make, say, write } from "./dom.js";

export function setShape(width, height) {
  document.documentElement.style.setProperty("--shape", width / height);
}

export function showStatus(state, words) {
  document.body.dataset.state = state;
  write($("status"), words);
}

export function showNotes(notes) {
  $("notes").replaceChildren(...notes.map((note) => make("li", {}, note)));
  $("notes").hidden = !notes.length;
}

/** A still picture in place of the world, or with no `address`, only words. */
export function showStill(address, words = "") {
  $("preview").hidden = !address;
  if (address) $("preview").src = address;
  $("world").hidden = true;
  say($("caption"), words);
}

export function showWorld() {
  $("preview").hidden = true;
  $("world").hidden = false;
}

/** The sticks follow the camera's motion, whatever it comes from. */
export function showMotion({ forward, right, yaw, pitch }, speed) {
  for (const [id, across, up] of [
    ["move", right / speed, forward / speed],
    ["look", yaw, pitch],
  ]) {
    $(id).style.setProperty("--across", across);
    $(id).style.setProperty("--up", up);
    $(id).classList.toggle("held", Boolean(across || up));
  }
}

export function focusStage() {
  $("stage").focus({ preventScroll: true }); // out of any field, so that the keys move the camera
  $("stage").scrollIntoView({ block: "nearest" });
}

$("full-screen").hidden = !document.fullscreenEnabled;
$("full-screen").onclick = () => {
  if (document.fullscreenElement) document.exitFullscreen();
  else $("stage").requestFullscreen();
  focusStage();
};
