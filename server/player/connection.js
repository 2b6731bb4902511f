// A stream's WebSocket. When it drops, or goes silent, another is opened and the stream is resumed.

import { streamAddress } from "./api.js";
import { Failure } from "./errors.js";

const PING_MS = 2000;
const MAX_UNANSWERED_PINGS = 5;
const RETRY_MS = 500;

export class Connection {
  #listener;
  #socket = null;
  #resume = null; // the latest video.start
  #lastChunk = -1;
  #metadata = null;
  #lostAt = null;
  #heard = false;
  #unanswered = 0;
  #closed = false;
  #pinger = setInterval(() => this.#ping(), PING_MS);

  /**
   * `listener` has queued(position), started(message), chunk(metadata, bytes), dropped(), refused(failure) and
   * ended(failure).
   */
  constructor(start, listener) {
    this.#listener = listener;
    this.#open({ type: "session.start", resumable: true, ...start });
  }

  /** Between connections a message is lost: whoever sent it says it again when the stream has resumed. */
  send(type, fields = {}) {
    if (this.#socket?.readyState === WebSocket.OPEN) this.#socket.send(JSON.stringify({ type, ...fields }));
  }

  close() {
    this.send("session.stop"); // or the server would keep our slot for a resume
    this.#closed = true;
    clearInterval(this.#pinger);
    this.#abandonSocket();
  }

  async #open(firstMessage) {
    let address;
    try {
      address = await streamAddress();
    } catch (failure) {
      return this.#resume && failure.code === "unreachable" ? this.#lost() : this.#end(failure);
    }
    if (this.#closed) return;
    const socket = (this.#socket = new WebSocket(address));
    socket.binaryType = "arraybuffer";
    socket.onopen = () => socket.send(JSON.stringify(firstMessage));
    socket.onmessage = ({ data }) => this.#receive(data);
    socket.onclose = () => this.#lost();
    this.#unanswered = 0;
  }

  #receive(data) {
    this.#heard = true;
    this.#unanswered = 0;
    if (typeof data !== "string") {
      this.#lastChunk = this.#metadata.generation_chunk_index;
      return this.#listener.chunk(this.#metadata, new Uint8Array(data));
    }
    const message = JSON.parse(data);
    switch (message.type) {
      case "session.queued":
        return this.#listener.queued(message.position);
      case "video.start":
        this.#resume = message;
        this.#lostAt = null;
        return this.#listener.started(message);
      case "video.chunk_metadata":
        this.#metadata = message;
        return;
      case "error":
        return message.fatal ? this.#end(new Failure(message)) : this.#listener.refused(new Failure(message));
      case "session.done":
        return this.#end(null);
    }
  }

  /** Counts pings rather than seconds, because a hidden tab's timers run late. */
  #ping() {
    if (!this.#socket || !this.#heard) return; // the start image may still be on its way
    if (this.#unanswered++ >= MAX_UNANSWERED_PINGS) this.#lost();
    else this.send("session.ping");
  }

  #lost() {
    if (this.#closed) return;
    this.#abandonSocket();
    const firstTry = this.#lostAt === null;
    this.#lostAt ??= performance.now();
    if (!this.#resume || performance.now() - this.#lostAt > 1000 * this.#resume.resume_window_s) {
      return this.#end(new Failure({ code: "connection_lost" }));
    }
    this.#listener.dropped();
    const resume = { resume_token: this.#resume.resume_token, last_generation_chunk_index: this.#lastChunk };
    setTimeout(() => this.#open({ type: "session.resume", ...resume }), firstTry ? 0 : RETRY_MS);
  }

  #end(failure) {
    if (this.#closed) return;
    this.close();
    this.#listener.ended(failure);
  }

  #abandonSocket() {
    if (!this.#socket) return;
    this.#socket.onopen = this.#socket.onmessage = this.#socket.onclose = null;
    this.#socket.close();
    this.#socket = null;
  }
}
