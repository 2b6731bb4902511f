// The server's HTTP routes.

import { Failure } from "./errors.js";

const SILENCE_MS = 10_000; // a transfer may take as long as it needs, while it moves

/** Behind a router, an id ends in the name of the replica that has it. */
const replicaOf = (sessionId) =>
  sessionId?.includes(".") ? `?replica=${encodeURIComponent(sessionId.split(".")[1])}` : "";

export class Server {
  /** By default, the server that this file came from, also under a proxy's prefix. */
  constructor({ address = new URL("..", import.meta.url), key = null } = {}) {
    this.address = String(address).replace(/\/$/, "");
    this.key = key;
  }

  async model() {
    return (await this.#json("GET", "/v1/models")).data[0];
  }

  /** `path` is one of the model's `start_images`. */
  async startImage(path) {
    const name = path.split("/").at(-1);
    const blob = await this.#call("GET", `/v1/start_images/${encodeURIComponent(name)}`);
    return new File([blob], name, { type: blob.type });
  }

  walkFile(sessionId) {
    return this.#call("GET", `/v1/sessions/${encodeURIComponent(sessionId)}/walk`);
  }

  /** Returns `{id, chunks}`, from which a stream can start. `onProgress` gets the share that has been sent. */
  uploadWalk(file, onProgress) {
    return this.#json("POST", "/v1/sessions", file, onProgress);
  }

  /** A WebSocket cannot carry the key, so its address holds a ticket that works once. */
  async socketAddress(sessionId) {
    const { ticket } = await this.#json("POST", `/v1/realtime/tickets${replicaOf(sessionId)}`);
    return `${this.address.replace(/^http/, "ws")}/v1/realtime/video?ticket=${ticket}`;
  }

  async #json(...request) {
    return JSON.parse(await (await this.#call(...request)).text());
  }

  /** Not fetch, which says nothing while it uploads. */
  async #call(method, path, body = null, onProgress = null) {
    const request = new XMLHttpRequest();
    let timer;
    const moved = () => {
      clearTimeout(timer);
      timer = setTimeout(() => request.abort(), SILENCE_MS);
    };
    request.responseType = "blob";
    request.onloadstart = request.onprogress = moved;
    request.upload.onprogress = ({ loaded, total }) => {
      moved();
      onProgress?.(loaded / total);
    };
    request.open(method, this.address + path);
    if (this.key !== null) {
      request.setRequestHeader("Authorization", `Bearer ${String.fromCharCode(...new TextEncoder().encode(this.key))}`);
    }
    await new Promise((resolve) => {
      request.onloadend = resolve;
      request.send(body);
    });
    clearTimeout(timer);
    if (request.status >= 200 && request.status < 300) return request.response;
    const answer = await new Response(request.response).json().catch(() => null); // a proxy's errors are not ours
    throw new Failure(answer?.error ?? { code: "unreachable" });
  }
}
