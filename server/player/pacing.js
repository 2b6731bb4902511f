// How early frames should come, and how fast to play them.
//
// Keys cannot change video that already exists, so each chunk should be made at the last moment. The server knows
// how long it needs. What the line and this browser need, the margin, is measured here.

export const FRAMES_PER_LATENT = 4;

const REMEMBERED_PINGS = 40;
const REMEMBERED_CHUNKS = 5;
const COVERED_PINGS = 0.95;
const MIN_STALL_S = 0.02; // less is not seen
const MAX_EXTRA_S = 1;
const EXTRA_HALF_LIFE_S = 20;
const MIN_RATE = 0.1;

function quantile(values, share) {
  return values.toSorted((a, b) => a - b)[Math.floor(share * (values.length - 1))];
}

export class Pacing {
  #tripsS = [];
  #extraS = 0; // for what pings do not show, such as a slow decoder
  #lostS = 0; // by which the playhead has fallen behind, since the last chunk
  #arrivedS = null;
  #speeds = []; // of the server, in seconds of video for each second of work

  get marginS() {
    return (quantile(this.#tripsS, COVERED_PINGS) ?? 0) + this.#extraS;
  }

  /** Below 1 for a server that is slower than real time: slow motion is easier to steer than stop and go. */
  get rate() {
    return this.#speeds.length < 3 ? 1 : Math.min(1, Math.max(MIN_RATE, quantile(this.#speeds, 0.5)));
  }

  pinged(tripS) {
    this.#tripsS = [...this.#tripsS, tripS].slice(-REMEMBERED_PINGS);
  }

  /** In `seconds`, the playhead has moved by `movedS`. */
  played(seconds, movedS) {
    this.#lostS += seconds * this.rate - movedS;
  }

  /** A time without a connection, or without ranks, says nothing about the line or the server's speed. */
  interrupted() {
    this.#arrivedS = null;
  }

  /** A chunk of `videoS` is whole. The server had been idle for `idleS` before it, and was `late` with it or not. */
  arrived(nowS, videoS, idleS, late) {
    if (this.#arrivedS !== null) {
      const seconds = nowS - this.#arrivedS;
      const stallS = late || this.#lostS < MIN_STALL_S ? 0 : this.#lostS;
      this.#extraS = Math.min(MAX_EXTRA_S, this.#extraS * 0.5 ** (seconds / EXTRA_HALF_LIFE_S) + stallS);
      this.#speeds = [...this.#speeds, videoS / Math.max(seconds - idleS, 0.001)].slice(-REMEMBERED_CHUNKS);
    }
    this.#arrivedS = nowS;
    this.#lostS = 0;
  }
}
