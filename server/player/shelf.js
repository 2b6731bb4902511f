// Numbered pieces of video in the browser's own database. Where that is refused or full, only a reload loses them.

const STORE = "pieces";
const KEPT_MS = 24 * 3600 * 1000; // a tab that closes cannot clear its shelf, so a later visit does

const settled = (request) =>
  new Promise((resolve, reject) =>
    Object.assign(request, { onsuccess: () => resolve(request.result), onerror: reject }),
  );

const database = (async () => {
  const request = indexedDB.open("worldreel", 1);
  request.onupgradeneeded = () => request.result.createObjectStore(STORE);
  return settled(request);
})();

function withStore(action) {
  const store = (opened) => opened.transaction(STORE, "readwrite", { durability: "relaxed" }).objectStore(STORE);
  return database.then((opened) => settled(action(store(opened)))).catch(() => null);
}

withStore((store) => store.delete(IDBKeyRange.upperBound([Date.now() - KEPT_MS])));

export class Shelf {
  /** `id` is the time at which it was begun, with a fraction that tells apart those of one millisecond. */
  constructor(id = Date.now() + Math.random()) {
    this.id = id;
  }

  async read() {
    return (await withStore((store) => store.getAll(this.#range(-Infinity, Infinity)))) ?? [];
  }

  /** Returns a new shelf with the same pieces. */
  async copy() {
    const copy = new Shelf();
    await withStore((store) => {
      const request = store.openCursor(this.#range(-Infinity, Infinity));
      request.addEventListener("success", () => {
        const cursor = request.result;
        if (!cursor) return;
        store.put(cursor.value, [copy.id, cursor.key[1]]);
        cursor.continue();
      });
      return request;
    });
    return copy;
  }

  put(place, bytes) {
    withStore((store) => store.put(bytes, [this.id, place]));
  }

  /** From `first` up to, but without, `end`. */
  remove(first = -Infinity, end = Infinity) {
    if (first < end) withStore((store) => store.delete(this.#range(first, end)));
  }

  #range(first, end) {
    return IDBKeyRange.bound([this.id, first], [this.id, end], false, true);
  }
}
