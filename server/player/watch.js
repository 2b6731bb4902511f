// The watch page. Its address names a session, and it shows that world for as long as anyone plays it.

import { Server } from "./api.js";
import { $, say } from "./dom.js";
import { explain } from "./errors.js";
import { Watcher } from "./watcher.js";

const sessionId = new URLSearchParams(location.search).get("session");
const token = new URLSearchParams(location.hash.slice(1)).get("token");

const LINK_FAULTS = {
  not_found: "The server has no world at this link.",
  invalid_api_key: "This link has expired, was withdrawn, or is cut short. Ask for a new one.",
  token_expired: "This link has expired. Ask for a new one.",
  token_revoked: "This link was withdrawn.",
};

const listener = {
  status(state, words) {
    if (state === "playing") $("world").hidden = false;
    say($("status"), state === "playing" ? "" : words);
  },
  watchers(count) {
    say($("watchers"), count ? `${count} watching` : "");
    document.title = count ? `Worldreel (${count} watching)` : "Worldreel";
  },
  ended: (failure) => say($("status"), LINK_FAULTS[failure.code] ?? explain(failure)),
};

if (sessionId) new Watcher(new Server({ key: token }), $("world"), sessionId, listener);
else say($("status"), "This link names no world. Press Share in the player to get one.");

addEventListener("hashchange", () => location.reload()); // a new link to the same world differs only in its token
$("world").ondblclick = () => {
  if (document.fullscreenElement) document.exitFullscreen();
  else document.documentElement.requestFullscreen();
};
