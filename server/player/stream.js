// One stream from start to stop: frames go to a canvas, and input and the playhead go back.

import { Connection, nowS } from "./connection.js";
import { plus } from "./geometry.js";
import { Inputs } from "./inputs.js";
import { readFrames } from "./mp4.js";
import { Pacing } from "./pacing.js";
import { Reprojection, isLevel } from "./reprojection.js";
import { screenClass } from "./screens.js";

const IDLE_TIMEOUT_S = 120; // a hidden tab stops playing, and keeps its slot for this long
const REPORT_S = 0.1;
const LOOK_S = 0.03; // a smooth turn is sent this often
const STILL_S = 1; // a picture that has stood for this long is not live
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
  reproject = false; // whether looking turns the picture at once; it may be changed at any time
  #canvas;
  #listener;
  #Screen;
  #connection = null;
  #screen = null;
  #reprojection = null;
  #header = null;
  #pacing = new Pacing();
  #inputs = new Inputs();
  #ending = new AbortController();
  #flowing = false; // the server is sending frames, as far as we know
  #status = "";
  #endFrame = null; // the first that has not come
  #positionS = 0;
  #tickS = 0;
  #movedS = 0;
  #reportedS = 0;
  #held = {};
  #unsentLook = null;
  #motionSentS = 0;
  #undrawnLookS = null;
  #unappliedPrompt = null;

  /**
   * `request` has the fields of session.start, with the image as a Blob, or is a promise of them. docs/player.md lists
   * `listener`'s methods.
   */
  constructor(server, canvas, request, listener = {}) {
    this.#canvas = canvas;
    this.#listener = listener;
    const { signal } = this.#ending;
    addEventListener("pagehide", () => this.stop(), { signal }); // or the reloaded page would queue behind this one
    document.addEventListener("visibilitychange", () => this.#inputs.forgetTimes(), { signal });
    this.#wait("Connecting…");
    this.#connect(server, request).catch((failure) => this.#end(failure));
  }

  /** Holds `forward`, `right`, `yaw` and `pitch`, where 1 is a key, and turns once by `look`: degrees right and up. */
  drive({ look, ...held }) {
    const now = nowS();
    const changed = (name) => (held[name] ?? 0) !== (this.#held[name] ?? 0);
    const canWait = look && !AMOUNTS.some(changed) && now - this.#motionSentS < LOOK_S;
    if (this.#reprojection) {
      this.#reprojection.steer({ ...held, look }, now, this.#pacing.rate);
      if (look || (held.yaw && changed("yaw")) || (held.pitch && changed("pitch"))) this.#undrawnLookS ??= now;
    } else if (look) {
      this.#unsentLook = plus(this.#unsentLook ?? [0, 0], look);
    }
    this.#held = held;
    if (!canWait) this.#sendMotion();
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

  get #ended() {
    return this.#ending.signal.aborted;
  }

  async #connect(server, request) {
    const [fields, Screen] = await Promise.all([request, screenClass()]);
    if (this.#ended) return;
    this.#Screen = Screen;
    const streaming_pacing = { mode: "just_in_time", idle_timeout_s: IDLE_TIMEOUT_S };
    this.#connection = new Connection(
      server,
      { ...fields, format: "m4s", delivery: "latent_frame", streaming_pacing },
      {
        uploaded: (share) => this.#wait(`Uploading the image… ${percent(share)}`),
        queued: (message) => {
          const cause = message.reason === "loading" ? "The model is loading" : "Every slot is in use";
          this.#wait(`${cause}. You are number ${message.position} in the queue.`);
          this.#listener.queued?.(message);
        },
        started: (start) => this.#started(start),
        waiting: ({ reason, progress }) => this.#wait(WAITS[reason]?.(progress) ?? "Waiting for the server…"),
        watchers: (count) => this.#listener.watchers?.(count),
        video: (metadata, bytes) => this.#video(metadata, bytes),
        pinged: (seconds) => this.#flowing && this.#pacing.pinged(seconds),
        dropped: (restarting) =>
          this.#wait(`${restarting ? "The server is restarting" : "Connection lost"}. Reconnecting…`),
        accepted: ({ event_id, warnings = [] }) => {
          const prompt = this.#inputs.promptOf(event_id);
          if (prompt !== undefined) this.#listener.prompted?.(prompt, warnings);
        },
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
    this.#ending.abort();
    this.#connection?.close();
    this.#screen?.close();
    this.#reprojection?.close();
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
    if (!start.resumed) this.frame = start.first_frame;
    this.#wait(start.resumed ? "Resuming…" : "Making the first frames…");
    // The server lets go of the keys when a connection drops, and never got what was sent in between.
    const holdsKeys = AMOUNTS.some((name) => this.#held[name]);
    if (this.#reprojection || holdsKeys) this.#sendMotion();
    if (this.#unappliedPrompt !== null) this.changePrompt(this.#unappliedPrompt);
    this.#listener.watchers?.(0); // a connection is told the count only once there are watchers
    if (start.resumed) this.#listener.resumed?.(start);
    else this.#listener.started?.(start);
  }

  #video(metadata, bytes) {
    this.#listener.video?.(metadata, bytes); // first, while the canvas still has the last world's picture
    if (this.#ended) return;
    const { header, frames } = readFrames(bytes);
    this.#header = header ?? this.#header;
    if (metadata.first_frame !== this.#endFrame) this.#newScreen(metadata.first_frame);
    this.#switchReprojection(metadata.poses[0]);
    this.#reprojection?.addPoses(metadata);
    this.#screen.add(frames);
    this.#endFrame = metadata.first_frame + metadata.num_frames;
    if (!this.#flowing) this.#movedS = nowS();
    this.#flowing = true;
    for (const receipt of metadata.events) {
      this.#inputs.addReceipt(receipt);
      if (this.#inputs.promptOf(receipt.event_id) === this.#unappliedPrompt) this.#unappliedPrompt = null;
    }
    if (metadata.ends_chunk) {
      const { frames: count, deadline_slack_ms: slackMs } = metadata.ledger;
      this.#pacing.arrived(nowS(), count / this.start.fps, metadata.pacing.wait_seconds, slackMs < 0);
    }
  }

  /** For the first frames, and for any that do not follow the last, as after a long drop. */
  #newScreen(firstFrame) {
    const { width, height, fps } = this.start;
    if (this.#screen) this.#screen.close();
    else requestAnimationFrame(() => this.#tick());
    // Setting a size wipes the canvas, even if it is the same.
    if (this.#canvas.width !== width || this.#canvas.height !== height) Object.assign(this.#canvas, { width, height });
    const context = this.#canvas.getContext("2d");
    const onFrame = (picture, index) =>
      this.#reprojection ? this.#reprojection.setFrame(picture, index) : context.drawImage(picture, 0, 0);
    this.#screen = new this.#Screen(this.start, this.#header, onFrame, (failure) => this.#end(failure));
    this.#positionS = firstFrame / fps;
    this.#tickS = nowS();
  }

  /** A stream with a length may follow a script, which would turn the camera without the viewer. */
  #switchReprojection(pose) {
    const on = Boolean(this.reproject && this.start.lens && this.start.num_frames === null && isLevel(pose));
    if (on === Boolean(this.#reprojection)) return;
    this.#reprojection = on ? new Reprojection(this.#canvas.getContext("2d"), this.start) : null;
    if (this.#held.yaw || this.#held.pitch) this.drive(this.#held); // the other side now turns for these keys
  }

  /** With reprojection, held keys turn the view here, and the server is sent the turns that came of them. */
  #sendMotion() {
    const look = this.#unsentLook ?? undefined;
    this.#unsentLook = null;
    if (!this.#connection?.isOpen) return;
    this.#motionSentS = nowS();
    const data = { ...this.#held, look };
    if (this.#reprojection) Object.assign(data, { yaw: 0, pitch: 0, look: this.#reprojection.ask(this.#inputs.nextId) });
    this.#interact({ multi_modal_data: { camera: { mode: "drive", data } } });
  }

  #interact(event) {
    // Before the first frames, its time would be that of the queue.
    const id = this.#inputs.add(event.prompt, this.#screen ? nowS() : null);
    this.#connection?.send("session.interaction", { interaction: { event_id: id, event } });
  }

  #tick() {
    if (this.#ended) return;
    requestAnimationFrame(() => this.#tick());
    const now = nowS();
    this.#play(now);
    this.#look(now);
    const seen = this.#inputs.takeSeen(this.#positionS * this.start.fps, now);
    // The server times an input by the report that follows its frame, so that one goes at once.
    if (seen.length || now - this.#reportedS > REPORT_S) {
      this.#reportedS = now;
      const margin_seconds = Math.min(5, this.#pacing.marginS + this.#screen.leadS);
      this.#connection.send("session.playback", { position_seconds: this.#positionS, margin_seconds });
    }
    for (const input of seen) this.#listener.shown?.(input);
    if (!this.#flowing || this.#ended) return;
    if (now - this.#movedS > STILL_S) this.#say("waiting", "Waiting for the next frames…");
    else this.#say("playing", this.#pacing.rate > 0.95 ? "Live" : "Live, slowed to the server's pace");
  }

  #play(now) {
    const seconds = now - this.#tickS;
    const positionS = this.#screen.show(seconds, this.#pacing.rate);
    if (seconds > STILL_S) {
      // The page was not being drawn, as in a hidden tab.
      this.#pacing.interrupted();
      this.#inputs.forgetTimes();
    }
    this.#pacing.played(seconds, positionS - this.#positionS);
    if (positionS > this.#positionS) this.#movedS = now;
    this.#positionS = positionS;
    this.#tickS = now;
    this.frame = Math.min(Math.floor(positionS * this.start.fps), this.#endFrame - 1);
  }

  #look(now) {
    this.#reprojection?.advance(now, this.#pacing.rate);
    const drawn = this.#reprojection?.draw();
    if (drawn && this.#undrawnLookS !== null) this.#listener.looked?.(1000 * (nowS() - this.#undrawnLookS));
    this.#undrawnLookS = null;
    const hasTurn = this.#reprojection ? this.#reprojection.isAhead : this.#unsentLook;
    if (hasTurn && now - this.#motionSentS >= LOOK_S) this.#sendMotion();
  }
}
