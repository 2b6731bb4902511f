// The server's HTTP routes.

import { Failure } from "./errors.js";

const SILENCE_MS = 10_000; // a transfer may take as long as it needs, while it moves
const MAX_WALK_MIB = 400;
const ZIP_END_BYTES = 2 ** 17; // a zip file ends with its index's own record, and perhaps a comment

/** Behind a router, an id ends in the name of the replica that has it. */
const replicaOf = (sessionId) =>
  sessionId?.includes(".") ? `?replica=${encodeURIComponent(sessionId.split(".")[1])}` : "";

/** The server checks the rest. This much saves the upload. */
async function checkWalk(file) {
  const refuse = (message) => new Failure({ code: "invalid_request", param: "walk", message });
  const contains = async (part, mark) => (await part.text()).includes(mark);
  if (file.size > MAX_WALK_MIB * 2 ** 20) throw refuse(`is over the limit of ${MAX_WALK_MIB} MiB`);
  if (!(await contains(file.slice(0, 2), "PK"))) throw refuse("this is not a walk file");
  if (!(await contains(file.slice(-ZIP_END_BYTES), "PK\x05\x06"))) throw refuse("the file is cut short");
}

export class Server {
  #hasAnswered = false;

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

  /** False only if the server says so. */
  async hasWalk(sessionId) {
    const path = `/v1/sessions/${encodeURIComponent(sessionId)}/walk?at=0&latents=false`;
    return (await this.#tryToGet(path, this.#headers()))?.status !== 404;
  }

  /** Returns `{id, chunks}`, from which a stream can start. `onProgress` gets the share that has been sent. */
  async uploadWalk(file, onProgress) {
    await checkWalk(file);
    return this.#json("POST", "/v1/sessions", file, onProgress);
  }

  /** A WebSocket cannot carry the key, so its address holds a ticket that works once. */
  async socketAddress(sessionId) {
    const { ticket } = await this.#json("POST", `/v1/realtime/tickets${replicaOf(sessionId)}`);
    return `${this.address.replace(/^http/, "ws")}/v1/realtime/video?ticket=${ticket}`;
  }

  /** The address of the watch page. Whoever gets it can watch this world, and nothing else. */
  async watchLink(sessionId) {
    const link = `${this.address}/watch?session=${encodeURIComponent(sessionId)}`;
    if (this.key === null) return link;
    const body = new Blob([JSON.stringify({ scope: "watch", session: sessionId })], { type: "application/json" });
    const { token } = await this.#json("POST", `/v1/tokens${replicaOf(sessionId)}`, body);
    return `${link}#token=${encodeURIComponent(token)}`; // a fragment is in no request, and so in no proxy's log
  }

  /** For a server whose `key` is a watch token, or that needs none. */
  watchSocketAddress(sessionId) {
    const address = new URL(`${this.address.replace(/^http/, "ws")}/v1/realtime/video${replicaOf(sessionId)}`);
    if (this.key !== null) address.searchParams.set("token", this.key);
    return address;
  }

  /** A browser hides why a WebSocket was refused, so this asks for the same over HTTP. */
  async whyNotWatch(sessionId) {
    const options = { headers: this.#headers(), signal: AbortSignal.timeout(SILENCE_MS) };
    const address = `${this.address}/v1/sessions/${encodeURIComponent(sessionId)}/live.mp4`;
    const response = await fetch(address, options).catch(() => null);
    if (response?.ok) response.body.cancel();
    const answer = response?.ok ? null : await response?.json().catch(() => null);
    if (!response && (await this.#refusesThisOrigin())) return new Failure({ code: "origin_not_allowed" });
    return new Failure(answer?.error ?? { code: "unreachable" });
  }

  #headers() {
    if (this.key === null) return {};
    return { Authorization: `Bearer ${String.fromCharCode(...new TextEncoder().encode(this.key))}` };
  }

  /** A browser hides why a call to another origin failed. But any origin may read the player's files. */
  async #refusesThisOrigin() {
    if (this.#hasAnswered || new URL(this.address, location.href).origin === location.origin) return false;
    return Boolean((await this.#tryToGet("/player/icon.svg"))?.ok);
  }

  /** The response without its body, or null if there is none. */
  async #tryToGet(path, headers = {}) {
    const options = { headers, signal: AbortSignal.timeout(SILENCE_MS) };
    const response = await fetch(this.address + path, options).catch(() => null);
    response?.body.cancel();
    return response;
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
    for (const [name, value] of Object.entries(this.#headers())) request.setRequestHeader(name, value);
    await new Promise((resolve) => {
      request.onloadend = resolve;
      request.send(body);
    });
    clearTimeout(timer);
    this.#hasAnswered ||= request.status > 0;
    if (request.status >= 200 && request.status < 300) return request.response;
    if (await this.#refusesThisOrigin()) throw new Failure({ code: "origin_not_allowed" });
    const answer = await new Response(request.response).json().catch(() => null); // a proxy's errors are not ours
    throw new Failure({ ...(answer?.error ?? { code: "unreachable" }), keyless: this.key === null });
  }
}
