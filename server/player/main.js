// The page: its forms and buttons, and what it shows of the stream that they start.

import { $, say, write } from "./dom.js";
import { unusableImage } from "./errors.js";
import { download, onDropOrPaste, onPick } from "./files.js";
import { Images } from "./images.js";
import { Ledger } from "./ledger.js";
import { focusStage, setShape, showMotion, showNotes, showStatus, showStill, showWorld } from "./stage.js";
import { Walk } from "./walk.js";
import { Controls, Server, Stream, explain } from "./worldreel.js";

const STORED_KEY = "worldreel.api-key.v1";
const RETRY_MS = 2000;
const BACK_S = 5;
const WILL_REPAINT = "This model will repaint your picture in its own style, so little of it will remain.";
const HAS_REPAINTED = "Your picture arrived whole. What you see is how this model repaints it.";

let model = null;
let stream = null;
let walk = null; // outlives its stream, until another has frames of its own
let replaces = null; // the token of the last stream, which may hold its slot if it never heard the stop
let motion = {};

const server = new Server({ key: sessionStorage.getItem(STORED_KEY) });
const images = new Images(showStartImage);
const controls = new Controls($("world"), (latest) => {
  stream?.drive(latest);
  showMotion(latest, controls.speed);
  motion = { ...latest, look: undefined };
});

function showError(failure) {
  const locked = failure?.code === "invalid_api_key";
  say($("error"), !failure || (locked && server.key === null) ? "" : explain(failure));
  if (locked) {
    $("unlock").hidden = false;
    $("api-key").select();
    $("unlock").scrollIntoView({ block: "nearest" });
  } else if (failure) {
    $("error").scrollIntoView({ block: "nearest" });
  }
}

function showButtons() {
  $("stop").disabled = $("apply").disabled = !stream;
  $("back").disabled = $("save-walk").disabled = $("continue").hidden = !walk;
  $("save").disabled = !walk?.recording.frames;
  if (!walk) return;
  const seconds = Math.round(walk.recording.frames / walk.start.fps);
  const length = `${Math.floor(seconds / 60)}:${String(seconds % 60).padStart(2, "0")}`;
  write($("saved-length"), walk.recording.trimmed ? `last ${length}` : length);
}

/** In the shape that the video will have: the server stretches an image to the model's own size, if it has one. */
function showStartImage({ file, picture, own }) {
  showError(null);
  showNotes([
    ...(picture ? [] : [`This browser cannot show ${file.name}, but the server can read it.`]),
    ...(own && model.repaints ? [WILL_REPAINT] : []),
  ]);
  if (stream) return;
  showStill(picture?.src, picture ? "" : file.name);
  if (picture && !model.native_size) setShape(picture.naturalWidth, picture.naturalHeight);
}

/** Starts a stream, in place of any that runs. Its frames go on `goesOn`, or else begin a new walk. */
function play(request, { goesOn = null, notes = [] } = {}) {
  stream?.stop({ keepSlot: true });
  showError(null);
  focusStage();
  const ledger = new Ledger();
  let hasFrames = false;
  const listener = {
    status: showStatus,
    refused: showError,
    started(start) {
      ledger.begin(start);
      showNotes([...notes, ...start.warnings.map((warning) => `Warning: ${warning}.`)]);
      say($("caption"), start.prompt);
    },
    video(metadata, bytes) {
      if (!hasFrames) takeUp(goesOn);
      hasFrames = true;
      walk.frame = stream.frame;
      walk.recording.add(bytes);
      if (metadata.ends_chunk) ledger.addChunk(metadata);
      showButtons();
    },
    shown(event) {
      if (event.total_ms !== null) ledger.addEvent(event);
      if (event.prompt !== undefined) say($("caption"), event.prompt);
    },
    ended(failure) {
      replaces = stream.start?.resume_token ?? replaces;
      if (hasFrames) walk.frame = stream.frame;
      stream = null;
      // A stream that takes this one's place keeps the keys that are held, and the mouse.
      queueMicrotask(() => stream || (controls.enabled = false));
      showStatus("idle", failure ? "" : "Stopped");
      showError(failure);
      showButtons();
    },
  };
  stream = new Stream(server, $("world"), { ...request, replaces }, listener);
  controls.enabled = model.takes_camera;
  if (model.takes_camera) stream.drive(motion);
  showButtons();
}

