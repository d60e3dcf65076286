// One reply: its text as it streams, its speed, and its timeline.

import { getJson } from "./api.js";
import { duration, element, inEngineColor } from "./dom.js";
import { drawTimeline, takeovers } from "./timeline.js";

const POLL_MS = 400;
const ENDINGS = { length: "Reached the token limit", abort: "Aborted by the server" };

export class Reply {
  text = "";
  #reasoning = element("p", { class: "reasoning" });
  #answer = element("p", { class: "answer" });
  #figures = element("p", { class: "figures" });
  #timeline = element("div", { class: "timeline", hidden: "" });
  #report = element("div", { class: "report", hidden: "" }, this.#figures, this.#timeline);
  node = element("article", { class: "reply", "aria-busy": true }, this.#reasoning, this.#answer, this.#report);
  #pieces = []; // Each chunk's text node, with the number of tokens before it.
  #numMarked = 0;
  #numTokens = 0;
  #startMs = performance.now();
  #firstMs = null;
  #lastMs = null;
  #ending = "";

  add({ choices: [choice], usage }) {
    if (!choice || choice.delta.role) return;
    this.#lastMs = performance.now();
    this.#firstMs ??= this.#lastMs;
    if (choice.delta.reasoning) this.#reasoning.append(choice.delta.reasoning);
    const node = this.#answer.appendChild(new Text(choice.delta.content ?? ""));
    this.#pieces.push({ node, position: this.#numTokens });
    this.text += node.data;
    this.#numTokens = usage.completion_tokens;
    this.#ending = ENDINGS[choice.finish_reason] ?? "";
    this.#showFigures();
  }

  finish(ending = this.#ending) {
    this.#ending = ending;
    this.node.setAttribute("aria-busy", false);
    this.#showFigures();
  }

  fail(message) {
    this.finish("");
    this.node.append(element("p", { class: "error", role: "alert" }, message));
  }

  /** Follows the server's record of the request until both it and the stream have ended. */
  async watch(id) {
    while (this.node.isConnected) {
      const isOver = this.node.getAttribute("aria-busy") === "false";
      const timeline = await getJson(`admin/timelines/${encodeURIComponent(id)}`).catch(() => null);
      if (timeline?.events.length) {
        this.#timeline.replaceChildren(...drawTimeline(timeline));
        this.#timeline.hidden = this.#report.hidden = false;
        this.#markTakeovers(takeovers(timeline.events));
      }
      if (isOver && (!timeline || timeline.events.at(-1)?.stage === "end")) return;
      await new Promise((resolve) => setTimeout(resolve, POLL_MS));
    }
  }

  #markTakeovers(events) {
    for (const { engine, num_output_tokens } of events.slice(this.#numMarked)) {
      const piece = this.#pieces.find(({ position }) => position >= num_output_tokens);
      if (!piece) return; // Its text has yet to arrive.
      const mark = element("span", { class: "takeover", "data-label": `engine ${engine} took over` });
      piece.node.before(inEngineColor(engine, mark));
      this.#numMarked += 1;
    }
  }

  #showFigures() {
    const figure = (value, label) => element("span", {}, element("b", {}, value), ` ${label}`);
    const parts = [];
    if (this.#firstMs !== null) {
      const decodeS = (this.#lastMs - this.#firstMs) / 1000;
      parts.push(figure(duration((this.#firstMs - this.#startMs) / 1000), "to first token"));
      if (this.#numTokens > 1 && decodeS) parts.push(figure(((this.#numTokens - 1) / decodeS).toFixed(1), "tokens/s"));
      parts.push(figure(this.#numTokens, this.#numTokens === 1 ? "token" : "tokens"));
    }
    if (this.#ending) parts.push(element("span", { class: "ending" }, this.#ending));
    this.#figures.replaceChildren(...parts);
    if (parts.length) this.#report.hidden = false;
  }
}
