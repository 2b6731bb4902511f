// Failures, in words that say what happened and what to do next.

export class Failure extends Error {
  /** Takes the server's error object, or one of the same shape. */
  constructor({ code, message = "", param = null }) {
    super(message);
    Object.assign(this, { code, param });
  }
}

export const unusableImage = (message) => new Failure({ code: "invalid_request", param: "image_reference", message });

const WORDS = {
  unreachable: "The server cannot be reached. Check that it is running, then try again.",
  not_started: "The connection was lost before the stream began. Try again.",
  connection_lost: "The connection was lost and could not be restored.",
  resume_failed: "The connection is back, but the stream has ended in the meantime.",
  resumed_elsewhere: "Another connection has taken over this stream.",
  invalid_api_key: "The server did not accept that API key.",
  queue_full: "The server is busy and its queue is full. Try again in a moment.",
  shutting_down: "The server is shutting down.",
  idle_timeout: "The stream ended because it was not being watched.",
  stream_timeout: "The stream reached this server's time limit.",
  start_timeout: "The upload stood still for too long. Try again.",
  rank_failure: "The model stopped unexpectedly, and this stream could not go on.",
  no_playback: "This browser cannot play the stream: it needs H.264, with WebCodecs or Media Source Extensions.",
};
const FIELDS = {
  image_reference: "image",
  image_bytes: "image",
  "event.prompt": "prompt",
  prompt: "prompt",
  size: "size",
  seed: "seed",
  walk: "walk",
  session_id: "walk",
};

export function explain({ code, message, param }) {
  if (code in WORDS) return WORDS[code];
  if (!(param in FIELDS)) return `Something went wrong: ${message}`;
  const reason = message.replace(`${param}: `, "");
  return `The ${FIELDS[param]} ${/^(is|has|must|was) /.test(reason) ? reason : `cannot be used: ${reason}`}.`;
}
