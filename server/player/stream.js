// One stream from Start to Stop: chunks go to the screen, the ledger and the recording; input and the playhead go back.

import { isReady } from "./api.js";
import { Connection } from "./connection.js";
import { Ledger } from "./ledger.js";
import { Pacing } from "./pacing.js";
import { Recording } from "./recording.js";
import { Screen } from "./screen.js";

const FPS = 16;
const FRAMES_PER_LATENT = 4;
const TICK_MS = 20;
const REMEMBERED_EVENTS = 256;

const nowS = () => performance.now() / 1000;

export class Stream {
  #view;
  #pacing;
  #connection;
  #screen = null;
  #ledger = null;
  #recording = new Recording();
  #ticker = setInterval(() => this.#tick(), TICK_MS);
  #phase = "connecting";
  #endS = 0; // of the video received
  #actions = [];
  #unappliedPrompt = null;
  #events = new Map(); // by id, until each is seen in the picture
  #eventCount = 0;

  /** `request` holds the user's fields of session.start, and `view` is the page. */
  constructor(request, chunkFrames, view) {
    this.#view = view;
    this.#pacing = new Pacing((chunkFrames * FRAMES_PER_LATENT) / FPS);
    this.#wait("connecting", "Connecting…");
    this.#connection = new Connection(
      { ...request, format: "m4s", fps: FPS, streaming_pacing: this.#pacing.options },
      {
        queued: (position) => this.#queued(position),
        started: (start) => this.#started(start),
        chunk: (metadata, bytes) => this.#chunk(metadata, bytes),
        dropped: () => this.#wait("dropped", "Connection lost. Reconnecting…"),
        refused: (failure) => this.#refused(failure),
        ended: (failure) => this.stop(failure),
      },
    );
  }

  hold(actions) {
    this.#actions = actions;
    this.#interact({ multi_modal_data: { camera: { mode: "keys", data: { actions } } } });
  }

  changePrompt(prompt) {
    this.#unappliedPrompt = prompt;
    this.#interact({ prompt });
  }

  stop(failure = null) {
    this.#phase = "ended";
    clearInterval(this.#ticker);
    this.#connection.close();
    this.#screen?.stop();
    this.#view.ended(failure);
  }

  #wait(phase, words) {
    this.#phase = phase;
    this.#view.showState("waiting", words);
  }

  async #queued(position) {
    this.#phase = "queued";
    const reason = (await isReady()) ? "Every slot is in use" : "The model is loading";
    if (this.#phase === "queued") this.#wait("queued", `${reason}. You are number ${position} in the queue.`);
  }

  #started(start) {
    if (start.resumed) {
      this.#pacing.resumed();
    } else {
      this.#screen = new Screen(this.#view.video, start.codec, (failure) => this.stop(failure));
      this.#ledger = new Ledger(start);
      this.#view.started(start);
    }
    this.#wait("started", start.resumed ? "Resuming…" : "Making the first frames…");
    // The server lets go of the keys when a connection drops, and never got what was sent in between.
    if (this.#actions.length) this.hold(this.#actions);
    if (this.#unappliedPrompt !== null) this.changePrompt(this.#unappliedPrompt);
  }

  #chunk({ generation_chunk_index: index, ledger: row }, bytes) {
    this.#phase = "playing";
    this.#endS = (row.first_frame + row.frames) / FPS;
    this.#pacing.arrived(nowS());
    this.#screen.append(bytes);
    this.#recording.add(bytes);
    this.#ledger.add(index, row, nowS());
    this.#view.recorded(this.#recording, FPS);
    for (const { event_id: id, first_frame: frame } of row.events) {
      const event = this.#events.get(id);
      if (event) event.showsAtS = frame / FPS;
      if (event?.prompt === this.#unappliedPrompt) this.#unappliedPrompt = null;
    }
  }

  #refused(failure) {
    if (failure.param === "event.prompt") this.#unappliedPrompt = null;
    this.#view.showError(failure);
  }

  #interact(event) {
    const id = String(this.#eventCount++);
    this.#events.set(id, { prompt: event.prompt, sentS: nowS(), showsAtS: Infinity });
    this.#events.delete(String(id - REMEMBERED_EVENTS)); // one that was lost or refused is never shown
    this.#connection.send("session.interaction", { interaction: { event_id: id, event } });
  }

  #tick() {
    if (!this.#endS) return;
    const { rate } = this.#pacing;
    const { positionS } = this.#screen;
    this.#screen.play(rate);
    for (const [id, event] of this.#events) {
      if (positionS < event.showsAtS) continue;
      this.#events.delete(id);
      if (event.prompt === undefined) this.#ledger.showLatency(nowS() - event.sentS);
      else this.#view.showPrompt(event.prompt);
    }
    if (this.#phase !== "playing") return;
    this.#view.showState("playing", rate > 0.95 ? "Live" : "Live, slowed to the server's pace");
    const report = this.#pacing.report(positionS, this.#endS, nowS());
    if (report !== null) this.#connection.send("session.playback", { position_seconds: report });
  }
}
