// The page: what its fields, its buttons and its world do to the state.

import { $ } from "./dom.js";
import { beginWalk, bringBack, rememberWalks, switchTo } from "./earlier.js";
import { unusableImage } from "./errors.js";
import { download, onDropOrPaste, onPick } from "./files.js";
import { readImage } from "./images.js";
import { Ledger } from "./ledger.js";
import { recall } from "./memory.js";
import { addEventKeys, phrasesOf } from "./phrases.js";
import { notesOf, show } from "./show.js";
import { fail, focusBeginning, focusStage, onUpdate, state, update } from "./state.js";
import { Controls, Server, World } from "./worldreel.js";

const STORED_KEY = "worldreel.api-key.v1";
const RETRY_MS = 2000;
const BACK_S = 5;
const OWN_IMAGES = 3;

let previousImage = null; // for when the server refuses the chosen one

// A back end sends a user here with /#token=TOKEN. It is taken out of the address, which people copy and share.
const token = new URLSearchParams(location.hash.slice(1)).get("token");
if (token) {
  sessionStorage.setItem(STORED_KEY, token);
  history.replaceState(null, "", location.pathname + location.search);
}
addEventListener("hashchange", () => location.hash.includes("token=") && location.reload());

const server = new Server({ key: sessionStorage.getItem(STORED_KEY) });
const world = new World(server, $("world"), {
  status: (phase, status) => update({ phase, status }),
  started(start) {
    state.ledger.begin(start);
    promptTaken(start.warnings);
  },
  resumed: () => update({ error: null }),
  prompted: (_, warnings) => promptTaken(warnings),
  walkBegan: (walk, previous) => beginWalk(world, walk, previous),
  video(metadata) {
    if (metadata.ends_chunk) state.ledger.addChunk(metadata);
    update({ onCanvas: world.walk });
  },
  shown(input) {
    if (input.total_ms !== null) state.ledger.addEvent(input);
    update();
  },
  watchers: (watchers) => update({ watchers }),
  looked: (ms) => state.ledger.addLook(ms),
  refused: fail,
  ended(failure) {
    update({ status: failure ? "" : "Stopped" });
    if (failure) fail(failure);
    if (failure?.param?.startsWith("image_")) withdrawImage();
    rememberWalks(world);
  },
});
const controls = new Controls(
  $("world"),
  (motion) => {
    if (state.model.takes_camera) world.drive(motion);
    update({ motion });
  },
  (heldEvents) => {
    world.holdEvents(heldEvents.map((number) => state.phrases[number - 1].trim()).filter(Boolean));
    update({ heldEvents });
  },
);

function promptTaken(warnings) {
  update({ warnings, draft: state.draft === world.prompt ? null : state.draft });
}

// Playing

/** Call when a stream has been asked for. */
function beginPlay() {
  update({ error: null, warnings: [], ledger: new Ledger() });
  focusStage();
}

function start() {
  if (state.model.takes_image && !state.image) return fail(unusableImage("is missing; pick, drop or paste one"));
  world.start({
    prompt: state.draft ?? world.prompt,
    size: state.size.trim() || null,
    seed: state.seed.trim() || null, // as text, since a JavaScript number would round a long one
    image: state.image?.file,
  });
  beginPlay();
}

/** Enter in the prompt: it applies to whatever the page shows. */
function applyPrompt() {
  if (!world.playing && (!world.walk || world.walk.expired)) return start();
  world.changePrompt(state.draft ?? world.prompt);
  if (world.playing) {
    update({ error: null });
    focusStage();
  } else {
    world.continue();
    beginPlay();
  }
}

async function openWalk(file) {
  try {
    update({ error: null });
    await world.open(file, (uploaded) => update({ uploaded }));
    beginPlay();
  } catch (failure) {
    fail(failure);
  }
  update({ uploaded: null });
}

async function saveWalk() {
  const { walk } = world;
  try {
    download(await world.walkFile(), "worldreel.walk");
  } catch (failure) {
    walk.expired = failure.code === "not_found";
    fail(failure);
  }
}

async function share() {
  const { walk } = world;
  try {
    const link = await world.watchLink();
    update({ shared: { walk, link, copied: false } });
    // Only a secure page has a clipboard, and the browser may refuse it.
    const copied = await navigator.clipboard?.writeText(link).then(() => true, () => false);
    update({ shared: { walk, link, copied } });
    if (copied) focusStage();
    else queueMicrotask(() => $("link").select());
  } catch (failure) {
    fail(failure);
  }
}

// What Start begins from

/** A picture, a size and a seed belong to a new walk. If one was playing, the new one takes its place. */
function changeSetup(changes) {
  const wasPlaying = world.playing;
  switchTo(world, null, { keepSlot: true });
  update(changes);
  if (wasPlaying) start();
}

