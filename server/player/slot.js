// Hands a stream's slot from a page to the same page reloaded. Firefox closes a socket before the page can say
// "stop" on it, and the server then keeps the slot for a resume, so the new page would queue behind the old one.

const storedAs = (server) => `worldreel.slot.v1.${server.address}`;

function withStorage(action) {
  try {
    return action(sessionStorage);
  } catch {
    return null; // an embedded page may be denied storage
  }
}

/** Returns the resume token that the last page left, or null. It is there for one taker. */
export function takeSlot(server) {
  const token = withStorage((storage) => storage.getItem(storedAs(server)));
  withStorage((storage) => storage.removeItem(storedAs(server)));
  return token;
}

/** Only for a page that is closing: a duplicated tab gets a copy of the storage, and must not take an open page's slot. */
export function leaveSlot(server, resumeToken) {
  if (resumeToken) withStorage((storage) => storage.setItem(storedAs(server), resumeToken));
}
