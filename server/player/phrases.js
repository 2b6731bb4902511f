// The phrases that the keys 1 to 9 add to the prompt. They begin as the model's own, and the browser remembers edits.

import { $, make } from "./dom.js";
import { focusStage, state, update } from "./state.js";

const storedPhrases = (model) => `worldreel.events.v1.${model.id}`;

export function phrasesOf(model) {
  const phrases = JSON.parse(localStorage.getItem(storedPhrases(model))) ?? model.events;
  return state.phrases.map((_, index) => phrases[index] ?? "");
}

/** Gives each key a button on the stage, and a field to edit its phrase in. */
export function addEventKeys(controls) {
  for (let number = 1; number <= state.phrases.length; number++) {
    const button = make("button", { hidden: true }, make("kbd", {}, String(number)), " ", make("span"));
    button.dataset.key = `Digit${number}`;
    controls.addKey($("event-keys").appendChild(button));
    const field = make("input", { autocomplete: "off", ariaLabel: `Event ${number}` });
    field.oninput = () => {
      update({ phrases: state.phrases.with(number - 1, field.value) });
      if (state.model) localStorage.setItem(storedPhrases(state.model), JSON.stringify(state.phrases));
    };
    field.onkeydown = ({ key, isComposing }) => {
      if (["Enter", "Escape"].includes(key) && !isComposing) focusStage();
    };
    $("phrases").append(make("label", {}, make("kbd", {}, String(number)), field));
  }
}
