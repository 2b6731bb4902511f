// Files that are picked, dropped or pasted, and files that are saved.

import { $, make } from "./dom.js";

const DOWNLOAD_MS = 60_000; // time for the browser to copy a saved file

export function onPick(buttonId, inputId, take) {
  $(buttonId).onclick = () => $(inputId).click();
  $(inputId).onchange = ({ target }) => {
    if (target.files.length) take(target.files[0]);
    target.value = ""; // so that the same file can be picked again
  };
}

export function onDropOrPaste(take) {
  const receive = (event, { files, types }) => {
    // Office programs copy a picture along with their text.
    const textForField =
      event.type === "paste" && types.includes("text/plain") && event.target.matches("input, textarea");
    if (!files.length || textForField) return;
    event.preventDefault();
    take(files[0]);
  };
  addEventListener("paste", (event) => receive(event, event.clipboardData));
  addEventListener("drop", (event) => receive(event, event.dataTransfer));
  addEventListener("dragover", (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    document.body.classList.add("dragging");
  });
  for (const type of ["drop", "dragleave"]) addEventListener(type, () => document.body.classList.remove("dragging"));
}

export function download(blob, name) {
  const href = URL.createObjectURL(blob);
  make("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), DOWNLOAD_MS);
}
