// The keyboard, the mouse, gamepads and sticks on the screen, added up to one motion of the camera.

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
const POLL_MS = 33; // keys are told at once, and what moves smoothly this often
const DEGREES_PER_PIXEL = 0.1;
const DEAD_ZONE = 0.15;
const STICK_REACH = 0.3; // of a stick's width: from its middle to where it counts in full

const takesKeys = (element) => element.matches?.("input, textarea, select, [contenteditable]");
const clamp = (amount) => Math.max(-1, Math.min(1, amount));

/** A stick never rests at quite 0, and a hand is never quite still. */
function steady(tilt) {
  const amount = Math.max(0, Math.abs(clamp(tilt)) - DEAD_ZONE) / (1 - DEAD_ZONE);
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
  #picture;
  #onMotion;
  #held = new Map(); // from a key's code or a pointer's id to its amounts
  #look = [0, 0];
  #told = "0,0,0,0";
  #poller = null;

  /** A click on `picture` takes the mouse. `onMotion` gets what Stream.drive takes. */
  constructor(picture, onMotion) {
    this.#picture = picture;
    this.#onMotion = onMotion;
    addEventListener("keydown", (event) => this.#keyDown(event));
    addEventListener("keyup", ({ code }) => this.#release(code));
    addEventListener("blur", () => this.#releaseAll());
    addEventListener("focusin", ({ target }) => takesKeys(target) && this.#releaseAll());
    picture.addEventListener("pointerdown", ({ pointerType, button }) => {
      // A browser refuses for a moment after Escape, and then the next click works.
      if (this.#poller && pointerType === "mouse" && button === 0) picture.requestPointerLock()?.catch(() => {});
    });
    picture.addEventListener("mousemove", ({ movementX, movementY }) => {
      if (document.pointerLockElement !== picture) return;
      this.#look = [this.#look[0] + movementX * DEGREES_PER_PIXEL, this.#look[1] - movementY * DEGREES_PER_PIXEL];
    });
  }

  /** Off at first. While it is off, the arrow keys scroll the page as usual. */
  set enabled(enabled) {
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
    element.onpointerdown = (event) => {
      if (event.button !== 0) return;
      element.setPointerCapture(event.pointerId);
      tilt(event);
      this.#tell();
    };
    element.onpointermove = (event) => this.#held.has(event.pointerId) && tilt(event);
    element.onpointerup = element.onpointercancel = ({ pointerId }) => this.#release(pointerId);
    element.oncontextmenu = (event) => event.preventDefault(); // a long touch is a held key
    element.onclick = ({ detail, target }) => {
      if (detail > 0 || !target.dataset.key) return;
      // Enter or a screen reader pressed it. The server turns a tap into one step.
      this.#press(target.dataset.key);
      this.#release(target.dataset.key);
    };
  }

  #keyDown(event) {
    // macOS sends no keyup while Command is down.
    if (event.ctrlKey || event.metaKey || event.altKey) return this.#releaseAll();
    if (!this.#poller || !(event.code in KEYS) || takesKeys(event.target)) return;
    event.preventDefault();
    this.#press(event.code);
  }

  #press(code) {
    this.#held.set(code, KEYS[code]);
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
    const total = (name) => clamp(sources.reduce((sum, amounts) => sum + (amounts[name] ?? 0), 0));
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
