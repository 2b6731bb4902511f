// Failures, in words that say what happened and what to do next.

export class Failure extends Error {
  /** Takes the server's error object, or one of the same shape. */
  constructor({ code, message = WORDS[code] ?? "", param = null, keyless = false }) {
    super(message);
    Object.assign(this, { code, param, keyless });
  }
}

export const unusableImage = (message) => new Failure({ code: "invalid_request", param: "image_reference", message });

const WORDS = {
  unreachable: "The server cannot be reached. Check that it is running, then try again.",
  not_started: "The connection was lost before the stream began. Try again.",
  connection_lost: "The connection was lost and could not be restored.",
  resume_failed: "The connection is back, but the stream has ended in the meantime.",
  resumed_elsewhere: "Another connection has taken over this stream.",
  invalid_api_key: "The server did not accept that API key or token.",
  token_expired: "Your token has expired. Get a new one to go on.",
  token_revoked: "Your token has been withdrawn.",
  not_allowed: "Your token does not allow that.",
  origin_not_allowed: `The server does not allow this page. Start it with --allow-origins ${location.origin}`,
  queue_full: "The server is busy and its queue is full. Try again in a moment.",
  shutting_down: "The server is shutting down.",
  storage_unavailable: "The server cannot reach its storage. Try again in a moment.",
  session_ended: "The stream was ended on the server.",
  idle_timeout: "The stream ended because it was not being watched.",
  stream_timeout: "The stream reached this server's time limit.",
  start_timeout: "The upload stood still for too long. Try again.",
  rank_failure: "The model stopped unexpectedly, and this stream could not go on.",
  no_walk: "There is no walk yet.",
  no_playback: "This browser cannot play the stream: it needs H.264, with WebCodecs or Media Source Extensions.",
};
const LIMITS = {
  max_seconds: "You have used up your playing time.",
  max_streams: "You are already playing elsewhere. Stop there, or wait a moment, then try again.",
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

// After these words, the server quotes a library, which helps a programmer and nobody else.
const TECHNICAL = /(?<=damaged or cut short) \(.*|(?<=is not a walk file): .*/s;

export function explain({ code, message, param, keyless }) {
  if (code === "invalid_api_key" && keyless) return "This server needs its API key.";
  if (code === "not_found" && FIELDS[param] === "walk") return "The walk has expired: the server no longer has it.";
  if (code === "limit_reached" && param in LIMITS) return LIMITS[param];
  if (code in WORDS) return WORDS[code];
  if (!(param in FIELDS)) return `Something went wrong: ${message}`;
  const reason = message.replace(`${param}: `, "").replace(TECHNICAL, "");
  return `The ${FIELDS[param]} ${/^(is|has|must|was) /.test(reason) ? reason : `cannot be used: ${reason}`}.`;
}

/** For a page that has no place of its own for messages. */
export function writeOn(canvas, words) {
  const [fontSize, lineLetters] = [20, 50];
  const height = Math.round((640 * canvas.height) / canvas.width);
  const context = Object.assign(canvas, { width: 640, height }).getContext("2d");
  context.fillRect(0, 0, canvas.width, canvas.height);
  Object.assign(context, { fillStyle: "white", font: `${fontSize}px sans-serif` });
  const lines = words.match(new RegExp(`\\S.{0,${lineLetters}}(?=\\s|$)|\\S+`, "g"));
  lines.forEach((line, index) => context.fillText(line, fontSize, 1.5 * fontSize * (index + 1.5)));
  console.error(words);
}