function chooseImage(image) {
  if (image !== state.image) previousImage = state.image;
  changeSetup({ image, dismissed: [] });
}

async function takeImage(file) {
  if (!state.model.takes_image) throw unusableImage("this model does not start from one");
  const image = await readImage(file, true);
  const others = state.images.filter(({ key }) => key !== image.key);
  const kept = others.filter(({ own }) => own).slice(1 - OWN_IMAGES);
  const images = [...others.filter(({ own }) => !own), ...kept, image];
  for (const old of state.images) if (!images.includes(old)) URL.revokeObjectURL(old.picture?.src);
  update({ images });
  chooseImage(image);
}

function withdrawImage() {
  const images = state.images.filter((image) => image !== state.image || !image.own);
  update({ images, image: images.includes(previousImage) ? previousImage : (images[0] ?? null) });
}

// Loading

async function load() {
  const model = await server.model();
  const files = await Promise.all(model.start_images.map((path) => server.startImage(path)));
  const images = await Promise.all(files.map((file) => readImage(file, false)));
  update({ locked: false, error: null });
  if (state.model) return;
  world.prompt = model.default_prompt ?? "";
  controls.mouse = model.input === "camera";
  update({ model, images, image: images[0] ?? null, phrases: phrasesOf(model) });

  const { shown, earlier } = await recall();
  update({ earlier });
  if (shown) await bringBack(server, world, shown, "Your last walk is still here");
  update({ ready: true });
  rememberWalks(world);
  focusBeginning();
}

function connect() {
  load().catch((failure) => {
    fail(failure);
    if (failure.code === "unreachable") setTimeout(connect, RETRY_MS);
  });
}

// What each field and button does

/** Calls `act` with the place of the child of `id` that was clicked. */
function onChildClick(id, act) {
  $(id).onclick = ({ target }) => {
    const index = [...$(id).children].findIndex((child) => child.contains(target));
    if (index >= 0) act(index);
  };
}

$("unlock").onsubmit = (event) => {
  event.preventDefault();
  server.key = $("api-key").value.trim();
  sessionStorage.setItem(STORED_KEY, server.key);
  connect();
};
$("setup").onsubmit = (event) => {
  event.preventDefault();
  if (!state.ready) return;
  if (event.submitter === $("start") && !world.playing) start();
  else applyPrompt();
};
$("prompt").oninput = ({ target }) => update({ draft: target.value });
$("prompt").onkeydown = (event) => {
  if (event.key === "Escape") focusStage();
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("setup").requestSubmit();
};
for (const name of ["size", "seed"]) $(name).oninput = ({ target }) => changeSetup({ [name]: target.value });

$("stop").onclick = () => {
  world.stop();
  focusBeginning();
};
$("continue").onclick = () => $("setup").requestSubmit();
$("back").onclick = () => {
  world.rewind(BACK_S);
  beginPlay();
};
$("save").onclick = () => download(world.videoFile(), "worldreel.mp4");
$("save-walk").onclick = saveWalk;
$("share").onclick = share;
$("link").onkeydown = (event) => {
  if (event.key === "Enter") event.preventDefault(); // which would submit the prompt
};
$("dismiss").onclick = () => update({ error: null, dismissed: notesOf(state, world) });
onChildClick("choices", (index) => chooseImage(state.images[index]));
onChildClick("walks", (index) => bringBack(server, world, state.earlier[index], "Stopped"));

const takeFile = (file) => state.ready && (/\.walk$/i.test(file.name) ? openWalk(file) : takeImage(file).catch(fail));
onPick("pick", "image-file", takeFile);
onPick("open", "walk-file", openWalk);
onDropOrPaste(takeFile);

$("speed").oninput = ({ target }) => update({ speed: (controls.speed = target.valueAsNumber) });
$("speed").onpointerup = focusStage;
world.reproject = new URLSearchParams(location.search).get("reproject") !== "0";
$("reproject").onchange = ({ target }) => {
  world.reproject = target.checked;
  history.replaceState(null, "", target.checked ? location.pathname : "?reproject=0");
  update();
};
$("full-screen").hidden = !document.fullscreenEnabled;
$("full-screen").onclick = () => {
  if (document.fullscreenElement) document.exitFullscreen();
  else $("stage").requestFullscreen();
  focusStage();
};
controls.addStick($("move"), "right", "forward");
controls.addStick($("look"), "yaw", "pitch");
addEventKeys(controls);

// A phone discards a hidden tab without another word.
document.addEventListener("visibilitychange", () => rememberWalks(world));
for (const type of ["pagehide", "pageshow"]) {
  addEventListener(type, () => {
    update({ closing: type === "pagehide" });
    rememberWalks(world);
  });
}

onUpdate(() => {
  controls.enabled = world.playing;
  show(state, world);
});
update();
connect();
