// One reply: its text as it streams, its speed, and its timeline.

import { getJson } from "./api.js";
import { duration, element, inEngineColor, setText } from "./dom.js";
import { RESUME_TIMEOUT_S } from "./stream.js";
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
  #status = element("p", { class: "resuming", role: "status" });
  #parts = [this.#reasoning, this.#answer, this.#status, this.#report];
  node = element("article", { class: "reply", "aria-busy": true }, ...this.#parts);
  #pieces = []; // Each chunk's text node, with the number of tokens before it.
  #numMarked = 0;
  #numTokens = 0;
  #startMs = performance.now();
  #firstMs = null;
  #lastMs = null;
  #ending = "";
  #isLost = false;

  /** The server has taken the request, for the first time or again. */
  open(id) {
    if (!this.#isLost) return void this.#watch(id);
    setText(this.#status, "The server is back, and is catching up with the reply…");
  }

  noteLoss() {
    this.#isLost = true;
    setText(this.#status, `Lost the server. Waiting up to ${RESUME_TIMEOUT_S} s to resume the reply…`);
  }

  add({ choices: [choice], usage }) {
    if (this.#isLost) {
      this.#isLost = false;
      setText(this.#status, "");
      this.#answer.append(element("span", { class: "takeover resumed", "data-label": "resumed" }));
    }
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
    setText(this.#status, "");
    this.node.setAttribute("aria-busy", false);
    this.#showFigures();
  }

  fail(message) {
    this.finish("");
    this.node.append(element("p", { class: "error", role: "alert" }, message));
  }

  /** Follows the server's record of the request until both it and the stream have ended. */
  async #watch(id) {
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
