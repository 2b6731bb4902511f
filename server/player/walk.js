// A walk as the viewer has it: where a new stream can take it up, and its video.

import { FRAMES_PER_LATENT } from "./pacing.js";
import { Recording } from "./recording.js";

export class Walk {
  start; // the video.start of its latest stream
  frame = 0; // the viewer's place in it
  prompt = ""; // the one to go on with
  caption = ""; // the one that the picture was made with, which may include events
  expired = false; // the server no longer has it
  picture = null; // the address of a still, for a page that keeps one
  setup = {}; // what a page began it from
  recording = new Recording();

  /** Where a stream can take it up, at or before `frame`: the `at` of session.start, and the frame that this means. */
  chunkBefore(frame) {
    const chunkFrames = FRAMES_PER_LATENT * this.start.preset.chunk_frames;
    const short = FRAMES_PER_LATENT - 1; // chunk 0 begins with the image, which is one frame
    const at = Math.max(1, Math.floor((frame + short) / chunkFrames));
    return { at, frame: at * chunkFrames - short };
  }
}