/** The stream's first frames have come. */
function takeUp(goesOn) {
  if (!goesOn) walk?.forget();
  walk = goesOn ?? new Walk();
  walk.start = stream.start;
  setShape(stream.start.width, stream.start.height);
  showWorld();
}

function start() {
  if (model.takes_image && !images.chosen) return showError(unusableImage("is missing; pick, drop or paste one"));
  const request = {
    prompt: $("prompt").value,
    size: $("size").value.trim() || null,
    seed: $("seed").value.trim() || null, // as text, since a JavaScript number would round a long one
    image: images.chosen?.file,
    chunk_frames: model.play_chunk_frames,
  };
  play(request, { notes: images.chosen?.own && model.repaints ? [HAS_REPAINTED] : [] });
}

function goBack(seconds) {
  stream?.stop({ keepSlot: true });
  play(walk.goBack(seconds), { goesOn: walk });
}

async function openWalk(file) {
  const words = (share) => `Uploading the walk… ${Math.floor(100 * share)}%`;
  try {
    showError(null);
    const { id } = await server.uploadWalk(file, (share) => showNotes([words(share)]));
    play({ walk: id });
  } catch (failure) {
    showError(failure);
  }
  showNotes([]);
}

function rememberWalk() {
  const shown = $("world").hidden ? $("preview").src : $("world").toDataURL("image/jpeg");
  walk?.remember({ replaces, picture: shown.startsWith("data:") ? shown : null });
}

async function offerLastWalk() {
  const last = await Walk.recall();
  if (!last) return;
  ({ walk, replaces } = last);
  setShape(walk.start.width, walk.start.height);
  if (last.picture) showStill(last.picture);
  showStatus("idle", "Your last walk is still here");
  showButtons();
}

async function loadModel() {
  const served = await server.model();
  const startImages = await Promise.all(served.start_images.map((path) => server.startImage(path)));
  $("unlock").hidden = true;
  showError(null);
  if (model) return;
  model = served;
  write($("model-name"), model.id);
  write($("model-description"), model.description);
  $("prompt").value ||= model.default_prompt ?? "";
  document.body.classList.toggle("steers", model.takes_camera);
  if (model.native_size) {
    $("size").placeholder = model.native_size;
    setShape(...model.native_size.split("x"));
  }
  if (model.takes_image) await images.offer(startImages);
  await offerLastWalk();
  $("start").disabled = $("open").disabled = false;
  $(walk ? "continue" : "start").focus({ preventScroll: true });
}

function connect() {
  loadModel().catch((failure) => {
    showError(failure);
    if (failure.code === "unreachable") setTimeout(connect, RETRY_MS);
  });
}

$("unlock").onsubmit = (event) => {
  event.preventDefault();
  server.key = $("api-key").value.trim();
  sessionStorage.setItem(STORED_KEY, server.key);
  connect();
};

$("setup").onsubmit = (event) => {
  event.preventDefault();
  if ($("start").disabled) return;
  if (!stream) return start();
  showError(null);
  focusStage();
  stream.changePrompt($("prompt").value);
};

$("prompt").onkeydown = (event) => {
  if (event.key === "Escape") focusStage();
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("setup").requestSubmit();
};

$("stop").onclick = () => {
  stream.stop();
  $(walk ? "continue" : "start").focus({ preventScroll: true });
};
$("continue").onclick = () => goBack(0);
$("back").onclick = () => goBack(BACK_S);
$("save").onclick = () => download(walk.recording.toBlob(), "worldreel.mp4");
$("save-walk").onclick = () =>
  server.walkFile(walk.start.session_id).then((file) => download(file, "worldreel.walk"), showError);

$("speed").oninput = ({ target }) => {
  controls.speed = target.valueAsNumber;
  write($("speed-shown"), `${target.value}×`);
};
$("speed").onpointerup = focusStage;
controls.addStick($("move"), "right", "forward");
controls.addStick($("look"), "yaw", "pitch");

const takeImage = (file) => images.take(file).catch(showError);
onPick("pick", "image-file", takeImage);
onPick("open", "walk-file", openWalk);
onDropOrPaste((file) => model && (/\.walk$/i.test(file.name) ? openWalk : takeImage)(file));

document.addEventListener("visibilitychange", rememberWalk); // a phone discards a hidden tab without another word
addEventListener("pagehide", () => {
  stream?.stop();
  rememberWalk();
});

connect();
