// The camera keys that are held, on the keyboard or on the screen.

// By position, so the same fingers work on every keyboard layout.
const ACTIONS = {
  KeyW: "w",
  KeyA: "a",
  KeyS: "s",
  KeyD: "d",
  ArrowUp: "i",
  ArrowLeft: "j",
  ArrowDown: "k",
  ArrowRight: "l",
};

const takesText = (element) => element.matches?.("input, textarea");

export class Keys {
  #held = new Map(); // from a key's code or a pointer's id to its action
  #told = "";
  #enabled = false;
  #buttons;
  #onChange;

  constructor(buttons, onChange) {
    this.#buttons = buttons;
    this.#onChange = onChange;
    addEventListener("keydown", (event) => this.#keyDown(event));
    addEventListener("keyup", ({ code }) => this.#release(code));
    addEventListener("pointerup", ({ pointerId }) => this.#release(pointerId));
    addEventListener("pointercancel", ({ pointerId }) => this.#release(pointerId));
    addEventListener("blur", () => this.#releaseAll());
    addEventListener("focusin", ({ target }) => takesText(target) && this.#releaseAll());
    for (const button of buttons) this.#watch(button);
  }

  get actions() {
    return [...new Set(this.#held.values())].sort();
  }

  /** While it is off, the arrow keys scroll the page as usual. */
  set enabled(enabled) {
    this.#enabled = enabled;
    if (!enabled) this.#releaseAll();
  }

  #keyDown(event) {
    // macOS sends no keyup while Command is down.
    if (event.ctrlKey || event.metaKey || event.altKey) return this.#releaseAll();
    if (!this.#enabled || !(event.code in ACTIONS) || takesText(event.target)) return;
    event.preventDefault();
    this.#press(event.code, ACTIONS[event.code]);
  }

  #watch(button) {
    const { action } = button.dataset;
    button.onpointerdown = (event) => event.button === 0 && this.#press(event.pointerId, action);
    button.oncontextmenu = (event) => event.preventDefault(); // a long touch is a held key
    button.onclick = ({ detail }) => {
      if (detail > 0) return;
      // Enter or a screen reader pressed it. The server turns a tap into one step.
      this.#press(button, action);
      this.#release(button);
    };
  }

  #press(source, action) {
    if (this.#enabled) this.#held.set(source, action);
    this.#changed();
  }

  #release(source) {
    this.#held.delete(source);
    this.#changed();
  }

  #releaseAll() {
    this.#held.clear();
    this.#changed();
  }

  #changed() {
    const { actions } = this;
    if (actions.join("") === this.#told) return;
    this.#told = actions.join("");
    for (const button of this.#buttons) button.setAttribute("aria-pressed", actions.includes(button.dataset.action));
    this.#onChange(actions);
  }
}
