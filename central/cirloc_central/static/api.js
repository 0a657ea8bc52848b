// Questions to the server's HTTP API.
import { url } from "./stream.js";

const PATIENCE_MS = 60000; // a question may wait for others, and then take 30 s

// `from` and `to` are in milliseconds. A parameter that is null is left out.
export async function ask(path, parameters = {}) {
  const query = new URLSearchParams();
  for (const [key, value] of Object.entries(parameters)) {
    if (value != null) query.set(key, key === "from" || key === "to" ? new Date(value).toISOString() : value);
  }
  const response = await fetch(url(`api/${path}?${query}`), { signal: AbortSignal.timeout(PATIENCE_MS) });
  if (response.ok) return response.json();
  const { error = `The server answered ${response.status}.` } = await response.json().catch(() => ({}));
  throw Object.assign(new Error(error), { status: response.status });
}

// Runs one call of `task` at a time. However many are made meanwhile, one more follows.
export function oneAtATime(task, onError) {
  let running = false, wanted = false;
  return async () => {
    wanted = true;
    while (wanted && !running) {
      [running, wanted] = [true, false];
      await task().catch(onError);
      running = false;
    }
  };
}
