// Plays the stream's fragmented MP4 in a <video>, and forgets what has been shown.

import { Failure } from "./errors.js";

const Source = window.MediaSource ?? window.ManagedMediaSource; // iPhones have only the second
const KEPT_S = 10; // well above the distance between key frames, so that the one in use is never removed

const mediaType = (codec) => `video/mp4; codecs="${codec}"`;

export function checkPlayback() {
  if (!Source?.isTypeSupported(mediaType("avc1.42C01E"))) throw new Failure({ code: "no_playback" });
}

export class Screen {
  #video;
  #buffer = null;
  #waiting = [];

  constructor(video, codec, onFailure) {
    const source = new Source();
    const opened = () => {
      URL.revokeObjectURL(video.src);
      this.#buffer = source.addSourceBuffer(mediaType(codec));
      this.#buffer.onupdateend = () => this.#feed();
      this.#feed();
    };
    source.addEventListener("sourceopen", opened, { once: true });
    video.onerror = () => onFailure(new Error(`the browser could not play the video (${video.error.message})`));
    video.src = URL.createObjectURL(source);
    this.#video = video;
  }

  get positionS() {
    return this.#video.currentTime;
  }

  append(bytes) {
    this.#waiting.push(bytes);
    this.#feed();
  }

  /** Call often: a browser pauses a silent video in a hidden tab, and a resume may leave a gap. */
  play(rate) {
    const video = this.#video;
    const { buffered } = video;
    if (!buffered.length) return;
    const latestStartS = buffered.start(buffered.length - 1);
    if (video.currentTime < latestStartS && !video.seeking) video.currentTime = latestStartS;
    if (video.playbackRate !== rate) video.playbackRate = rate;
    if (video.paused && !document.hidden) video.play().catch(() => {}); // the next call tries again
  }

  stop() {
    this.#waiting = [];
    if (this.#buffer) this.#buffer.onupdateend = null;
    this.#video.onerror = null;
    this.#video.pause();
  }

  #feed() {
    const buffer = this.#buffer;
    if (!buffer || buffer.updating || this.#video.error) return;
    if (this.#waiting.length) {
      buffer.appendBuffer(this.#waiting.shift());
    } else if (buffer.buffered.length && this.positionS - buffer.buffered.start(0) > 2 * KEPT_S) {
      buffer.remove(0, this.positionS - KEPT_S);
    }
  }
}
