// The start image: one of the model's own, or a file that is picked, dropped or pasted.

import { $, make } from "./dom.js";
import { Failure } from "./errors.js";

const MAX_MIB = 64; // the server's limit, checked here to save the upload

const unusable = (message) => new Failure({ code: "invalid_request", param: "image_reference", message });

export class Images {
  #chosen = null;
  #own = null; // the button of the user's file
  #onChoice;
  #onFailure;

  /** `onChoice` gets an address at which the image can be shown. */
  constructor(onChoice, onFailure) {
    this.#onChoice = onChoice;
    this.#onFailure = onFailure;
    $("pick").onclick = () => $("file").click();
    $("file").onchange = ({ target }) => {
      this.#take(target.files[0]);
      target.value = ""; // so that the same file can be picked again
    };
    addEventListener("paste", (event) => this.#receive(event, event.clipboardData));
    addEventListener("drop", (event) => this.#receive(event, event.dataTransfer));
    addEventListener("dragover", (event) => {
      if (!event.dataTransfer.types.includes("Files")) return;
      event.preventDefault();
      document.body.classList.add("dragging");
    });
    for (const type of ["drop", "dragleave"]) addEventListener(type, () => document.body.classList.remove("dragging"));
  }

  offer(files) {
    $("images").hidden = false;
    files.map((file) => this.#addButton(file))[0]?.click();
  }

  /** The file as it is: the server reads more formats than a browser does, and turns photographs upright. */
  dataUrl() {
    return new Promise((resolve, reject) => {
      if (!this.#chosen) throw unusable("none has been chosen; pick, drop or paste one");
      const reader = new FileReader();
      reader.onload = () => resolve(reader.result);
      reader.onerror = () => reject(unusable("the file can no longer be read"));
      reader.readAsDataURL(this.#chosen);
    });
  }

  #receive(event, { files, types }) {
    // Office programs copy a picture along with their text.
    const textForField = event.type === "paste" && types.includes("text/plain") && event.target.matches("input, textarea");
    if (!files.length || textForField) return;
    event.preventDefault();
    this.#take(files[0]);
  }

  #take(file) {
    if (!file) return;
    if ($("images").hidden) return this.#onFailure(unusable("this model does not start from one"));
    if (!file.size) return this.#onFailure(unusable("the file is empty"));
    if (file.size > MAX_MIB * 2 ** 20) return this.#onFailure(unusable(`the file is larger than ${MAX_MIB} MiB`));
    if (this.#own) URL.revokeObjectURL(this.#own.firstChild.src);
    this.#own?.remove();
    this.#own = this.#addButton(file);
    this.#own.click();
  }

  #addButton(file) {
    const image = make("img", { src: URL.createObjectURL(file), alt: file.name, draggable: false });
    const button = make("button", { type: "button", title: file.name }, image);
    button.onclick = () => {
      this.#chosen = file;
      for (const { parentNode } of $("images").querySelectorAll("img")) {
        parentNode.setAttribute("aria-pressed", parentNode === button);
      }
      this.#onChoice(image.src);
    };
    $("pick").before(button);
    return button;
  }
}
