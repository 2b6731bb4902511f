// Looking without waiting for the model. Input turns the view at once, and the latest frame is drawn as it looks from
// there. The server is asked for the same turn, so the video catches up with the view.

import { clamp, halfField, headingOf, length, minus, plus, times, travelOf } from "./geometry.js";
import { FRAMES_PER_LATENT } from "./pacing.js";
import { Tracker } from "./tracker.js";
import { Warp } from "./warp.js";

const KEY_DEGREES = [6, 4]; // the server's turn for a key, across and up, in one latent frame
const MAX_PITCH = 84.9; // the server does not tilt beyond 85
const MAX_KEYS = 2; // the fastest turn that is asked for; the frames of a faster one are smeared
const MAX_BACKLOG_DEGREES = 90; // the rest of a wild flick is dropped, or the view would go on turning for long
const CLOSE_DEGREES = 0.75; // a video that has come this close to the view is not asked for more

const positionOf = (pose) => pose.map((row) => row[3]);

/** A recorded path may have rolled the camera, and then yaw and pitch do not describe it. */
export const isLevel = (pose) => Math.abs(pose[1][0]) < 0.01 && pose[1][1] > 0;

export class Reprojection {
  #warp;
  #tracker;
  #maxLead;
  #latentsPerS;
  #poses = new Map(); // by latent frame: {heading, position}
  #latestPose = null;
  #aim = null; // the heading that the input has come to
  #made = null; // the true heading of the frame that is shown
  #drawn = null; // the view on the canvas, if it has that frame
  #asked = null; // the heading of the server's pose, once it has done all that it was asked
  #askedId = null; // the last event that asked, until the server has taken it
  #hasNewInput = false;
  #allowance = 1; // how far it may ask now, in keys
  #keys = [0, 0];
  #nowS = null;

  constructor(context, { lens, fps }) {
    this.#warp = new Warp(context, lens);
    this.#tracker = new Tracker(context.canvas, lens);
    this.#maxLead = halfField(lens);
    this.#latentsPerS = fps / FRAMES_PER_LATENT;
  }

  /** Takes each video.chunk_metadata. */
  addPoses({ first_frame, poses, events }) {
    if (events.some(({ event_id }) => event_id === this.#askedId)) this.#askedId = null;
    let turns = true;
    for (const [offset, pose] of poses.entries()) {
      const before = this.#latestPose?.heading;
      this.#latestPose = { heading: headingOf(pose, before?.[0]), position: positionOf(pose) };
      this.#poses.set(Math.ceil(first_frame / FRAMES_PER_LATENT) + offset, this.#latestPose);
      turns = before && length(minus(this.#latestPose.heading, before)) > 1e-4;
    }
    this.#aim ??= this.#latestPose.heading;
    // A server that is at rest has done all that it will. What a dropped connection has lost is then asked for again.
    if (!this.#asked || (!turns && this.#askedId === null)) this.#asked = this.#latestPose.heading;
  }

  setFrame(picture, index) {
    const latent = Math.ceil(index / FRAMES_PER_LATENT);
    const after = this.#poses.get(latent) ?? this.#poses.values().next().value;
    const before = this.#poses.get(latent - 1) ?? after;
    for (const old of this.#poses.keys()) if (old < latent - 1) this.#poses.delete(old);
    // A latent frame's pose is that of its last video frame. The others lie evenly on the way there.
    const share = index / FRAMES_PER_LATENT - (latent - 1);
    const heading = plus(before.heading, times(minus(after.heading, before.heading), share));
    const travel = travelOf(heading, before.position, after.position);
    this.#warp.setFrame(picture);
    this.#made = this.#tracker.follow(picture, { heading, travel, crisp: share === 1 });
    this.#drawn = null;
  }

  /** Takes what Stream.drive does. */
  steer({ yaw = 0, pitch = 0, look }, nowS, rate) {
    this.advance(nowS, rate);
    this.#keys = [yaw, pitch];
    if (look) this.#turn(look, [MAX_BACKLOG_DEGREES, MAX_BACKLOG_DEGREES]);
  }

  /** Lets time pass, in which held keys turn the view. The video plays at `rate`. */
  advance(nowS, rate) {
    const latents = (nowS - (this.#nowS ?? nowS)) * this.#latentsPerS;
    this.#nowS = nowS;
    this.#allowance = Math.min(1, this.#allowance + MAX_KEYS * rate * latents);
    const turn = this.#keys.map((amount, axis) => amount * KEY_DEGREES[axis] * latents);
    if (length(turn)) this.#turn(turn, this.#maxLead);
  }

  /** Whether the server should be asked to turn. */
  get isAhead() {
    return length(this.#missing()) > (this.#hasNewInput ? 0.01 : CLOSE_DEGREES);
  }

  /** Returns the `look` for the event with this id, which is about to be sent. */
  ask(eventId) {
    this.#askedId = eventId;
    if (!this.isAhead) return undefined;
    const missing = this.#missing();
    const keys = Math.max(...missing.map((degrees, axis) => Math.abs(degrees) / KEY_DEGREES[axis]));
    const share = Math.min(1, this.#allowance / keys);
    const look = times(missing, share);
    this.#allowance -= share * keys;
    this.#hasNewInput = share < 1;
    this.#asked = plus(this.#asked, look);
    return look;
  }

  /** Says whether the canvas has changed. */
  draw() {
    if (!this.#made) return false;
    const lead = minus(this.#aim, this.#made).map((degrees, axis) => clamp(degrees, this.#maxLead[axis]));
    const view = plus(this.#made, lead);
    if (this.#drawn && !length(minus(view, this.#drawn))) return false;
    this.#warp.draw(this.#made, view);
    this.#drawn = view;
    return true;
  }

  /** Leaves the frame on the canvas as it was made, which is where the world would go on from. */
  close() {
    if (this.#made) this.#warp.drawAsMade();
  }

  /** Turns the aim, but no further ahead of the picture than `limits`, unless it is there already. */
  #turn(turn, limits) {
    if (!this.#made) return;
    const lead = minus(this.#aim, this.#made);
    const limit = (degrees, axis) => clamp(degrees, Math.max(limits[axis], Math.abs(lead[axis])));
    const limited = plus(lead, turn).map(limit);
    const [yaw, pitch] = plus(this.#made, limited);
    this.#aim = [yaw, clamp(pitch, MAX_PITCH)];
    this.#hasNewInput = true;
  }

  #missing() {
    if (!this.#made) return [0, 0];
    const [yaw, pitch] = minus(this.#aim, this.#tracker.slip);
    return minus([yaw, clamp(pitch, MAX_PITCH)], this.#asked);
  }
}
