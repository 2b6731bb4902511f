// Someone else's world on a canvas. It comes back by itself after a lost connection, a move, or the player's Continue.

import { nowS } from "./connection.js";
import { Failure } from "./errors.js";
import { readFrames } from "./mp4.js";
import { screenClass } from "./screens.js";

const PING_MS = 2000;
const PATIENCE_PINGS = 3;
const FIRST_RETRY_MS = 100;
const LONGEST_RETRY_MS = 3000;
// By how much video waits to be shown: a newcomer starts at the last key frame, and then catches up.
const rateFor = (waitingS) => (waitingS > 2 ? 4 : waitingS > 0.6 ? 1.25 : 1);

const STOPPED = "The player has stopped. The picture goes on if they continue.";
const WAITS = { session_ended: STOPPED, too_many_watchers: "The server has no room for more watchers. Waiting…" };
const PASSING = ["unreachable", "shutting_down", "overloaded", "queue_full", "storage_unavailable", "storage_error"];

export class Watcher {
  #server;
  #canvas;
  #sessionId;
  #listener;
  #Screen;
  #socket = null;
  #start = null;
  #screen = null;
  #endS = 0;
  #positionS = 0;
  #tickS = 0;
  #silentPings = 0;
  #retryMs = FIRST_RETRY_MS;
  #retry;
  #pinger = setInterval(() => this.#ping(), PING_MS);
  #ending = new AbortController();

  /** `listener` may have status(state, words), watchers(count) and ended(failure). */
  constructor(server, canvas, sessionId, listener = {}) {
    this.#server = server;
    this.#canvas = canvas;
    this.#sessionId = sessionId;
    this.#listener = listener;
    this.#begin().catch((failure) => this.#end(failure));
  }

  stop() {
    this.#end(null);
  }

  async #begin() {
    this.#Screen = await screenClass();
    // A hidden page draws nothing, so it needs no frames and is no watcher.
    document.addEventListener("visibilitychange", () => this.#open(), { signal: this.#ending.signal });
    this.#open();
    this.#tick();
  }

  #open() {
    this.#close();
    if (document.hidden || this.#ending.signal.aborted) return;
    const socket = (this.#socket = new WebSocket(this.#server.watchSocketAddress(this.#sessionId)));
    socket.binaryType = "arraybuffer";
    socket.onopen = () => {
      socket.onclose = () => this.#failed(new Failure({ code: "unreachable" }));
      socket.send(JSON.stringify({ type: "session.watch", session_id: this.#sessionId, format: "m4s" }));
    };
    socket.onmessage = ({ data }) => this.#receive(data);
    socket.onclose = async () => {
      const failure = await this.#server.whyNotWatch(this.#sessionId);
      if (socket === this.#socket) this.#failed(failure);
    };
    this.#silentPings = 0;
  }

  #close() {
    clearTimeout(this.#retry);
    this.#screen?.close();
    if (this.#socket) this.#socket.onopen = this.#socket.onmessage = this.#socket.onclose = null;
    this.#socket?.close();
    this.#socket = this.#screen = this.#start = null;
  }

  #ping() {
    if (!this.#socket) return;
    if (++this.#silentPings > PATIENCE_PINGS) this.#failed(new Failure({ code: "unreachable" }));
    else if (this.#socket.readyState === WebSocket.OPEN) this.#socket.send(JSON.stringify({ type: "session.ping" }));
  }

  #receive(data) {
    this.#silentPings = 0;
    if (typeof data !== "string") return this.#video(new Uint8Array(data));
    const message = JSON.parse(data);
    switch (message.type) {
      case "session.watchers":
        if (!this.#start) this.#listener.status?.("waiting", "Waiting for the first frames…");
        return this.#listener.watchers?.(message.count);
      case "video.start":
        this.#start = message;
        this.#retryMs = FIRST_RETRY_MS;
        return;
      case "session.done":
        return this.#failed(new Failure({ code: "session_ended" }));
      case "error":
        return this.#failed(new Failure(message));
    }
  }

  #video(bytes) {
    const { header, frames } = readFrames(bytes);
    if (header) this.#newScreen(header);
    this.#screen.add(frames);
    this.#endS = (frames.at(-1).index + 1) / this.#start.fps;
  }

  #newScreen(header) {
    const { width, height } = this.#start;
    let isFirst = true;
    const onFrame = (picture) => {
      if (isFirst) {
        Object.assign(this.#canvas, { width, height }); // which wipes it, so not before there is a picture
        this.#listener.status?.("playing", "Live");
      }
      isFirst = false;
      this.#canvas.getContext("2d").drawImage(picture, 0, 0);
    };
    this.#screen?.close();
    this.#screen = new this.#Screen(this.#start, header, onFrame, (failure) => this.#end(failure));
    this.#positionS = 0;
  }

  #tick() {
    if (this.#ending.signal.aborted) return;
    requestAnimationFrame(() => this.#tick());
    const seconds = nowS() - this.#tickS;
    this.#tickS += seconds;
    if (this.#screen) this.#positionS = this.#screen.show(seconds, rateFor(this.#endS - this.#positionS));
  }

  #failed(failure) {
    if (!(failure.code in WAITS || PASSING.includes(failure.code))) return this.#end(failure);
    this.#close();
    this.#listener.watchers?.(0);
    this.#listener.status?.("waiting", WAITS[failure.code] ?? "Reconnecting…");
    // At a random time, or all the watchers of a replica that stops would come back at once.
    this.#retry = setTimeout(() => this.#open(), this.#retryMs * (0.5 + Math.random() / 2));
    this.#retryMs = Math.min(2 * this.#retryMs, LONGEST_RETRY_MS);
  }

  #end(failure) {
    if (this.#ending.signal.aborted) return;
    this.#ending.abort();
    clearInterval(this.#pinger);
    this.#close();
    this.#listener.watchers?.(0);
    this.#listener.ended?.(failure);
  }
}
