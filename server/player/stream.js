// One stream from start to stop: frames go to a canvas, and input and the playhead go back.

import { Connection, nowS } from "./connection.js";
import { readFrames } from "./mp4.js";
import { Pacing } from "./pacing.js";
import { screenClass } from "./screens.js";

const IDLE_TIMEOUT_S = 120; // a hidden tab stops playing, and keeps its slot for this long
const REPORT_S = 0.1;
const STILL_S = 1; // a picture that has stood for this long is not live
const REMEMBERED_EVENTS = 1024;
const AMOUNTS = ["forward", "right", "yaw", "pitch"];

const percent = (share) => `${Math.floor(100 * share)}%`;
const WAITS = {
  ranks: () => "The model is restarting. Your world is kept.",
  restoring: (progress) => `Restoring the world… ${percent(progress)}`,
  prompt: () => "Reading the prompt…",
};

export class Stream {
  start = null; // the server's video.start
  frame = 0; // the number of the one on the canvas
  #canvas;
  #listener;
  #Screen;
  #connection = null;
  #screen = null;
  #header = null;
  #pacing = new Pacing();
  #ended = false;
  #flowing = false; // the server is sending frames, as far as we know
  #status = "";
  #endFrame = null; // the first that has not come
  #positionS = 0;
  #tickS = 0;
  #movedS = 0;
  #reportedS = 0;
  #held = {};
  #unappliedPrompt = null;
  #events = new Map(); // by id, until each is seen in the picture
  #eventCount = 0;

  /** `request` has the fields of session.start, with the image as a Blob. docs/player.md lists `listener`'s methods. */
  constructor(server, canvas, request, listener = {}) {
    this.#canvas = canvas;
    this.#listener = listener;
    this.#wait("Connecting…");
    this.#connect(server, request).catch((failure) => this.#end(failure));
  }

  /** Holds `forward`, `right`, `yaw` and `pitch`, where 1 is a key, and turns once by `look`: degrees right and up. */
  drive({ look, ...held }) {
    this.#held = held;
    this.#interact({ multi_modal_data: { camera: { mode: "drive", data: { ...held, look } } } });
  }

  changePrompt(prompt) {
    this.#unappliedPrompt = prompt;
    this.#interact({ prompt });
  }

  /** `keepSlot` is for a stream that is about to be replaced. */
  stop({ keepSlot = false } = {}) {
    this.#connection?.close(keepSlot);
    this.#end(null);
  }

