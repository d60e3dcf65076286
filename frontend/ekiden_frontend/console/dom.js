// Builds the page's elements. Strings only ever become text nodes.

const NUM_ENGINE_COLORS = 6;

export const byId = (id) => document.getElementById(id);

export function element(tag, attributes, ...children) {
  const node = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

export function inEngineColor(id, node) {
  node.style.setProperty("--engine", `var(--engine-${id % NUM_ENGINE_COLORS})`);
  return node;
}

/** Leaves equal text alone, so that a selection survives and a screen reader does not repeat it. */
export function setText(node, text) {
  if (node.textContent !== String(text)) node.textContent = text;
}

export function duration(seconds) {
  if (seconds >= 1) return `${seconds.toFixed(1)} s`;
  return `${(seconds * 1000).toFixed(seconds && seconds < 0.01 ? 1 : 0)} ms`;
}

export const count = (number, noun) => `${number} ${noun}${number === 1 ? "" : "s"}`;
