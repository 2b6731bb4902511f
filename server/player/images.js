// Start images. A file that the server would refuse is refused here, as it is picked.

import { make } from "./dom.js";
import { unusableImage } from "./errors.js";

// The server's limits.
const MAX_MIB = 64;
const MAX_MEGAPIXELS = 120;
const MAX_SIDE = 65_535;
const FORMATS = "JPEG, PNG, WebP, AVIF, HEIC, TIFF, BMP, GIF or PNM";
// How the files that the server reads begin. Every browser shows those of the first kind.
const COMMON = /^(\xff\xd8\xff|\x89PNG|RIFF....WEBP|GIF8|BM)/s;
const IN_BOXES = /^....ftyp(hei[cxms]|hev[cxms]|m[is]f1|avi[fs])/s;
const RARE = /^(II[*+]\0|MM\0[*+]|P[1-6f]\s)/s;
const JPEG_END = new Uint8Array([0xff, 0xd9]);

const damaged = () => unusableImage("the file is damaged or cut short");

async function letters(blob) {
  return Array.from(new Uint8Array(await blob.arrayBuffer()), (byte) => String.fromCharCode(byte)).join("");
}

/**
 * Returns `{file, key, picture, own}`, where `picture` is an <img>, or null if only the server can read the file. The
 * file goes up as it is: the server turns photographs upright.
 */
export async function readImage(file, own) {
  if (!file.size) throw unusableImage("the file is empty");
  if (file.size > MAX_MIB * 2 ** 20) throw unusableImage(`the file is larger than ${MAX_MIB} MiB`);
  const first = await letters(file.slice(0, 12));
  if (![COMMON, IN_BOXES, RARE].some((kind) => kind.test(first))) throw unusableImage(`not a ${FORMATS} image`);
  if (IN_BOXES.test(first) && !(await hasWholeBoxes(file))) throw damaged();
  const picture = await pictureOf(file);
  if (!picture && COMMON.test(first)) throw damaged();
  return { file, key: `${file.name}, ${file.size} bytes`, picture, own };
}

async function pictureOf(file) {
  const image = make("img", { src: URL.createObjectURL(file), alt: file.name, draggable: false });
  await new Promise((resolve) => (image.onload = image.onerror = resolve));
  const { naturalWidth: width, naturalHeight: height } = image;
  let failure = null;
  if (width * height > MAX_MEGAPIXELS * 1e6 || Math.max(width, height) > MAX_SIDE) {
    const limits = `${MAX_MEGAPIXELS} megapixels, and ${MAX_SIDE.toLocaleString("en")} on a side`;
    failure = unusableImage(`is too large: it has ${width}×${height} pixels, and the limit is ${limits}`);
  } else if (width && !(await decodesWhole(file))) {
    failure = damaged();
  }
  if (width && !failure) return image;
  URL.revokeObjectURL(image.src);
  if (failure) throw failure;
  return null;
}

/** An <img> shows as much of a half-downloaded file as there is, but Chromium makes no bitmap of it. */
async function decodesWhole(file) {
  const bitmap = await createImageBitmap(file).catch(() => null);
  bitmap?.close();
  return bitmap !== null || lacksOnlyItsEnd(file);
}

/** Some cameras leave out a JPEG's end marker. Given one, a decoder paints whatever else is missing mid grey. */
async function lacksOnlyItsEnd(file) {
  const head = await letters(file.slice(0, 2 ** 18));
  const isProgressive = head.includes("\xff\xc2\x00\x11\x08"); // which is blurred instead
  if (!head.startsWith("\xff\xd8") || isProgressive) return false;
  const bitmap = await createImageBitmap(new Blob([file, JPEG_END])).catch(() => null);
  if (!bitmap) return false;
  const context = make("canvas", { width: 1, height: 1 }).getContext("2d", { willReadFrequently: true });
  const isGrey = (x, y) => {
    context.drawImage(bitmap, -x, -y);
    return context.getImageData(0, 0, 1, 1).data.slice(0, 3).every((level) => level === 128);
  };
  // The browser has turned it upright, so its last rows may lie on any side.
  const whole = !isGrey(0, 0) && !isGrey(bitmap.width - 1, bitmap.height - 1);
  bitmap.close();
  return whole;
}

/** HEIC and AVIF files are a few boxes, each of which begins with its length and its name. */
async function hasWholeBoxes(file) {
  for (let start = 0; start + 8 <= file.size;) {
    const head = file.slice(start, start + 8);
    const length = new DataView(await head.arrayBuffer()).getUint32(0);
    if (length < 8) return true; // it runs to the end, or has a longer length that the server will check
    start += length;
    if ((await letters(head)).endsWith("mdat")) return start <= file.size;
  }
  return false;
}
