/** A text that outlives a reload, unless the browser blocks storage. */
export class Setting {
  #key;
  #storage;
  #value = "";

  /**
   * @param {string} key
   * @param {"localStorage" | "sessionStorage"} storage
   */
  constructor(key, storage) {
    this.#key = key;
    try {
      this.#storage = window[storage];
      this.#value = this.#storage.getItem(key) ?? "";
    } catch {
      this.#storage = undefined;
    }
  }

  get value() {
    return this.#value;
  }

  set value(text) {
    this.#value = text;
    if (text) this.#storage?.setItem(this.#key, text);
    else this.#storage?.removeItem(this.#key);
  }
}
