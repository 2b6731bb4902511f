// Two ways to play H.264 frames. WebCodecs needs the shorter buffer, but only secure pages have it.
//
// Each has `add(frames)`, `close()`, and `show(seconds, rate)`, which is called for every refresh of the display with
// the time since the last, and returns the playhead. `leadS` is how long before it is due a frame should be here.
// `onFrame(picture, index)` gets each frame when it is due, and must draw or copy it at once.

import { Failure } from "./errors.js";
import { decoderSetup } from "./mp4.js";

const Source = window.MediaSource ?? window.ManagedMediaSource; // iPhones have only the second
const BASELINE = "avc1.42C01E";
const KEPT_S = 10; // well above the distance between key frames, so that the one in use is never removed

const mediaType = (codec) => `video/mp4; codecs="${codec}"`;
const broken = ({ message }) => new Error(`the browser could not play the video (${message})`);

/** The better of the two that this page can use. */
export async function screenClass() {
  if ((await window.VideoDecoder?.isConfigSupported({ codec: BASELINE }))?.supported) return DecoderScreen;
  if (Source?.isTypeSupported(mediaType(BASELINE))) return SourceScreen;
  throw new Failure({ code: "no_playback" });
}

/** Decodes each frame as it comes, and keeps the clock itself, which runs up to the very end of the last frame. */
class DecoderScreen {
  leadS = 0.02;
  #onFrame;
  #fps;
  #decoder;
  #decoded = [];
  #positionS = null;
  #endS = 0;

  constructor({ codec, fps }, header, onFrame, onFailure) {
    this.#onFrame = onFrame;
    this.#fps = fps;
    this.#decoder = new VideoDecoder({
      output: (frame) => this.#decoded.push(frame),
      error: (error) => onFailure(broken(error)),
    });
    this.#decoder.configure({ codec, description: decoderSetup(header), optimizeForLatency: true });
  }

  add(frames) {
    this.#positionS ??= frames[0].index / this.#fps;
    this.#endS = (frames.at(-1).index + 1) / this.#fps;
    for (const { index, key, sample } of frames) {
      const timestamp = (1e6 * index) / this.#fps;
      this.#decoder.decode(new EncodedVideoChunk({ type: key ? "key" : "delta", timestamp, data: sample }));
    }
  }

  show(seconds, rate) {
    this.#positionS = Math.min(this.#endS, this.#positionS + seconds * rate);
    const latest = this.#decoded.findLastIndex((frame) => frame.timestamp <= 1e6 * this.#positionS);
    const due = this.#decoded.splice(0, latest + 1);
    if (due.length) this.#onFrame(due.at(-1), Math.round((due.at(-1).timestamp * this.#fps) / 1e6));
    for (const frame of due) frame.close();
    return this.#positionS;
  }

  close() {
    if (this.#decoder.state !== "closed") this.#decoder.close();
    for (const frame of this.#decoded) frame.close();
  }
}

/** Lets a <video> that is not on the page decode and keep the clock, and forgets what has been shown. */
class SourceScreen {
  leadS = 0.06;
  #video = Object.assign(document.createElement("video"), {
    muted: true,
    playsInline: true,
    disableRemotePlayback: true,
  });
  #buffer = null;
  #waiting;
  #firstS = null;
  #endS = 0;
  #fps;
  #frameRequest;

  constructor({ codec, fps }, header, onFrame, onFailure) {
    const source = new Source();
    const video = this.#video;
    const opened = () => {
      URL.revokeObjectURL(video.src);
      this.#buffer = source.addSourceBuffer(mediaType(codec));
      this.#buffer.mode = "sequence"; // the video's own time starts at 0, wherever the stream begins
      this.#buffer.onupdateend = () => this.#feed();
      this.#feed();
    };
    // The video's clock may be a frame ahead of its picture, and only this callback tells which frame that is.
    const presented = (_, { mediaTime }) => {
      this.#frameRequest = video.requestVideoFrameCallback(presented);
      onFrame(video, Math.round((this.#firstS + mediaTime) * fps));
    };
    this.#frameRequest = video.requestVideoFrameCallback(presented);
    source.addEventListener("sourceopen", opened, { once: true });
    video.onerror = () => onFailure(broken(video.error));
    video.src = URL.createObjectURL(source);
    this.#fps = fps;
    this.#waiting = [header];
  }

  add(frames) {
    this.#firstS ??= frames[0].index / this.#fps;
    this.#endS = (frames.at(-1).index + 1) / this.#fps;
    this.#waiting.push(...frames.map(({ fragment }) => fragment));
    this.#feed();
  }

  show(_, rate) {
    const video = this.#video;
    const positionS = Math.min(this.#endS, this.#firstS + video.currentTime);
    if (video.playbackRate !== rate) video.playbackRate = rate;
    if (positionS === this.#endS)
      video.pause(); // or Chromium's clock would run on, and skip the frames that come
    else if (video.paused) video.play().catch(() => {}); // the next call tries again
    return positionS;
  }

  close() {
    if (this.#buffer) this.#buffer.onupdateend = null;
    this.#video.cancelVideoFrameCallback(this.#frameRequest);
    this.#video.onerror = null;
    this.#video.removeAttribute("src");
    this.#video.load();
  }

  #feed() {
    const buffer = this.#buffer;
    const { error, currentTime } = this.#video;
    if (!buffer || buffer.updating || error) return;
    if (this.#waiting.length) {
      buffer.appendBuffer(this.#waiting.shift());
    } else if (buffer.buffered.length && currentTime - buffer.buffered.start(0) > 2 * KEPT_S) {
      buffer.remove(0, currentTime - KEPT_S);
    }
  }
}
