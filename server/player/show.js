// Shows the page's state. Nothing else writes to the stage, the fields or the buttons, so they cannot disagree.

import { $, make, say, write } from "./dom.js";
import { explain } from "./errors.js";

const WILL_REPAINT = "This model will repaint your picture in its own style, so little of it will remain.";
const HAS_REPAINTED = "Your picture arrived whole. What you see is how this model repaints it.";
const EXPIRED = "This walk has expired on the server. Its video can still be saved.";
const HINTS = {
  camera: "Click the picture for mouse look",
  keys: "This model takes only keys",
  none: "This model cannot be steered",
};

const listed = new WeakMap(); // from an element to the items that its children were made for

/** Makes the children anew only if the items have changed, since a new button has neither focus nor a finger on it. */
function list(element, items, makeChild) {
  const before = listed.get(element);
  if (before?.length === items.length && items.every((item, index) => item === before[index])) return;
  listed.set(element, items);
  element.replaceChildren(...items.map(makeChild));
}

function fill(field, text) {
  if (field.value !== text) field.value = text;
}

function minutes(seconds) {
  const whole = Math.round(seconds);
  return `${Math.floor(whole / 60)}:${String(whole % 60).padStart(2, "0")}`;
}

export function show(state, world) {
  showModel(state);
  showPicture(state, world);
  showMessages(state, world);
  showButtons(state, world);
  showFields(state, world);
  showSharing(state, world);
  showSticks(state);
  showEvents(state);
  showEarlierWalks(state);
}

function showModel({ model, locked }) {
  $("unlock").hidden = !locked;
  if (!model) return;
  write($("model-name"), model.id);
  write($("model-description"), model.description);
  document.body.dataset.input = model.input;
  write($("hint"), HINTS[model.input]);
  $("size").placeholder = model.native_size ?? "automatic";
  $("size").title = `Width x height, in multiples of ${model.size_multiple}, with no more pixels than ${model.max_size}`;
  $("images").hidden = !model.takes_image;
}

/** The world, or a still of a walk that is not on the canvas, or the image that Start would begin from. */
function showPicture({ model, image, onCanvas }, { walk }) {
  const live = walk !== null && walk === onCanvas;
  const still = walk ? walk.picture : image?.picture?.src;
  $("world").hidden = !live;
  $("preview").hidden = live || !still;
  if (!live && still && $("preview").src !== still) $("preview").src = still;
  say($("caption"), walk?.caption ?? (image && !image.picture ? image.file.name : ""));
  // The server stretches an image to the model's own size, if it has one.
  const imageSize = image?.picture ? [image.picture.naturalWidth, image.picture.naturalHeight] : null;
  const size = walk ? [walk.start.width, walk.start.height] : (model?.native_size?.split("x") ?? imageSize);
  if (size) document.documentElement.style.setProperty("--shape", size[0] / size[1]);
}

export function notesOf({ model, image, warnings, uploaded }, { walk }) {
  const ofImage = walk && walk.setup.image !== image?.key ? null : image;
  return [
    uploaded !== null && `Uploading the walk… ${Math.floor(100 * uploaded)}%`,
    !walk && image && !image.picture && `This browser cannot show ${image.file.name}, but the server can read it.`,
    ofImage?.own && model.repaints && (walk ? HAS_REPAINTED : WILL_REPAINT),
    ...warnings.map((warning) => `Warning: ${warning}.`),
  ].filter(Boolean);
}

function showMessages(state, world) {
  const { phase, status, error, dismissed } = state;
  document.body.dataset.state = world.playing ? phase : "idle";
  write($("status"), world.walk?.expired && !world.playing ? EXPIRED : status);
  say($("error"), error ? explain(error) : "");
  const notes = notesOf(state, world).filter((note) => !dismissed.includes(note));
  list($("notes"), notes, (note) => make("li", {}, note));
  $("notes").hidden = !notes.length;
  $("messages").classList.toggle("empty", !notes.length && !error);
}

function showButtons({ ready, draft }, { walk, playing, prompt }) {
  const canGoOn = walk !== null && !walk.expired;
  $("start").disabled = $("open").disabled = !ready;
  $("stop").disabled = !playing;
  $("back").disabled = $("save-walk").disabled = $("continue").hidden = !canGoOn;
  $("apply").disabled = !playing && !canGoOn;
  $("apply").classList.toggle("primary", !$("apply").disabled && draft !== null && draft !== prompt);
  $("save").disabled = !walk?.recording.frames;
  const length = walk?.recording.frames ? minutes(walk.recording.frames / walk.start.fps) : "";
  write($("saved-length"), walk?.recording.trimmed ? `last ${length}` : length);
}

function showFields({ draft, size, seed, speed, images, image }, { walk, playing, prompt, reproject }) {
  fill($("prompt"), draft ?? prompt);
  fill($("size"), size);
  fill($("seed"), seed);
  $("size").disabled = $("seed").disabled = playing;
  fill($("speed"), String(speed));
  write($("speed-shown"), `${speed}×`);
  $("reproject").checked = reproject;
  list($("choices"), images, ({ file, picture }) =>
    make("button", { type: "button", title: file.name }, picture ?? make("span", {}, `✓ ${file.name}`)),
  );
  const shownKey = walk ? walk.setup.image : image?.key;
  images.forEach(({ key }, index) => $("choices").children[index].setAttribute("aria-pressed", key === shownKey));
}

function showSharing({ shared, watchers }, { walk, playing }) {
  $("share").disabled = !playing || !walk;
  write($("watchers"), playing && watchers ? `${watchers} watching` : "");
  $("shared").hidden = !shared || shared.walk !== walk;
  fill($("link"), shared?.link ?? "");
  write($("link-note"), `${shared?.copied ? "Copied. " : ""}Anyone with this link can watch.`);
}

/** The sticks follow the camera's motion, whatever it comes from. */
function showSticks({ motion: { forward = 0, right = 0, yaw = 0, pitch = 0 }, speed }) {
  for (const [id, across, up] of [
    ["move", right / speed, forward / speed],
    ["look", yaw, pitch],
  ]) {
    $(id).style.setProperty("--across", across);
    $(id).style.setProperty("--up", up);
    $(id).classList.toggle("held", Boolean(across || up));
  }
}

function showEvents({ phrases, heldEvents }) {
  phrases.forEach((phrase, index) => {
    const button = $("event-keys").children[index];
    button.hidden = !phrase.trim();
    button.setAttribute("aria-pressed", heldEvents.includes(index + 1));
    write(button.lastChild, phrase);
    fill($("phrases").children[index].lastChild, phrase);
  });
}

function showEarlierWalks({ earlier }) {
  $("walks").hidden = !earlier.length;
  list($("walks"), earlier, ({ picture, prompt, frame, start }) => {
    const name = `Earlier walk: ${prompt}`;
    const still = picture ? make("img", { src: picture, alt: "", draggable: false }) : "";
    const label = make("small", {}, `Earlier ${minutes(frame / start.fps)}`);
    return make("button", { type: "button", title: name, ariaLabel: name }, still, label);
  });
}
