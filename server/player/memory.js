// What a tab remembers through a reload: its walks, in sessionStorage, and their videos, on shelves.

import { Recording } from "./recording.js";
import { Shelf } from "./shelf.js";
import { Walk } from "./walk.js";

const STORED = "worldreel.walks.v2";
const STORED_V1 = "worldreel.walk.v1"; // one walk: {shelf, start, frame, replaces, picture}

/** `closing` says that this page is done with the shelves, so the one that follows may have them. */
export function remember({ shown, earlier, closing }) {
  const pack = ({ recording, ...walk }) => ({ ...walk, shelf: recording.shelf.id });
  const stored = { shown: shown && pack(shown), earlier: earlier.map(pack), closing };
  sessionStorage.removeItem(STORED_V1);
  sessionStorage.setItem(STORED, JSON.stringify(stored));
}

/** Returns `{shown, earlier}`. The walks' videos are still on their shelves. */
export async function recall() {
  const { shown, earlier, closing } = JSON.parse(sessionStorage.getItem(STORED)) ?? fromVersion1();
  // A duplicated tab starts with a copy of the storage of a page that is still open, and must leave that page alone.
  const unpack = async ({ shelf: id, ...walk }) => {
    const shelf = closing ? new Shelf(id) : await new Shelf(id).copy();
    return Object.assign(new Walk(), walk, { recording: new Recording(shelf) });
  };
  return {
    shown: shown && (await unpack(shown)),
    earlier: await Promise.all(earlier.map(unpack)),
  };
}

function fromVersion1() {
  const { shelf, start, frame, picture } = JSON.parse(sessionStorage.getItem(STORED_V1)) ?? {};
  const shown = start ? { shelf, start, frame, picture, prompt: start.prompt, caption: start.prompt } : null;
  return { shown, earlier: [], closing: false };
}
