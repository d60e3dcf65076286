// Calls to the server. Paths are relative, so that the console also works under a proxy's prefix.

const POLL_TIMEOUT_MS = 10_000;

export class ApiError extends Error {
  /** `status` is 0 if there was no answer. */
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

/** A browser that blocks storage throws on any use of it. */
export function remembered(storage, name, value) {
  try {
    if (value !== undefined) window[storage].setItem(`ekiden-${name}`, value);
    return window[storage].getItem(`ekiden-${name}`);
  } catch {
    return value ?? null;
  }
}

export let key = remembered("sessionStorage", "key");

export function setKey(value) {
  key = remembered("sessionStorage", "key", value);
}

async function call(path, options) {
  const headers = { "content-type": "application/json", ...(key && { authorization: `Bearer ${key}` }) };
  Object.assign(headers, options.headers);
  const response = await fetch(path, { ...options, headers, cache: "no-store" }).catch(() => {
    throw new ApiError("Cannot reach the server. Is it still running?", 0);
  });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw new ApiError(body?.error?.message ?? `The server answered ${response.status}.`, response.status);
}

const get = (path) => call(path, { signal: AbortSignal.timeout(POLL_TIMEOUT_MS) });
export const getJson = async (path) => (await get(path)).json();
export const getText = async (path) => (await get(path)).text();
export const post = (path, body, signal, headers) =>
  call(path, { method: "POST", body: JSON.stringify(body ?? {}), signal, headers });
