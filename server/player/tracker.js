// Finds from a frame's pixels which way it really looks.
//
// A model follows its poses only roughly. The demo, for one, turns 10 degrees when it is asked for 12, and 0.5 for
// 1.2. A view that trusted the poses would swing back by the difference whenever the video caught up with it.

import { halfField, horizonOf, length, minus, plus, pointMap, times } from "./geometry.js";
import { thumbnailer } from "./thumbnail.js";

const WIDTH = 96;
const STEPS_DEGREES = [0.8, 0.25, 0.08];
const DIRECTIONS = [[1, 0], [-1, 0], [0, 1], [0, -1]];
const MAX_SLIP = 0.75; // of all that was turned, so that asking again for what is missing comes to an end
const MAX_REACH_DEGREES = 4;
const MIN_LIKENESS = 0.7; // a model repaints a little as it turns; below this, the picture has changed in some other way
const MIN_POINTS = 200;
// Frames are compared with an earlier one, the landmark, rather than each with the last, or errors would add up.
const LANDMARK_FIELD = 0.95; // it serves until this share of half of the picture has left the view
const LANDMARK_RESTS = 48; // and through this many frames at rest

export class Tracker {
  slip = [0, 0]; // by how much the picture's heading differs from its pose's
  #lens;
  #shrink;
  #landmark = null;
  #lastPosed = null;
  #reach = 0; // the slip that is allowed and not yet used, since frames share a turn unevenly
  #rests = Infinity;

  constructor(canvas, lens) {
    this.#lens = lens;
    this.#shrink = thumbnailer(WIDTH, canvas);
  }

  /**
   * Takes each frame with its pose's heading, and returns its true heading. A `crisp` frame is the last of its latent
   * frame. A step aside looks much like a turn, so during such `travel` the pose is trusted.
   */
  follow(picture, { heading: posed, travel, crisp }) {
    const pixels = this.#shrink(picture);
    const turn = this.#lastPosed ? length(minus(posed, this.#lastPosed)) : 0;
    const expected = plus(posed, this.slip);
    const turns = turn > 0.01;
    if (travel === "ahead" && this.#landmark) this.#landmark.isLeftBehind = true;
    this.#reach = Math.min(MAX_REACH_DEGREES, this.#reach + MAX_SLIP * turn);
    const found = turns && travel !== "aside" ? this.#search(pixels, expected) : null;
    const heading = found ?? expected;
    this.#reach -= length(minus(heading, expected));
    this.#rests = turns ? 0 : this.#rests + 1;
    const isLost = travel === "aside" || (turns && !found) || this.#rests > LANDMARK_RESTS;
    if (isLost || (crisp && this.#isFarFromLandmark(heading))) this.#landmark = { pixels, heading };
    this.#lastPosed = posed;
    this.slip = minus(heading, posed);
    return heading;
  }

  #isFarFromLandmark(heading) {
    const limits = times(halfField(this.#lens), LANDMARK_FIELD);
    return minus(heading, this.#landmark.heading).some((degrees, axis) => Math.abs(degrees) > limits[axis]);
  }

  /** Climbs from `expected` to the heading, within reach, at which the frame is most like the landmark. */
  #search(pixels, expected) {
    let best = expected;
    let bestLikeness = this.#likeness(pixels, best);
    for (const step of STEPS_DEGREES) {
      for (const direction of DIRECTIONS) {
        while (true) {
          const next = plus(best, times(direction, step));
          const likeness = length(minus(next, expected)) <= this.#reach ? this.#likeness(pixels, next) : -1;
          if (!(likeness > bestLikeness)) break;
          [best, bestLikeness] = [next, likeness];
        }
      }
    }
    return bestLikeness > MIN_LIKENESS ? best : null;
  }

  /** The correlation of the two pictures where they overlap, if the frame has this heading. NaN if there is none. */
  #likeness({ width, height, data }, heading) {
    const inLandmark = pointMap(this.#lens, heading, this.#landmark.heading);
    // The ground moves under a camera that travels, so then only what is above the horizon counts.
    const lowest = this.#landmark.isLeftBehind ? Math.min(1, horizonOf(this.#lens, this.#landmark.heading)) : 1;
    let [count, sumA, sumB, sumAA, sumBB, sumAB] = [0, 0, 0, 0, 0, 0];
    for (let row = 0; row < height; row++) {
      for (let column = row % 2; column < width; column += 2) {
        const [x, y] = inLandmark((column + 0.5) / width, (row + 0.5) / height);
        if (x < 0 || x > 1 || y < 0 || y > lowest) continue;
        const channel = (row + (column >> 1)) % 3; // one colour of every other pixel is enough
        const a = data[4 * (row * width + column) + channel];
        const b = this.#landmark.pixels.at(x, y, channel);
        count += 1;
        sumA += a;
        sumB += b;
        sumAA += a * a;
        sumBB += b * b;
        sumAB += a * b;
      }
    }
    if (count < MIN_POINTS) return NaN;
    return (count * sumAB - sumA * sumB) / Math.sqrt((count * sumAA - sumA ** 2) * (count * sumBB - sumB ** 2));
  }
}