  async #connect(server, request) {
    this.#Screen = await screenClass();
    if (this.#ended) return;
    const streaming_pacing = { mode: "just_in_time", idle_timeout_s: IDLE_TIMEOUT_S };
    this.#connection = new Connection(
      server,
      { ...request, format: "m4s", delivery: "latent_frame", streaming_pacing },
      {
        uploaded: (share) => this.#wait(`Uploading the image… ${percent(share)}`),
        queued: ({ reason, position }) => {
          const cause = reason === "loading" ? "The model is loading" : "Every slot is in use";
          this.#wait(`${cause}. You are number ${position} in the queue.`);
        },
        started: (start) => this.#started(start),
        waiting: ({ reason, progress }) => this.#wait(WAITS[reason]?.(progress) ?? "Waiting for the server…"),
        video: (metadata, bytes) => this.#video(metadata, bytes),
        pinged: (seconds) => this.#flowing && this.#pacing.pinged(seconds),
        dropped: (restarting) =>
          this.#wait(`${restarting ? "The server is restarting" : "Connection lost"}. Reconnecting…`),
        refused: (failure) => {
          if (failure.param === "event.prompt") this.#unappliedPrompt = null;
          this.#listener.refused?.(failure);
        },
        ended: (failure) => this.#end(failure),
      },
    );
  }

  #end(failure) {
    if (this.#ended) return;
    this.#ended = true;
    this.#connection?.close();
    this.#screen?.close();
    this.#listener.ended?.(failure);
  }

  #wait(words) {
    this.#flowing = false;
    this.#pacing.interrupted();
    this.#say("waiting", words);
  }

  #say(state, words) {
    if (words !== this.#status) this.#listener.status?.(state, (this.#status = words));
  }

  #started(start) {
    this.start = start;
    if (!start.resumed) {
      this.frame = start.first_frame;
      this.#listener.started?.(start);
    }
    this.#wait(start.resumed ? "Resuming…" : "Making the first frames…");
    // The server lets go of the keys when a connection drops, and never got what was sent in between.
    if (AMOUNTS.some((name) => this.#held[name])) this.drive(this.#held);
    if (this.#unappliedPrompt !== null) this.changePrompt(this.#unappliedPrompt);
  }

  #video(metadata, bytes) {
    const { header, frames } = readFrames(bytes);
    this.#header = header ?? this.#header;
    if (metadata.first_frame !== this.#endFrame) this.#newScreen(metadata.first_frame);
    this.#screen.add(frames);
    this.#endFrame = metadata.first_frame + metadata.num_frames;
    if (!this.#flowing) this.#movedS = nowS();
    this.#flowing = true;
    for (const receipt of metadata.events) {
      const event = this.#events.get(receipt.event_id);
      if (event) event.receipt = receipt;
      if (event?.prompt === this.#unappliedPrompt) this.#unappliedPrompt = null;
    }
    if (metadata.ends_chunk) {
      const { frames: count, deadline_slack_ms: slackMs } = metadata.ledger;
      this.#pacing.arrived(nowS(), count / this.start.fps, metadata.pacing.wait_seconds, slackMs < 0);
    }
    this.#listener.video?.(metadata, bytes);
  }

  /** For the first frames, and for any that do not follow the last, as after a long drop. */
  #newScreen(firstFrame) {
    const { width, height, fps } = this.start;
    if (this.#screen) this.#screen.close();
    else requestAnimationFrame(() => this.#tick());
    // Setting a size wipes the canvas, even if it is the same.
    if (this.#canvas.width !== width || this.#canvas.height !== height) Object.assign(this.#canvas, { width, height });
    const context = this.#canvas.getContext("2d");
    this.#screen = new this.#Screen(context, this.start, this.#header, (failure) => this.#end(failure));
    this.#positionS = firstFrame / fps;
    this.#tickS = nowS();
  }

  #interact(event) {
    const id = String(this.#eventCount++);
    // Before the first frames, its time would be that of the queue.
    this.#events.set(id, { prompt: event.prompt, sentS: this.#screen ? nowS() : null });
    this.#events.delete(String(id - REMEMBERED_EVENTS)); // one that was lost or refused is never shown
    this.#connection?.send("session.interaction", { interaction: { event_id: id, event } });
  }

  #tick() {
    if (this.#ended) return;
    requestAnimationFrame(() => this.#tick());
    const now = nowS();
    const seconds = now - this.#tickS;
    const { rate, marginS } = this.#pacing;
    const positionS = this.#screen.show(seconds, rate);
    if (seconds > STILL_S) this.#pacing.interrupted(); // the tab was hidden
    this.#pacing.played(seconds, positionS - this.#positionS);
    if (positionS > this.#positionS) this.#movedS = now;
    this.#positionS = positionS;
    this.#tickS = now;
    this.frame = Math.min(Math.floor(positionS * this.start.fps), this.#endFrame - 1);

    // The server times an event by the report that follows its frame, so that one goes at once.
    if (this.#showEvents(now) || now - this.#reportedS > REPORT_S) {
      this.#reportedS = now;
      const margin_seconds = Math.min(5, marginS + this.#screen.leadS);
      this.#connection.send("session.playback", { position_seconds: positionS, margin_seconds });
    }
    if (!this.#flowing) return;
    if (now - this.#movedS > STILL_S) this.#say("waiting", "Waiting for the next frames…");
    else this.#say("playing", rate > 0.95 ? "Live" : "Live, slowed to the server's pace");
  }

  /** Says whether any has just reached the picture. */
  #showEvents(now) {
    const playhead = this.#positionS * this.start.fps;
    const shown = [...this.#events].filter(([, { receipt }]) => playhead > receipt?.first_frame);
    for (const [id, { prompt, sentS, receipt }] of shown) {
      this.#events.delete(id);
      this.#listener.shown?.({ ...receipt, prompt, total_ms: sentS === null ? null : 1000 * (now - sentS) });
    }
    return shown.length > 0;
  }
}
