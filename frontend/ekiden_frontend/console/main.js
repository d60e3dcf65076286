// Starts the console: the header, the key's dialog, and the poll that keeps the fleet current.

import { getJson, getText, key, remembered, setKey } from "./api.js";
import { updateCharts } from "./charts.js";
import { startChat } from "./chat.js";
import { byId, setText } from "./dom.js";
import { showEngines } from "./fleet.js";

const POLL_MS = 1000;

let timer;
let latestPoll = 0;
let isConnected = false;

async function poll() {
  clearTimeout(timer);
  const serial = ++latestPoll;
  try {
    if (!isConnected) await connect();
    const [{ engines }, metrics] = await Promise.all([getJson("admin/engines"), getText("metrics")]);
    if (serial !== latestPoll) return;
    showEngines(engines, poll);
    updateCharts(engines, metrics);
    const numReady = engines.filter((engine) => engine.state === "ready").length;
    const state = numReady === engines.length ? "ready" : numReady ? "partial" : "dead";
    showHealth(`${numReady} of ${engines.length} ready`, state);
  } catch (error) {
    if (serial !== latestPoll) return;
    isConnected = false;
    showHealth(error.status === 401 ? "Locked" : "Offline", "dead");
    if (error.status === 401) return askForKey(Boolean(key));
  }
  if (!document.hidden) timer = setTimeout(poll, POLL_MS);
}

async function connect() {
  const [model] = (await getJson("v1/models")).data;
  setText(byId("model"), model.id);
  document.title = `${model.id} · Ekiden`;
  byId("key-dialog").close();
  isConnected = true;
}

function showHealth(text, state) {
  setText(byId("health"), text);
  byId("health").dataset.state = state;
  byId("fleet").classList.toggle("stale", !isConnected);
  byId("key-button").hidden = text !== "Locked";
}

function askForKey(wasRefused) {
  byId("key-error").hidden = !wasRefused;
  if (!byId("key-dialog").open) byId("key-dialog").showModal();
  byId("key").select();
}

function setTheme(theme) {
  if (theme) document.documentElement.dataset.theme = remembered("localStorage", "theme", theme);
}

byId("theme").addEventListener("click", () => {
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  setTheme((document.documentElement.dataset.theme ?? system) === "dark" ? "light" : "dark");
});
byId("key-button").addEventListener("click", () => askForKey(false));
byId("key-dialog").addEventListener("close", () => byId("prompt").focus());
byId("key-form").addEventListener("submit", (event) => {
  event.preventDefault();
  setKey(byId("key").value.trim());
  poll();
});
document.addEventListener("visibilitychange", () => document.hidden || poll());

setTheme(remembered("localStorage", "theme"));
startChat(poll);
poll();
