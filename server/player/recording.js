// Keeps the latest part of a stream, as it was received, and makes one MP4 file of it.

const MAX_BYTES = 256 * 2 ** 20;
const NOT_A_KEY_FRAME = 0x10000; // among a sample's flags

const viewOf = (bytes) => new DataView(bytes.buffer, bytes.byteOffset, bytes.length);

/** The MP4 boxes that lie end to end in `bytes`. */
function* boxes(bytes) {
  for (let start = 0; start < bytes.length; ) {
    const end = start + viewOf(bytes).getUint32(start);
    yield { kind: String.fromCharCode(...bytes.subarray(start + 4, start + 8)), start, end };
    start = end;
  }
}

/** The body of the box that `path` leads to. */
function find(bytes, ...path) {
  for (const wanted of path) {
    const { start, end } = [...boxes(bytes)].find(({ kind }) => kind === wanted);
    bytes = bytes.subarray(start + 8, end);
  }
  return viewOf(bytes);
}

/** The server sends one fragment for each frame, and its `trun` ends with that frame's duration, size and flags. */
function describe(fragment) {
  const run = find(fragment, "moof", "traf", "trun");
  return { ticks: run.getUint32(run.byteLength - 12), key: !(run.getUint32(run.byteLength - 4) & NOT_A_KEY_FRAME) };
}

export class Recording {
  frames = 0;
  trimmed = false; // its beginning has been dropped
  #maxBytes;
  #bytes = 0;
  #header = null;
  #groups = []; // of fragments, each from one key frame up to the next

  constructor(maxBytes = MAX_BYTES) {
    this.#maxBytes = maxBytes;
  }

  add(payload) {
    let fragmentStart = 0;
    for (const { kind, start, end } of boxes(payload)) {
      if (kind === "moov") this.#header ??= payload.slice(0, end); // a resumed stream sends the same one again
      if (kind === "moof") fragmentStart = start;
      if (kind === "mdat") this.#addFrame(payload.subarray(fragmentStart, end));
    }
    while (this.#bytes > this.#maxBytes && this.#groups.length > 1) {
      const oldest = this.#groups.shift();
      this.#bytes -= oldest.reduce((sum, fragment) => sum + fragment.length, 0);
      this.frames -= oldest.length;
      this.trimmed = true;
    }
  }

  /** Fragments are numbered and timed afresh, so the file starts at zero and has no seam where a resume was. */
  toBlob() {
    const fragments = this.#groups.flat();
    const { ticks } = describe(fragments[0]);
    fragments.forEach((fragment, index) => {
      find(fragment, "moof", "mfhd").setUint32(4, index + 1);
      find(fragment, "moof", "traf", "tfdt").setBigUint64(4, BigInt(index * ticks));
    });
    return new Blob([this.#header, ...fragments], { type: "video/mp4" });
  }

  #addFrame(fragment) {
    if (describe(fragment).key) this.#groups.push([]);
    this.#groups.at(-1).push(fragment);
    this.#bytes += fragment.length;
    this.frames += 1;
  }
}
