// Throughput and latency over the last minute, from the growth of the server's counters between polls.

import { byId, duration, element, inEngineColor, setText } from "./dom.js";

const WINDOW_S = 60;
const SHORTEST_INTERVAL_S = 0.5; // A click also polls, and a rate over a moment is noise.
const LONGEST_INTERVAL_S = 15; // After a hidden tab or an outage, the growth says little.
const BAR_GAP_S = 0.15;
const SVG = "http://www.w3.org/2000/svg";

class Chart {
  #value = element("b", {}, "–");
  #scale = element("div", { class: "scale" }, "\u00a0");
  #plot = document.createElementNS(SVG, "svg");
  #samples = [];
  #format;
  #isByEngine;

  constructor(title, format, isByEngine = false) {
    this.#format = format;
    this.#isByEngine = isByEngine;
    this.#plot.setAttribute("viewBox", `${-WINDOW_S} -1 ${WINDOW_S} 1`);
    this.#plot.setAttribute("preserveAspectRatio", "none");
    this.#plot.setAttribute("aria-hidden", true);
    const caption = element("figcaption", {}, title, this.#value);
    byId("charts").append(element("figure", { class: "chart" }, caption, this.#scale, this.#plot));
  }

  /** `parts` are stacked into one bar. An engine's part has its id as index. It is empty if nothing was measured. */
  add(fromS, toS, parts) {
    this.#samples = [...this.#samples, { fromS, toS, parts }].filter((each) => each.toS > toS - WINDOW_S);
    const totals = this.#samples.filter((each) => each.parts.length).map((each) => sum(each.parts));
    const top = roundUp(Math.max(0, ...totals));
    setText(this.#value, totals.length ? this.#format(totals.at(-1)) : "–");
    setText(this.#scale, top ? this.#format(top) : "\u00a0");
    const outlines = [];
    for (const sample of top ? this.#samples : []) {
      const [left, right] = [sample.fromS - toS + BAR_GAP_S, sample.toS - toS];
      let base = 0;
      sample.parts.forEach((part, index) => {
        outlines[index] = `${outlines[index] ?? ""}M${left} ${-base}H${right}v${-part / top}H${left}z`;
        base += part / top;
      });
    }
    this.#plot.replaceChildren(...outlines.flatMap((outline, index) => this.#path(outline, index)));
  }

  #path(outline, index) {
    const path = document.createElementNS(SVG, "path");
    path.setAttribute("d", outline);
    return this.#isByEngine ? inEngineColor(index, path) : path;
  }
}

const throughput = new Chart("Throughput, by engine", (rate) => `${rate.toFixed(0)} tokens/s`, true);
const latencies = {
  time_to_first_token_seconds: new Chart("First token", duration),
  inter_token_latency_seconds: new Chart("Token gap", duration),
};
let last = null;

/** `metrics` is the text of /metrics. The frontend counts there, so an engine's death loses nothing. */
export function updateCharts(engines, metrics) {
  const now = { atS: performance.now() / 1000, lines: metrics.split("\n") };
  const intervalS = last ? now.atS - last.atS : Infinity;
  if (intervalS < SHORTEST_INTERVAL_S) return;
  if (intervalS < LONGEST_INTERVAL_S) {
    const growth = (...series) => Math.max(0, total(now.lines, ...series) - total(last.lines, ...series));
    const rates = [];
    for (const { id } of engines) rates[id] = growth("generation_tokens_total", `engine="${id}"`) / intervalS;
    throughput.add(last.atS, now.atS, rates);
    for (const [name, chart] of Object.entries(latencies)) {
      const count = growth(`${name}_count`);
      chart.add(last.atS, now.atS, count ? [growth(`${name}_sum`) / count] : []);
    }
  }
  last = now;
}

function total(lines, name, label = "") {
  const own = lines.filter((line) => line.startsWith(`vllm:${name}{`) && line.includes(label));
  return sum(own.map((line) => Number(line.slice(line.lastIndexOf(" ")))));
}

function sum(numbers) {
  return numbers.reduce((a, b) => a + b, 0);
}

/** To one significant digit. */
function roundUp(value) {
  const unit = 10 ** Math.floor(Math.log10(value));
  return value && Math.ceil(value / unit) * unit;
}
