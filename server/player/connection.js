// A stream's WebSocket. When it drops, or goes silent, another is opened, which resumes the stream or queues again.

import { Failure, unusableImage } from "./errors.js";

const PING_MS = 250;
const PATIENCE_S = 5;
const START_PATIENCE_S = 15; // the server answers nothing while it reads the image
const RETRIES_MS = [0, 100, 100, 100, 500]; // a balancer may first hand us the replica that is leaving. The last repeats
const REQUEUE_S = 600; // how long a viewer who was in the queue waits for the server to come back
const PIECE_BYTES = 32 * 1024;
const UNANSWERED_BYTES = 8 * PIECE_BYTES; // any more would hold up the server's own pings on a slow line
// What a resume meets while the server restarts, or the stream moves to another replica.
const PASSING = ["unreachable", "shutting_down", "queue_full", "storage_unavailable"];

export const nowS = () => performance.now() / 1000;

export class Connection {
  #server;
  #listener;
  #socket = null;
  #request = null; // the session.start
  #image = null; // the bytes of the start image, until the stream has started
  #queued = false;
  #sentBytes = 0;
  #start = null; // the latest video.start
  #started = false; // on this socket
  #metadata = null;
  #receivedFrames = 0;
  #lostAtS = null;
  #retries = 0; // since then
  #silentPings = 0;
  #pingsS = []; // when each unanswered one was sent
  #closed = false;
  #pinger = setInterval(() => this.#ping(), PING_MS);

  /**
   * `listener` has uploaded(share), queued(message), started(message), waiting(message), video(metadata, bytes),
   * pinged(seconds), dropped(restarting), watchers(count), accepted(message), refused(failure) and ended(failure).
   */
  constructor(server, { image, ...fields }, listener) {
    this.#server = server;
    this.#listener = listener;
    this.#begin(image, fields).catch((failure) => this.#end(failure));
  }

  /** Whether a stream runs on it now. */
  get isOpen() {
    return this.#started;
  }

  /** Between connections a message is lost: whoever sent it says it again when the stream has resumed. */
  send(type, fields = {}) {
    if (this.#started) this.#write({ type, ...fields });
  }

  /** Unless it is told to stop, the server keeps the slot for a resume, or for a stream that replaces this one. */
  close(keepSlot = false) {
    if (!(keepSlot && this.#start) && !this.#uploading) this.#write({ type: "session.stop" });
    this.#closed = true;
    clearInterval(this.#pinger);
    this.#abandonSocket();
  }

  /** Nothing may come between the image's pieces. */
  get #uploading() {
    return this.#sentBytes < this.#image?.byteLength;
  }

  async #begin(image, fields) {
    this.#image = await image?.arrayBuffer().catch(() => {
      throw unusableImage("the file can no longer be read");
    });
    this.#request = { type: "session.start", resumable: true, image_bytes: image?.size, ...fields };
    await this.#open();
  }

  #firstMessage() {
    if (!this.#start) return this.#request;
    // A new token could be lost with the answer that carries it, so the first one is kept.
    const { resume_token } = this.#start;
    return { type: "session.resume", resume_token, keep_token: true, received_frames: this.#receivedFrames };
  }

  async #open() {
    const address = await this.#server.socketAddress(this.#start?.session_id ?? this.#request.walk);
    if (this.#closed) return;
    this.#sentBytes = 0;
    const socket = (this.#socket = new WebSocket(address));
    socket.binaryType = "arraybuffer";
    socket.onopen = () => {
      this.#write(this.#firstMessage());
      if (this.#image) this.#upload(0);
    };
    socket.onmessage = ({ data }) => this.#receive(data);
    socket.onclose = () => this.#lost();
    this.#silentPings = 0;
    this.#pingsS = [];
  }

  #write(message) {
    if (this.#socket?.readyState === WebSocket.OPEN) this.#socket.send(JSON.stringify(message));
  }

  #upload(receivedBytes) {
    const { byteLength } = this.#image;
    while (this.#sentBytes < Math.min(byteLength, receivedBytes + UNANSWERED_BYTES)) {
      this.#socket.send(this.#image.slice(this.#sentBytes, (this.#sentBytes += PIECE_BYTES)));
    }
    this.#listener.uploaded(receivedBytes / byteLength);
  }

  #receive(data) {
    this.#silentPings = 0;
    if (typeof data !== "string") {
      this.#receivedFrames = this.#metadata.first_frame + this.#metadata.num_frames;
      return this.#listener.video(this.#metadata, new Uint8Array(data));
    }
    const message = JSON.parse(data);
    switch (message.type) {
      case "session.upload":
        return this.#upload(message.received_bytes);
      case "session.queued":
        this.#queued = true;
        this.#lostAtS = null;
        return this.#listener.queued(message);
      case "video.start":
        this.#start = message;
        this.#started = true;
        this.#queued = false;
        this.#image = null;
        this.#receivedFrames = message.first_frame;
        this.#lostAtS = null;
        return this.#listener.started(message);
      case "session.waiting":
        return this.#listener.waiting(message);
      case "session.watchers":
        return this.#listener.watchers(message.count);
      case "video.chunk_metadata":
        this.#metadata = message;
        return;
      case "session.interaction.queued":
        return this.#listener.accepted(message);
      case "session.pong":
        return this.#listener.pinged(nowS() - this.#pingsS.shift());
      case "error":
        if (message.resumable) return this.#lost(true);
        return message.fatal ? this.#failed(new Failure(message)) : this.#listener.refused(new Failure(message));
      case "session.done":
        return this.#end(null);
    }
  }

  /** Watches every socket from its birth. Counts pings rather than seconds, because a hidden tab's timers run late. */
  #ping() {
    if (!this.#socket) return;
    if (++this.#silentPings * PING_MS > 1000 * (this.#start ? PATIENCE_S : START_PATIENCE_S)) return this.#lost();
    if (this.#uploading || this.#socket.readyState !== WebSocket.OPEN) return;
    this.#pingsS.push(nowS());
    this.#write({ type: "session.ping" });
  }

  #failed(failure) {
    const waits = this.#lostAtS !== null || this.#queued;
    if (waits && PASSING.includes(failure.code)) this.#lost(failure.code === "shutting_down");
    else this.#end(failure);
  }

  #lost(restarting = false) {
    if (this.#closed) return;
    this.#abandonSocket();
    if (!this.#start && !this.#queued) return this.#end(new Failure({ code: "not_started" }));
    if (this.#lostAtS === null) {
      this.#lostAtS = nowS();
      this.#retries = 0;
      this.#listener.dropped(restarting);
    }
    // A server that was killed looks like a line that is down, so the longer of its two windows counts.
    const windowS = this.#start ? Math.max(this.#start.resume_window_s, this.#start.restart_window_s) : REQUEUE_S;
    if (nowS() - this.#lostAtS > windowS) return this.#end(new Failure({ code: "connection_lost" }));
    const retry = () => this.#closed || this.#open().catch((failure) => this.#failed(failure));
    setTimeout(retry, RETRIES_MS[this.#retries++] ?? RETRIES_MS.at(-1));
  }

  #end(failure) {
    if (this.#closed) return;
    this.close();
    this.#listener.ended(failure);
  }

  #abandonSocket() {
    this.#started = false;
    if (!this.#socket) return;
    this.#socket.onopen = this.#socket.onmessage = this.#socket.onclose = null;
    this.#socket.close();
    this.#socket = null;
  }
}
