// Keeps the latest part of a walk's video, in memory and on a shelf that outlasts a reload, and makes a file of it.

import { readFrames, writeFile } from "./mp4.js";

const MAX_BYTES = 256 * 2 ** 20;
const HEADER = -1; // its place on the shelf, where a payload's is the number of its first frame

const size = (frames) => frames.reduce((sum, { fragment }) => sum + fragment.length, 0);

export class Recording {
  trimmed = false; // its beginning has been dropped
  shelf; // may be null
  #maxBytes;
  #bytes = 0;
  #header = null;
  #frames = []; // from a key frame on

  constructor(shelf = null, maxBytes = MAX_BYTES) {
    this.shelf = shelf;
    this.#maxBytes = maxBytes;
  }

  static async from(shelf) {
    const recording = new Recording();
    for (const payload of await shelf.read()) recording.add(payload);
    recording.shelf = shelf;
    return recording;
  }

  get frames() {
    return this.#frames.length;
  }

  add(payload) {
    const { header, frames } = readFrames(payload);
    if (header && !this.#header) this.shelf?.put(HEADER, header);
    this.#header ??= header; // every connection sends the same one
    if (!frames.length) return;
    this.#cut(frames[0].index);
    this.shelf?.put(frames[0].index, payload);
    for (const frame of frames) {
      if (!this.#frames.length && !frame.key) continue;
      this.#frames.push(frame);
      this.#bytes += frame.fragment.length;
    }
    this.#trim();
  }

  toBlob() {
    return writeFile(this.#header, this.#frames);
  }

  /** A walk that has gone back forgets the way that it left. */
  #cut(index) {
    const kept = this.#frames.findLastIndex((frame) => frame.index < index) + 1;
    if (kept === this.#frames.length) return;
    this.#bytes -= size(this.#frames.splice(kept));
    this.shelf?.remove(index, Infinity);
  }

  #trim() {
    while (this.#bytes > this.#maxBytes) {
      const nextKey = this.#frames.findIndex(({ key }, at) => key && at > 0);
      if (nextKey < 0) return;
      // The payload with the new first frame may begin before it, so the shelf keeps one group more.
      this.shelf?.remove(0, this.#frames[0].index);
      this.#bytes -= size(this.#frames.splice(0, nextKey));
      this.trimmed = true;
    }
  }
}
