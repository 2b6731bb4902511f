// No walk is dropped: one that the page leaves is put away with its video, and can be had back.

import { $ } from "./dom.js";
import { Ledger } from "./ledger.js";
import { remember } from "./memory.js";
import { Recording } from "./recording.js";
import { Shelf } from "./shelf.js";
import { focusBeginning, state, update } from "./state.js";
import { newContext } from "./thumbnail.js";

const EARLIER_WALKS = 5;
const STILL_PIXELS = 832 * 480; // so that every walk's still fits in the tab's storage of 5 MB

function keepPicture(walk) {
  if (!walk || walk !== state.onCanvas) return;
  const { width, height } = $("world");
  const scale = Math.min(1, Math.sqrt(STILL_PIXELS / (width * height)));
  const still = newContext(Math.round(scale * width), Math.round(scale * height));
  still.drawImage($("world"), 0, 0, still.canvas.width, still.canvas.height);
  walk.picture = still.canvas.toDataURL("image/jpeg");
}

/** Its video leaves the memory, and stays on its shelf. */
function putAway(walk) {
  if (!walk) return;
  keepPicture(walk);
  walk.recording = new Recording(walk.recording.shelf);
  const earlier = [walk, ...state.earlier];
  for (const { recording } of earlier.splice(EARLIER_WALKS)) recording.shelf.remove();
  update({ earlier });
}

function takeSetup({ setup: { image, size = "", seed = "" } }) {
  update({ image: state.images.find(({ key }) => key === image) ?? state.image, size, seed });
}

/** The world has begun `walk`, in place of `previous`. */
export function beginWalk(world, walk, previous) {
  putAway(previous);
  const wasOpened = walk.start.first_frame > 0;
  walk.setup = wasOpened ? {} : { image: state.image?.key, size: state.size, seed: state.seed };
  walk.recording.shelf = new Shelf();
  takeSetup(walk);
  rememberWalks(world);
}

/** Shows `walk`, or with null what Start would begin from. The walk that was shown can be had back. */
export function switchTo(world, walk, options) {
  const previous = world.walk;
  world.switchTo(walk, options);
  const earlier = state.earlier.filter((other) => other !== walk);
  update({ earlier, status: "", error: null, warnings: [], ledger: new Ledger() });
  if (previous !== walk) putAway(previous);
  if (walk) takeSetup(walk);
  rememberWalks(world);
}

export async function bringBack(server, world, walk, status) {
  const [recording, isKept] = await Promise.all([
    Recording.from(walk.recording.shelf),
    server.hasWalk(walk.start.session_id),
  ]);
  if (walk === world.walk) return; // it was clicked twice
  switchTo(world, Object.assign(walk, { recording, expired: !isKept }));
  update({ status, draft: null });
  focusBeginning();
}

export function rememberWalks(world) {
  if (!state.ready) return; // what is stored has not been taken over yet
  keepPicture(world.walk);
  remember({ shown: world.walk, earlier: state.earlier, closing: state.closing });
}
