// The inputs that a stream has sent, from when they leave until they are seen in the picture.

const REMEMBERED = 1024; // one that was lost or refused is never seen

export class Inputs {
  #unseen = new Map();
  #count = 0;

  get nextId() {
    return String(this.#count);
  }

  /** Returns its id. `sentS` is null if its time would say nothing about the server or the line. */
  add(prompt, sentS) {
    const id = String(this.#count++);
    this.#unseen.set(id, { prompt, sentS });
    this.#unseen.delete(String(id - REMEMBERED));
    return id;
  }

  promptOf(id) {
    return this.#unseen.get(id)?.prompt;
  }

  /** Takes an entry of a video message's `events`. */
  addReceipt(receipt) {
    const input = this.#unseen.get(receipt.event_id);
    if (input) input.receipt = receipt;
  }

  /** Nobody was watching, so the wait was not the picture's fault. */
  forgetTimes() {
    for (const input of this.#unseen.values()) input.sentS = null;
  }

  /** Returns those that have just been seen, now that the playhead is at this frame. */
  takeSeen(playhead, nowS) {
    const seen = [...this.#unseen].filter(([, { receipt }]) => playhead > receipt?.first_frame);
    return seen.map(([id, { prompt, sentS, receipt }]) => {
      this.#unseen.delete(id);
      return { ...receipt, prompt, total_ms: sentS === null ? null : 1000 * (nowS - sentS) };
    });
  }
}
