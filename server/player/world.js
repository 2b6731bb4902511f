// A world on a canvas. It outlives its streams: it can be stopped and continued, rewound, saved and opened.

import { withDefaults } from "./defaults.js";
import { Failure, explain, writeOn } from "./errors.js";
import { leaveSlot, takeSlot } from "./slot.js";
import { Stream } from "./stream.js";
import { Walk } from "./walk.js";

/** What a World passes on from its streams without looking at it. */
const PASSED_ON = ["status", "resumed", "looked", "watchers"];

export class World {
  prompt = ""; // without the events
  #server;
  #canvas;
  #listener;
  #reproject = true;
  #resumeToken; // of the last stream, which may still hold its slot
  #walk = null;
  #stream = null;
  #plan = null; // what that stream is for: {request, walk, frame, promptChanged}
  #nextPlan = null;
  #hasFrames = false;
  #claimsSlot = false; // the stream is taking over the last one's slot, and has no token of its own yet
  #held = {};
  #events = [];
  #unseenEvents = []; // a tap counts until it has reached the picture
  #plainPrompts = new Map(); // from each prompt with events to the one without
  #sentPrompt = null;
  #acceptedPrompt = null;

  /** docs/player.md lists `listener`'s methods. Without `ended`, a failure is written on the canvas. */
  constructor(server, canvas, listener = {}) {
    this.#server = server;
    this.#canvas = canvas;
    this.#listener = listener;
    this.#resumeToken = takeSlot(server);
    addEventListener("pagehide", () => leaveSlot(server, this.#resumeToken));
    addEventListener("pageshow", () => takeSlot(server)); // the Back button has brought this very page back
  }

  get playing() {
    return this.#stream !== null;
  }

  /** The walk that is shown. It changes only when other frames come, so a start or a rewind that fails costs nothing. */
  get walk() {
    if (this.#hasFrames) Object.assign(this.#walk, { frame: this.#stream.frame, prompt: this.prompt });
    return this.#walk;
  }

  get reproject() {
    return this.#reproject;
  }

  set reproject(on) {
    this.#reproject = on;
    if (this.#stream) this.#stream.reproject = on;
  }

  /** Begins a new walk. `request` has the fields of session.start, and the model's own are the defaults. */
  start(request = {}) {
    this.prompt = request.prompt ?? this.prompt;
    this.#play({ request });
  }

  /** Goes on from the end of a walk file. One that is refused changes nothing. */
  async open(file, onProgress) {
    const { id } = await this.#server.uploadWalk(file, onProgress);
    this.#play({ request: { walk: id } });
  }

  /** Goes on from the picture that is shown, with `prompt`. */
  continue() {
    this.#goOnFrom(this.#shownWalk().frame, { prompt: this.prompt });
  }

  /** Goes back by at least `seconds`, to the prompt that was in force there. */
  rewind(seconds) {
    const { frame, start } = this.#shownWalk();
    const underWay = this.#nextPlan ?? (this.#hasFrames ? null : this.#plan); // a second rewind adds to the first
    this.#goOnFrom((underWay?.frame ?? frame) - seconds * start.fps);
  }

  /** Stops, and shows another walk, or none, in place of this one. `keepSlot` is for a start that follows at once. */
  switchTo(walk, { keepSlot = false } = {}) {
    if (!(keepSlot && this.#claimsSlot)) this.stop({ keepSlot });
    this.#walk = walk;
    this.prompt = walk?.prompt ?? this.prompt;
  }

  stop({ keepSlot = false } = {}) {
    this.#nextPlan = null;
    this.#stream?.stop({ keepSlot });
  }

  /** Takes what Stream.drive does. Held keys stay held through a rewind. */
  drive({ look, ...held }) {
    this.#held = held;
    this.#stream?.drive({ look, ...held });
  }

  changePrompt(prompt) {
    this.prompt = prompt;
    for (const plan of [this.#plan, this.#nextPlan]) if (plan) plan.promptChanged = true;
    this.#sendPrompt();
  }

  /** Adds these phrases to the prompt, in place of those that were held before. */
  holdEvents(phrases) {
    const pressed = phrases.filter((phrase) => !this.#events.includes(phrase));
    if (this.#hasFrames) this.#unseenEvents.push(...pressed);
    this.#events = phrases;
    this.#sendPrompt();
  }

  /** The walk so far, as a .walk file. */
  async walkFile() {
    return this.#server.walkFile(this.#shownWalk().start.session_id);
  }

  /** A link at which others can watch this walk while it is played, also after a rewind. */
  async watchLink() {
    return this.#server.watchLink(this.#shownWalk().start.session_id);
  }

  /** The video so far, as an MP4 file. Its frames are as they were made, without reprojection. */
  videoFile() {
    return this.#shownWalk().recording.toBlob();
  }

  #shownWalk() {
    if (!this.#walk) throw new Failure({ code: "no_walk" });
    return this.walk;
  }

  #goOnFrom(wantedFrame, fields = {}) {
    const walk = this.#walk;
    const { at, frame } = walk.chunkBefore(wantedFrame);
    const { session_id, upscale } = walk.start; // its video can only go on at the same size
    this.#play({ request: { walk: session_id, at, upscale, ...fields }, walk, frame });
  }

  /** Starts a stream, in the slot of any that runs. */
  #play(plan) {
    if (this.#claimsSlot) {
      this.#nextPlan = plan; // only the token that is on its way can pass the slot on
      return;
    }
    const replaced = this.#stream;
    this.#release();
    replaced?.stop({ keepSlot: true });
    this.#plan = plan;
    this.#claimsSlot = this.#resumeToken !== null;
    this.#stream = new Stream(this.#server, this.#canvas, this.#fields(plan), this.#listenerFor(plan));
    this.#stream.reproject = this.#reproject;
    this.#stream.drive(this.#held);
  }

  async #fields({ request, walk }) {
    const fields = { ...request, replaces: this.#resumeToken };
    return walk ? fields : withDefaults(this.#server, fields);
  }

  /** Lets go of the stream, and keeps the viewer's place. */
  #release() {
    this.#walk = this.walk;
    this.#stream = this.#plan = this.#nextPlan = null;
    this.#hasFrames = this.#claimsSlot = false;
    this.#unseenEvents = [];
  }

  /** Says whether a stream that was waiting for its turn has taken this one's place. */
  #playNext() {
    const next = this.#nextPlan;
    this.#claimsSlot = false;
    if (next) this.#play(next);
    return next !== null;
  }

  #listenerFor(plan) {
    const tell = (name, ...facts) => this.#listener[name]?.(...facts);
    return {
      ...Object.fromEntries(PASSED_ON.map((name) => [name, (...facts) => tell(name, ...facts)])),
      queued: (message) => this.#playNext() || tell("queued", message),
      started: (start) => {
        this.#resumeToken = start.resume_token;
        if (this.#playNext()) return;
        this.#sentPrompt = this.#acceptedPrompt = start.prompt;
        if (!plan.promptChanged) this.prompt = this.#plain(start.prompt);
        this.#sendPrompt();
        tell("started", start);
      },
      video: (metadata, bytes) => {
        if (!this.#hasFrames) this.#takeUp(plan.walk);
        this.#walk.recording.add(bytes);
        tell("video", metadata, bytes);
      },
      prompted: (prompt, warnings) => {
        this.#acceptedPrompt = prompt;
        tell("prompted", prompt, warnings);
      },
      shown: (input) => {
        if (input.prompt !== undefined) this.#promptShown(input.prompt);
        tell("shown", input);
      },
      refused: (failure) => {
        if (failure.param === "event.prompt") {
          this.#sentPrompt = this.#acceptedPrompt;
          this.prompt = this.#plain(this.#acceptedPrompt);
          this.#unseenEvents = [];
        }
        tell("refused", failure);
      },
      ended: (failure) => {
        if (plan !== this.#plan || (failure && this.#playNext())) return; // another stream has its place
        this.#release();
        if (plan.walk && failure?.code === "not_found") plan.walk.expired = true;
        if (failure && !this.#listener.ended) writeOn(this.#canvas, explain(failure));
        tell("ended", failure);
      },
    };
  }

  /** A stream's first frames have come. They go on `walk`, or begin a new one. */
  #takeUp(walk) {
    const previous = this.#walk;
    this.#walk = Object.assign(walk ?? new Walk(), { start: this.#stream.start, caption: this.#stream.start.prompt });
    this.#hasFrames = true;
    if (!walk) this.#listener.walkBegan?.(this.walk, previous);
  }

  #plain(prompt) {
    return this.#plainPrompts.get(prompt) ?? prompt;
  }

  #sendPrompt() {
    if (!this.#stream?.start) return;
    const events = [...new Set([...this.#unseenEvents, ...this.#events])].sort();
    const prompt = events.length ? `${this.prompt.trimEnd()} ${events.join(", ")}` : this.prompt;
    if (events.length) this.#plainPrompts.set(prompt, this.prompt);
    else this.#plainPrompts.delete(prompt);
    if (prompt === this.#sentPrompt) return;
    this.#sentPrompt = prompt;
    this.#stream.changePrompt(prompt);
  }

  #promptShown(prompt) {
    this.#walk.caption = prompt;
    if (prompt !== this.#sentPrompt) return;
    this.#unseenEvents = [];
    this.#sendPrompt();
  }
}
