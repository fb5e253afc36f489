// A prompt and its reply in the playground: what is kept of them, and how they are shown.

import { element, failure, listItems, warningList } from "./dom.js";
import { showFailure } from "./failures.js";
import { contentOf, thumbnail } from "./pictures.js";
import { appendPiece } from "./tokens.js";
import { plainNames } from "./wording.js";

export class Turn {
  #record;
  #reply = element("div", { className: "turn reply" });
  #thoughts = element("span", { className: "thoughts" });
  #answer = element("span", { className: "answer" });
  #warnings = warningList([]);
  #caption = element("span", {});
  #failure = element("div", {});

  // Takes {chat, prompt, pictures, model} for a new turn, or what `toJSON` gave for an old one.
  // The notes say "stopped" until the reply ends, which is what a reload of the page makes true.
  constructor({ chat, prompt, pictures = [], model, thoughts = "", pieces = [], warnings = [], notes = ["stopped"], error = null }) {
    this.#record = { chat, prompt, pictures, model, thoughts: "", pieces: [], warnings: [], notes, error };
    const footer = element("footer", { className: "hint" }, this.#caption, this.#failure);
    this.#reply.append(this.#thoughts, this.#answer, this.#warnings, footer);
    if (!chat) this.#reply.prepend(element("span", { className: "given" }, prompt));
    this.nodes = chat ? [element("div", { className: "turn user" }, ...pictures.map(thumbnail), prompt), this.#reply] : [this.#reply];
    this.write(thoughts, pieces);
    this.warn(warnings);
    this.end(notes);
    if (error) this.#failure.append(failure(error));
  }

  get answer() {
    return this.#answer.textContent;
  }

  // What the turn adds to a chat's history.
  messages() {
    if (!this.answer) return [];
    return [
      { role: "user", content: contentOf(this.#record.prompt, this.#record.pictures) },
      { role: "assistant", content: this.answer },
    ];
  }

  begin() {
    this.#reply.ariaBusy = true;
    this.#caption.textContent = this.#record.model;
  }

  write(thoughts, pieces) {
    this.#record.thoughts += thoughts;
    if (thoughts) this.#thoughts.append(thoughts);
    for (const piece of pieces) {
      this.#record.pieces.push(piece);
      appendPiece(this.#answer, piece);
    }
  }

  warn(warnings) {
    this.#record.warnings = [...new Set([...this.#record.warnings, ...warnings])];
    this.#warnings.replaceChildren(...listItems(this.#record.warnings.map(plainNames)));
  }

  end(notes) {
    this.#record.notes = notes;
    this.#reply.ariaBusy = false;
    this.#caption.textContent = [this.#record.model, ...notes].filter(Boolean).join(" · ");
  }

  fail(error) {
    this.end([this.answer ? "cut short" : "not answered"]);
    this.#record.error = error.passing ? null : error.message;
    showFailure(this.#failure, error);
  }

  toJSON() {
    return this.#record;
  }
}
