// The walk that this tab is on: where a new stream can take it up, and its video. It is still here after a reload.

import { Recording } from "./recording.js";
import { Shelf } from "./shelf.js";

const STORED = "worldreel.walk.v1";
const FRAMES_PER_LATENT = 4;

export class Walk {
  start; // the video.start of its latest stream
  frame = 0; // the viewer's place in it
  recording;
  #shelf;

  constructor(shelf = new Shelf()) {
    this.#shelf = shelf;
    this.recording = new Recording(shelf);
  }

  /** Returns the walk that `remember` was last called on, with what was given to it, or else null. */
  static async recall() {
    const stored = JSON.parse(sessionStorage.getItem(STORED));
    if (!stored) return null;
    const { shelf, start, frame, ...rest } = stored;
    const walk = Object.assign(new Walk(new Shelf(shelf)), { start, frame });
    walk.recording = await Recording.from(walk.#shelf);
    return { walk, ...rest };
  }

  remember(rest) {
    sessionStorage.setItem(
      STORED,
      JSON.stringify({ shelf: this.#shelf.id, start: this.start, frame: this.frame, ...rest }),
    );
  }

  forget() {
    this.#shelf.remove();
  }

  /** Goes back by at least `seconds`, to where a chunk begins, and returns the fields that start a stream there. */
  goBack(seconds) {
    const { session_id, fps, preset } = this.start;
    const chunkFrames = FRAMES_PER_LATENT * preset.chunk_frames;
    const short = FRAMES_PER_LATENT - 1; // chunk 0 begins with the image, which is one frame
    const at = Math.max(1, Math.floor((this.frame - seconds * fps + short) / chunkFrames));
    this.frame = at * chunkFrames - short;
    return { walk: session_id, at };
  }
}
