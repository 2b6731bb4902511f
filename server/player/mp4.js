// Takes the stream's fragmented MP4 apart, and puts its frames together again as an ordinary file.

const NOT_A_KEY_FRAME = 0x10000; // among a sample's flags
const SAMPLE_TABLE = ["moov", "trak", "mdia", "minf", "stbl"];
const ENTRY_BYTES = 8 + 8 + 78; // from the start of `stsd`'s body to the first box inside its one entry

const viewOf = (bytes) => new DataView(bytes.buffer, bytes.byteOffset, bytes.length);

/** The boxes that lie end to end in `bytes`. */
function* boxes(bytes) {
  for (let start = 0; start < bytes.length;) {
    const end = start + viewOf(bytes).getUint32(start);
    const kind = String.fromCharCode(...bytes.subarray(start + 4, start + 8));
    yield { kind, start, end, body: bytes.subarray(start + 8, end) };
    start = end;
  }
}

/** The body of the box that `path` leads to. */
const find = (bytes, ...path) =>
  path.reduce((outer, wanted) => [...boxes(outer)].find(({ kind }) => kind === wanted).body, bytes);

function words(numbers) {
  const bytes = new Uint8Array(4 * numbers.length);
  const view = viewOf(bytes);
  numbers.forEach((number, index) => view.setUint32(4 * index, number));
  return bytes;
}

const letters = (text) => new TextEncoder().encode(text);

function box(kind, ...parts) {
  const body = new Blob(parts);
  return new Blob([words([8 + body.size]), letters(kind), body]);
}

/**
 * A binary message as `{header, frames}`. Only a connection's first message has a header. The server sends one fragment
 * for each frame, and its `trun` ends with that frame's duration, size and flags.
 */
export function readFrames(payload) {
  const frames = [];
  let header = null;
  let fragmentStart = 0;
  for (const { kind, start, end, body } of boxes(payload)) {
    if (kind === "moov") header = payload.slice(0, end);
    if (kind === "moof") fragmentStart = start;
    if (kind !== "mdat") continue;
    const fragment = payload.subarray(fragmentStart, end);
    const run = viewOf(find(fragment, "moof", "traf", "trun"));
    const time = viewOf(find(fragment, "moof", "traf", "tfdt")).getBigUint64(4);
    const index = Number(time) / run.getUint32(run.byteLength - 12);
    frames.push({ index, key: !(run.getUint32(run.byteLength - 4) & NOT_A_KEY_FRAME), fragment, sample: body });
  }
  return { header, frames };
}

/** What an H.264 decoder must know before the first frame. */
export const decoderSetup = (header) => find(find(header, ...SAMPLE_TABLE, "stsd").subarray(ENTRY_BYTES), "avcC");

/** A file with its duration and index at the front. `frames` are `{key, sample}`, and the first is a key frame. */
export function writeFile(header, frames) {
  const frameTicks = viewOf(find(header, "moov", "mvex", "trex")).getUint32(12);
  const duration = words([frames.length * frameTicks]);
  const withDuration = (body, at) => [body.subarray(0, at), duration, body.subarray(at + 4)];
  const keys = frames.flatMap(({ key }, index) => (key ? [index + 1] : []));
  const table = (kind, numbers) => box(kind, words([0, ...numbers]));

  // The header's own boxes, with what a live stream leaves empty filled in. All frames lie in one run, at `offset`.
  const rewrite = (bytes, offset) =>
    [...boxes(bytes)].map(({ kind, body }) => {
      if (SAMPLE_TABLE.includes(kind) && kind !== "stbl") return box(kind, ...rewrite(body, offset));
      if (kind === "ftyp") return box(kind, letters("isom"), words([0]), letters("isomavc1mp41"));
      if (kind === "mvhd" || kind === "mdhd") return box(kind, ...withDuration(body, 16));
      if (kind === "tkhd") return box(kind, ...withDuration(body, 20));
      if (kind === "mvex") return new Blob();
      if (kind !== "stbl") return box(kind, body);
      return box(
        kind,
        box("stsd", find(body, "stsd")),
        table("stts", [1, frames.length, frameTicks]),
        table("stss", [keys.length, ...keys]),
        table("stsc", [1, 1, frames.length, 1]),
        table("stsz", [0, frames.length, ...frames.map(({ sample }) => sample.length)]),
        table("stco", [1, offset]),
      );
    });

  const front = rewrite(header, new Blob(rewrite(header, 0)).size + 8);
  const samples = new Blob(frames.map(({ sample }) => sample));
  return new Blob([...front, box("mdat", samples)], { type: "video/mp4" });
}
