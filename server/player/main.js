// The page: its forms and buttons, and what it shows of the stream that they start.

import { hasKey, servedModel, setKey, startImage } from "./api.js";
import { $, make, say, write } from "./dom.js";
import { explain } from "./errors.js";
import { Images } from "./images.js";
import { Keys } from "./keys.js";
import { checkPlayback } from "./screen.js";
import { Stream } from "./stream.js";

const RETRY_MS = 2000;
const DOWNLOAD_MS = 60_000; // time for the browser to copy a saved file

let model = null;
let stream = null;
let recording = null; // outlives its stream, until the next one has frames of its own

const keys = new Keys([...document.querySelectorAll("[data-action]")], (actions) => stream?.hold(actions));
const images = new Images(showStartImage, showError);

function showState(state, words) {
  if (document.body.dataset.state !== state) {
    document.body.dataset.state = state;
    $("stop").disabled = $("apply").disabled = state === "idle";
  }
  write($("status"), words);
}

function showError(failure) {
  const locked = failure?.code === "invalid_api_key";
  say($("error"), !failure || (locked && !hasKey()) ? "" : explain(failure));
  if (locked) {
    $("unlock").hidden = false;
    $("api-key").select();
  }
}

function showPrompt(prompt) {
  say($("caption"), prompt);
}

function setShape(width, height) {
  document.documentElement.style.setProperty("--shape", width / height);
}

/** In the shape that the video will have: the server stretches an image to the model's own size, if it has one. */
function showStartImage(address) {
  const preview = $("preview");
  preview.onerror = () => (preview.hidden = true); // a format that only the server reads
  preview.onload = () => {
    preview.hidden = false;
    if (!stream && !model.native_size) setShape(preview.naturalWidth, preview.naturalHeight);
  };
  preview.src = address;
  showError(null);
  if (stream) return;
  $("video").hidden = true;
  showPrompt("");
}

const view = {
  video: $("video"),
  showState,
  showError,
  showPrompt,

  started({ width, height, warnings, config }) {
    setShape(width, height);
    showPrompt(config.prompt);
    $("video").hidden = false;
    $("warnings").replaceChildren(...warnings.map((warning) => make("li", {}, `Warning: ${warning}.`)));
    $("warnings").hidden = !warnings.length;
  },

  recorded(latest, fps) {
    recording = latest;
    const seconds = Math.round(recording.frames / fps);
    const length = `${Math.floor(seconds / 60)}:${String(seconds % 60).padStart(2, "0")}`;
    write($("saved-length"), recording.trimmed ? `last ${length}` : length);
    $("save").disabled = false;
  },

  ended(failure) {
    stream = null;
    keys.enabled = false;
    showState("idle", failure ? "" : "Stopped");
    showError(failure);
  },
};

async function start() {
  checkPlayback();
  const request = {
    prompt: $("prompt").value,
    size: $("size").value.trim() || null,
    seed: $("seed").value.trim() || null, // as text, since a JavaScript number would round a long one
    image_reference: model.takes_image ? { image_url: await images.dataUrl() } : null,
  };
  stream ??= new Stream(request, model.chunk_frames, view); // a double click comes here twice
  keys.enabled = model.takes_camera;
}

async function loadModel() {
  const served = await servedModel();
  const startImages = await Promise.all(served.start_images.map(startImage));
  $("unlock").hidden = true;
  showError(null);
  if (model) return;
  model = served;
  write($("model-name"), model.id);
  write($("model-description"), model.description);
  $("prompt").value ||= model.default_prompt ?? "";
  $("pads").hidden = !model.takes_camera;
  if (model.native_size) {
    $("size").placeholder = model.native_size;
    setShape(...model.native_size.split("x"));
  }
  if (model.takes_image) images.offer(startImages);
  $("start").disabled = false;
  $("start").focus({ preventScroll: true });
}

function connect() {
  loadModel().catch((failure) => {
    showError(failure);
    if (failure.code === "unreachable") setTimeout(connect, RETRY_MS);
  });
}

$("unlock").onsubmit = (event) => {
  event.preventDefault();
  setKey($("api-key").value);
  connect();
};

$("setup").onsubmit = (event) => {
  event.preventDefault();
  if (!model) return;
  showError(null);
  $("stage").focus({ preventScroll: true }); // out of the text field, so that the keys move the camera
  if (stream) stream.changePrompt($("prompt").value);
  else start().catch(showError);
};

$("prompt").onkeydown = (event) => {
  if (event.key === "Escape") $("stage").focus({ preventScroll: true });
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("setup").requestSubmit();
};

$("stop").onclick = () => {
  stream.stop();
  $("start").focus({ preventScroll: true });
};
addEventListener("pagehide", () => stream?.stop());

$("save").onclick = () => {
  const href = URL.createObjectURL(recording.toBlob());
  make("a", { href, download: "worldreel.mp4" }).click();
  setTimeout(() => URL.revokeObjectURL(href), DOWNLOAD_MS);
};

connect();
