// Answers on their way to the server. The browser keeps each until the server has stored it.

import { request, Unreachable } from "workbench/server.js";

export class Outbox extends EventTarget {
  #prefix;
  #sending = Promise.resolve();
  #count = 0;
  /** Why the server refused the last answer, if it did. */
  refusal = "";
  /** Why the waiting answers could not be stored yet. */
  obstacle = "";

  /** @param {string} run */
  constructor(run) {
    super();
    this.#prefix = `mcbm-answer-${run}-`;
  }

  #keys() {
    return Object.keys(localStorage)
      .filter((key) => key.startsWith(this.#prefix))
      .sort();
  }

  /** @returns {Answer[]} */
  get waiting() {
    return this.#keys().flatMap((key) => JSON.parse(localStorage.getItem(key) ?? "[]"));
  }

  /** @param {Answer} answer */
  add(answer) {
    const order = `${Date.now()}-${String(this.#count++).padStart(6, "0")}`;
    localStorage.setItem(this.#prefix + order, JSON.stringify({ ...answer, id: crypto.randomUUID() }));
    this.send();
  }

  /** Send all that waits, in order, and one tab at a time. */
  send() {
    this.#sending = this.#sending.then(async () => await navigator.locks.request(this.#prefix, () => this.#sendAll()));
    return this.#sending;
  }

  /** @param {string} obstacle */
  #note(obstacle) {
    if (obstacle === this.obstacle) return;
    this.obstacle = obstacle;
    this.dispatchEvent(new Event("sent"));
  }

  async #sendAll() {
    for (const key of this.#keys()) {
      try {
        await request("answers", JSON.parse(localStorage.getItem(key) ?? "{}"));
        this.refusal = "";
      } catch (error) {
        const { message } = /** @type {Error} */ (error);
        if (error instanceof Unreachable) return this.#note(message);
        this.refusal = message;
      }
      this.obstacle = "";
      localStorage.removeItem(key);
      this.dispatchEvent(new Event("sent"));
    }
  }
}
