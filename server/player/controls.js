// The keyboard, the mouse, gamepads and sticks on the screen, added up to one motion of the camera. And the keys 1 to 9.

import { clamp, plus } from "./geometry.js";

// By position, so the same fingers work on every keyboard layout.
const KEYS = {
  KeyW: { forward: 1 },
  KeyA: { right: -1 },
  KeyS: { forward: -1 },
  KeyD: { right: 1 },
  ArrowUp: { pitch: 1 },
  ArrowLeft: { yaw: -1 },
  ArrowDown: { pitch: -1 },
  ArrowRight: { yaw: 1 },
};
const EVENT_KEY = /^(?:Digit|Numpad)([1-9])$/;
const POLL_MS = 16; // for gamepads, which send no events
const TAP_MS = 250; // a press by Enter or a screen reader has no length of its own
const DEGREES_PER_PIXEL = 0.1;
const DEAD_ZONE = 0.15;
const STICK_REACH = 0.3; // of a stick's width: from its middle to where it counts in full

const TYPED_IN = "input:not([type=range], [type=checkbox], [type=button]), textarea, select, [contenteditable]";

const isTypedIn = (element) => element.matches?.(TYPED_IN);
const usesKey = (element, code) =>
  isTypedIn(element) || (code.startsWith("Arrow") && element.matches?.("input[type=range]"));
const amountsOf = (code) => KEYS[code] ?? (EVENT_KEY.test(code) ? { event: Number(code.at(-1)) } : null);

/** A stick never rests at quite 0, and a hand is never quite still. */
function steady(tilt) {
  const amount = Math.max(0, Math.abs(clamp(tilt, 1)) - DEAD_ZONE) / (1 - DEAD_ZONE);
  return (Math.sign(tilt) * Math.round(20 * amount)) / 20;
}

function gamepads() {
  const pads = [...(navigator.getGamepads?.() ?? [])].filter((pad) => pad?.mapping === "standard");
  return pads.map(({ axes }) => ({
    right: steady(axes[0]),
    forward: -steady(axes[1]),
    yaw: steady(axes[2]),
    pitch: -steady(axes[3]),
  }));
}

export class Controls {
  speed = 1; // of walking
  mouse = true; // whether a click on the picture takes the mouse, to look with
  #picture;
  #onMotion;
  #onEvents;
  #held = new Map(); // from a key's code or a pointer's id to its amounts
  #look = [0, 0];
  #told = "0,0,0,0";
  #toldEvents = "";
  #poller = null;

  /** `onMotion` gets what World.drive takes. `onEvents` gets the numbers of the keys 1 to 9 that are down. */
  constructor(picture, onMotion, onEvents = null) {
    this.#picture = picture;
    this.#onMotion = onMotion;
    this.#onEvents = onEvents;
    addEventListener("keydown", (event) => this.#keyDown(event));
    addEventListener("keyup", ({ code }) => this.#release(code));
    addEventListener("blur", () => this.#releaseAll());
    addEventListener("focusin", ({ target }) => isTypedIn(target) && this.#releaseAll());
    // A browser that acts on Escape itself, or opens its menu, keeps the keyup of any key that is down.
    addEventListener("contextmenu", (event) => event.defaultPrevented || this.#releaseAll());
    document.addEventListener("pointerlockchange", () => document.pointerLockElement || this.#releaseAll());
    document.addEventListener("fullscreenchange", () => document.fullscreenElement || this.#releaseAll());
    picture.addEventListener("pointerdown", ({ pointerType, button }) => {
      if (!this.#poller || !this.mouse || pointerType !== "mouse" || button !== 0) return;
      picture.requestPointerLock()?.catch(() => {}); // refused for a moment after Escape; the next click works
    });
    picture.addEventListener("mousemove", ({ movementX, movementY }) => {
      if (document.pointerLockElement !== picture) return;
      this.#look = plus(this.#look, [movementX * DEGREES_PER_PIXEL, -movementY * DEGREES_PER_PIXEL]);
      this.#tell();
    });
  }

  /** Off at first. While it is off, the arrow keys scroll the page as usual. */
  set enabled(enabled) {
    if (Boolean(enabled) === (this.#poller !== null)) return;
    clearInterval(this.#poller);
    this.#poller = enabled ? setInterval(() => this.#tell(), POLL_MS) : null;
    if (enabled) return;
    if (document.pointerLockElement === this.#picture) document.exitPointerLock();
    this.#releaseAll();
  }

  /** Makes `element` a stick for two amounts. Buttons in it may name a key in `data-key`. */
  addStick(element, across, up) {
    const tilt = ({ pointerId, clientX, clientY }) => {
      const { x, y, width, height } = element.getBoundingClientRect();
      const amount = (pixels) => steady(pixels / (STICK_REACH * width));
      this.#held.set(pointerId, { [across]: amount(clientX - x - width / 2), [up]: amount(y + height / 2 - clientY) });
    };
    this.#holdWithPointer(element, tilt);
    element.onpointermove = (event) => this.#held.has(event.pointerId) && tilt(event);
  }

  /** Makes `element` a button that is held like the key that its `data-key` names. */
  addKey(element) {
    this.#holdWithPointer(element, ({ pointerId }) => this.#held.set(pointerId, amountsOf(element.dataset.key)));
  }

  #holdWithPointer(element, hold) {
    element.onpointerdown = (event) => {
      if (event.button !== 0) return;
      element.setPointerCapture(event.pointerId);
      hold(event);
      this.#tell();
    };
    element.onpointerup = element.onpointercancel = ({ pointerId }) => this.#release(pointerId);
    element.oncontextmenu = (event) => event.preventDefault(); // a long touch is a held key
    element.onclick = ({ detail, target }) => {
      if (detail > 0 || !target.dataset.key) return;
      this.#press(target.dataset.key);
      setTimeout(() => this.#release(target.dataset.key), TAP_MS);
    };
  }

  #keyDown(event) {
    // macOS sends no keyup while Command is down.
    if (event.ctrlKey || event.metaKey || event.altKey) return this.#releaseAll();
    const isOurs = event.code in KEYS || (this.#onEvents && EVENT_KEY.test(event.code));
    if (!this.#poller || !isOurs || usesKey(event.target, event.code)) return;
    event.preventDefault();
    this.#press(event.code);
  }

  #press(code) {
    this.#held.set(code, amountsOf(code));
    this.#tell();
  }

  #release(source) {
    if (this.#held.delete(source)) this.#tell();
  }

  #releaseAll() {
    this.#held.clear();
    this.#tell();
  }

  #tell() {
    const sources = this.#poller ? [...this.#held.values(), ...gamepads()] : [];
    this.#tellEvents(sources);
    this.#tellMotion(sources);
  }

  #tellEvents(sources) {
    const numbers = [...new Set(sources.flatMap(({ event }) => event ?? []))].sort();
    if (numbers.join() === this.#toldEvents) return;
    this.#toldEvents = numbers.join();
    this.#onEvents?.(numbers);
  }

  #tellMotion(sources) {
    const total = (name) => clamp(sources.reduce((sum, amounts) => sum + (amounts[name] ?? 0), 0), 1);
    const motion = {
      forward: this.speed * total("forward"),
      right: this.speed * total("right"),
      yaw: total("yaw"),
      pitch: total("pitch"),
    };
    const held = Object.values(motion).join();
    if (this.#look.some(Boolean)) motion.look = this.#look;
    if (held === this.#told && !motion.look) return;
    this.#told = held;
    this.#look = [0, 0];
    this.#onMotion(motion);
  }
}
