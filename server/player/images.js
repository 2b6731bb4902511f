// The start image: one of the model's own, or the user's file.

import { $, make } from "./dom.js";
import { unusableImage } from "./errors.js";

const MAX_MIB = 64; // the server's limit, checked here to save the upload
const FORMATS = "JPEG, PNG, WebP, AVIF, HEIC, TIFF, BMP, GIF or PNM";
// How the files that the server reads begin. Every browser shows those of the first kind.
const COMMON = /^(\xff\xd8\xff|\x89PNG|RIFF....WEBP|GIF8|BM)/s;
const RARE = /^(....ftyp(hei[cxms]|hev[cxms]|m[is]f1|avi[fs])|II[*+]\0|MM\0[*+]|P[1-6f]\s)/s;

/** The file as an <img>, or null if only the server can read it. Throws if the server cannot either. */
async function pictureOf(file) {
  if (!file.size) throw unusableImage("the file is empty");
  if (file.size > MAX_MIB * 2 ** 20) throw unusableImage(`the file is larger than ${MAX_MIB} MiB`);
  const first = String.fromCharCode(...new Uint8Array(await file.slice(0, 12).arrayBuffer()));
  if (!COMMON.test(first) && !RARE.test(first)) throw unusableImage(`not a ${FORMATS} image`);
  const image = make("img", { src: URL.createObjectURL(file), alt: file.name, draggable: false });
  await new Promise((resolve) => (image.onload = image.onerror = resolve));
  if (image.naturalWidth) return image;
  URL.revokeObjectURL(image.src);
  if (COMMON.test(first)) throw unusableImage("the file is damaged");
  return null;
}

export class Images {
  chosen = null; // {file, picture, own}. The file goes up as it is: the server turns photographs upright.
  #own = null; // the button of the user's file
  #onChoice;

  constructor(onChoice) {
    this.#onChoice = onChoice;
  }

  async offer(files) {
    $("images").hidden = false;
    const pictures = await Promise.all(files.map(pictureOf));
    files.map((file, index) => this.#addButton({ file, picture: pictures[index], own: false }))[0]?.click();
  }

  /** A file that is refused changes nothing. */
  async take(file) {
    if ($("images").hidden) throw unusableImage("this model does not start from one");
    const picture = await pictureOf(file);
    URL.revokeObjectURL(this.#own?.firstChild.src);
    this.#own?.remove();
    this.#own = this.#addButton({ file, picture, own: true });
    this.#own.click();
  }

  #addButton(choice) {
    const { name } = choice.file;
    const button = make("button", { type: "button", title: name }, choice.picture ?? make("span", {}, `✓ ${name}`));
    button.onclick = () => {
      this.chosen = choice;
      for (const other of $("images").querySelectorAll("[title]")) other.setAttribute("aria-pressed", other === button);
      this.#onChoice(choice);
    };
    $("pick").before(button);
    return button;
  }
}
