// The server's stream of messages, and whether it is alive.

const SILENCE_MS = 4000;
const CONNECT_MS = 15000; // a large site's first message takes a while on a slow link

// Rows of id, x, y, z, radius, z's radius and age in seconds.
function tagRows(data) {
  const text = atob(data), bytes = new Uint8Array(text.length), rows = [];
  for (let i = 0; i < text.length; i++) bytes[i] = text.charCodeAt(i);
  const values = new Float64Array(bytes.buffer);
  for (let i = 0; i < values.length; i += 7) rows.push(values.subarray(i, i + 7));
  return rows;
}

// An address may hold a user's name and password, which a request may not.
export const url = (path) => `${location.origin}${location.pathname}${path}`;

// `handlers` has a function for each kind of message. `onLink` is told of each loss and return.
export function listen(handlers, onLink) {
  let source, deadline, live = null;
  const setLink = (value) => live !== value && onLink((live = value));

  // A frozen server or a cut cable raises no error, and a stale map must not look live.
  function expectWithin(ms) {
    clearTimeout(deadline);
    deadline = setTimeout(() => (setLink(false), connect()), ms);
  }

  function connect() {
    source?.close();
    source = new EventSource(url("events"));
    expectWithin(CONNECT_MS);
    source.onerror = () => (source.close(), setLink(false), expectWithin(1000));
    for (const [kind, handle] of Object.entries(handlers)) {
      const parse = kind === "tags" || kind === "moved" ? tagRows : JSON.parse;
      source.addEventListener(kind, ({ data }) => handle(parse(data)));
    }
    source.addEventListener("status", () => (setLink(true), expectWithin(SILENCE_MS)));
  }
  connect();
}
