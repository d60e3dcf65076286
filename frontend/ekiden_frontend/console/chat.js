// The conversation and its composer.

import { byId, element } from "./dom.js";
import { Reply } from "./reply.js";
import { stream } from "./stream.js";

const [composer, prompt, scroller] = ["composer", "prompt", "scroller"].map(byId);
const NEAR_BOTTOM_PX = 40;

let turns = [];
let stopper = null; // Set while a reply is streaming.
let isFollowing = true;

/** `refreshFleet` is called when a reply has ended. */
export function startChat(refreshFleet) {
  composer.addEventListener("submit", (event) => {
    event.preventDefault();
    if (!stopper && prompt.value.trim()) ask(prompt.value.trim()).then(refreshFleet);
  });
  // The browser can only point at a wrong setting that is visible.
  composer.addEventListener("invalid", () => showSettings(true), true);
  prompt.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    composer.requestSubmit();
  });
  document.addEventListener("keydown", (event) => event.key === "Escape" && !event.isComposing && stopper?.abort());
  byId("stop").addEventListener("click", () => stopper?.abort());
  byId("clear").addEventListener("click", clear);
  byId("settings-button").addEventListener("click", () => showSettings(byId("settings").hidden));
  for (const example of byId("welcome").querySelectorAll("button")) {
    example.addEventListener("click", () => {
      prompt.value = example.textContent;
      prompt.focus();
      composer.requestSubmit();
    });
  }
  followTheBottom();
}

async function ask(content) {
  const conversation = turns; // A new chat may replace `turns` before this reply ends.
  const question = { role: "user", content };
  const reply = new Reply();
  byId("welcome").hidden = true;
  byId("messages").append(element("p", { class: "question" }, content), reply.node);
  prompt.value = "";
  isFollowing = true;
  setStreaming(new AbortController());
  try {
    const chunks = stream("v1/chat/completions", requestBody([...conversation, question]), {
      signal: stopper.signal,
      onOpen: (response) => reply.open(response.headers.get("x-request-id")),
      onLost: () => reply.noteLoss(),
    });
    for await (const chunk of chunks) reply.add(chunk);
    reply.finish();
  } catch (error) {
    if (stopper.signal.aborted) {
      reply.finish("Stopped");
    } else {
      reply.fail(error.message);
      if (!reply.text) prompt.value ||= content;
    }
  }
  if (reply.text) conversation.push(question, { role: "assistant", content: reply.text });
  byId("announcer").textContent = reply.text;
  setStreaming(null);
}

function requestBody(messages) {
  const { system, ...numbers } = Object.fromEntries(new FormData(composer));
  const given = Object.entries(numbers).filter(([, value]) => value !== "");
  return {
    ...Object.fromEntries(given.map(([name, value]) => [name, Number(value)])),
    messages: system.trim() ? [{ role: "system", content: system }, ...messages] : messages,
    stream: true,
    stream_options: { include_usage: true, continuous_usage_stats: true },
  };
}

function setStreaming(controller) {
  stopper = controller;
  if ([byId("send"), byId("stop")].includes(document.activeElement)) prompt.focus();
  byId("send").hidden = Boolean(stopper);
  byId("stop").hidden = !stopper;
}

function clear() {
  stopper?.abort();
  turns = [];
  byId("messages").replaceChildren();
  byId("welcome").hidden = false;
  prompt.focus();
}

function showSettings(isShown) {
  byId("settings").hidden = !isShown;
  byId("settings-button").setAttribute("aria-expanded", isShown);
  if (isShown) composer.elements.temperature.focus();
}

/** Keeps the newest text in view, except while the reader has scrolled up. */
function followTheBottom() {
  let lastTop = 0;
  scroller.addEventListener("scroll", () => {
    const isAtBottom = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < NEAR_BOTTOM_PX;
    isFollowing = isAtBottom || (isFollowing && scroller.scrollTop >= lastTop);
    lastTop = scroller.scrollTop;
  });
  const observer = new ResizeObserver(() => {
    if (isFollowing && byId("welcome").hidden) scroller.scrollTo(0, scroller.scrollHeight);
  });
  observer.observe(byId("messages"));
  observer.observe(scroller);
}
