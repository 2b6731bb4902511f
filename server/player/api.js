// The server's HTTP routes and the API key. Addresses are relative, so the page also works under a proxy's prefix.

import { Failure } from "./errors.js";

const STORED_KEY = "worldreel.api-key.v1";
const TIMEOUT_MS = 10_000;

export const hasKey = () => sessionStorage.getItem(STORED_KEY) !== null;
export const setKey = (key) => sessionStorage.setItem(STORED_KEY, key.trim());

async function call(path, method = "GET") {
  const keyBytes = new TextEncoder().encode(sessionStorage.getItem(STORED_KEY) ?? "");
  const headers = hasKey() ? { Authorization: `Bearer ${String.fromCharCode(...keyBytes)}` } : {};
  const response = await fetch(`.${path}`, { method, headers, signal: AbortSignal.timeout(TIMEOUT_MS) }).catch(() => {
    throw new Failure({ code: "unreachable" });
  });
  if (response.ok) return response;
  const body = await response.json().catch(() => ({})); // anything but our own error comes from a proxy
  throw new Failure(body.error ?? { code: "unreachable" });
}

export async function servedModel() {
  return (await (await call("/v1/models")).json()).data[0];
}

export async function startImage(path) {
  const name = path.split("/").at(-1);
  const blob = await (await call(`/v1/start_images/${encodeURIComponent(name)}`)).blob();
  return new File([blob], name, { type: blob.type });
}

/** A WebSocket cannot carry the key, so its address holds a ticket that works once. */
export async function streamAddress() {
  const { ticket } = await (await call("/v1/realtime/tickets", "POST")).json();
  return new URL(`v1/realtime/video?ticket=${ticket}`, location.href).href.replace(/^http/, "ws");
}

export const isReady = () => call("/ready").then(() => true, () => false);
