// When to report the playhead, and how fast to play.
//
// Keys cannot change video that already exists, so each chunk should be made at the last moment. The server starts one
// when a playhead report shows that little enough is left. That limit is fixed before we know the server's speed, so
// we ask for one that suits a slow server, and hold each report back until the chunk is really needed.

const MARGIN_S = 0.15; // a chunk should arrive this long before it is shown
const MIN_LEAD_S = MARGIN_S + 0.05; // any less, and one report would release two chunks
const MIN_RATE = 0.1;
const REMEMBERED_CHUNKS = 5;
const IDLE_TIMEOUT_S = 120; // a hidden tab stops playing, and keeps its slot for this long

export class Pacing {
  #chunkS;
  #waitsS = []; // how long the latest chunks took to come
  #waitingSince = null;
  #reported = false;

  constructor(chunkS) {
    this.#chunkS = chunkS;
  }

  get options() {
    return { max_lead_ms: 1000 * (2 * this.#chunkS + MARGIN_S), idle_timeout_s: IDLE_TIMEOUT_S };
  }

  /** Below 1 for a server that is slower than real time: slow motion is easier to steer than stop and go. */
  get rate() {
    if (this.#waitsS.length < 2) return 1;
    const typicalS = this.#waitsS.toSorted((a, b) => a - b)[(this.#waitsS.length - 1) >> 1];
    return Math.min(1, Math.max(MIN_RATE, this.#chunkS / typicalS));
  }

  /** The time without a connection says nothing about the server's speed. */
  resumed() {
    this.#waitingSince = null;
    this.#reported = false;
  }

  arrived(nowS) {
    if (this.#waitingSince !== null) {
      this.#waitsS = [...this.#waitsS, nowS - this.#waitingSince].slice(-REMEMBERED_CHUNKS);
    }
    this.#waitingSince = nowS;
    this.#reported = false;
  }

  /** The position to report now, or null. `endS` is where the video received so far ends. */
  report(positionS, endS, nowS) {
    const expectedS = this.#waitsS.length ? Math.max(...this.#waitsS) : this.#chunkS;
    if (this.#reported || endS - positionS > Math.min(expectedS, this.#chunkS) + MARGIN_S) return null;
    this.#reported = true;
    if (this.#waitingSince !== null) this.#waitingSince = nowS;
    return Math.max(0, Math.min(positionS, endS - MIN_LEAD_S));
  }
}
