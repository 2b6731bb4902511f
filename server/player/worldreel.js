// What another page imports to play a world. docs/player.md describes it.

export { Server } from "./api.js";
export { Controls } from "./controls.js";
export { explain } from "./errors.js";
export { Stream } from "./stream.js";
export { Watcher } from "./watcher.js";
export { World } from "./world.js";
