// Failures, in words that say what happened and what to do next.

export class Failure extends Error {
  /** Takes the server's error object, or one of the same shape. */
  constructor({ code, message = "", param = null }) {
    super(message);
    Object.assign(this, { code, param });
  }
}

const WORDS = {
  unreachable: "The server cannot be reached. Check that it is running, then try again.",
  connection_lost: "The connection was lost and could not be restored. Press Start for a new stream.",
  resume_failed: "The connection is back, but the server no longer has this stream. Press Start for a new one.",
  resumed_elsewhere: "Another connection has taken over this stream.",
  invalid_api_key: "The server did not accept that API key.",
  queue_full: "The server is busy and its queue is full. Try again in a moment.",
  shutting_down: "The server is shutting down.",
  idle_timeout: "The stream ended because it was not being watched. Press Start for a new one.",
  stream_timeout: "The stream reached this server's time limit. Press Start for a new one.",
  start_timeout: "The image took too long to upload. Try a smaller one.",
  rank_failure: "The model stopped unexpectedly, and the server is restarting it. Press Start for a new stream.",
  no_playback: "This browser cannot play the stream: it needs H.264 and Media Source Extensions.",
};
const FIELDS = { image_reference: "image", "event.prompt": "prompt", prompt: "prompt", size: "size", seed: "seed" };

export function explain({ code, message, param }) {
  if (code in WORDS) return WORDS[code];
  if (!(param in FIELDS)) return `Something went wrong: ${message}`;
  const reason = message.replace(`${param}: `, "");
  return `The ${FIELDS[param]} ${/^(is|has|must) /.test(reason) ? reason : `cannot be used: ${reason}`}.`;
}
