// Text only ever reaches the page through textContent, so nothing that is typed or received becomes markup.

export const $ = (id) => document.getElementById(id);

export function make(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

/** Leaves equal text alone, so that a screen reader does not say it again. */
export function write(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

/** The same, for an element that is hidden while it has nothing to say. */
export function say(element, text) {
  write(element, text);
  element.hidden = !text;
}
