// The server's figures, its alarms and its count of records, and the notes on the floor.
import { $, element, fillTable, number, setText, shortTime } from "./text.js";

let heardAt = null, title = "cirloc";

export function showSite({ site, groupColours }) {
  setText($("site"), site.name);
  title = `${site.name} · cirloc`;
  const height = site.height_m == null ? "" : ` A height of ${number(site.height_m, 2)} m is assumed.`;
  const located = `Metres. Circles are 95% error radii.${height}`;
  setText($("note"), site.locating ? located : "Bring-up: there is no model yet, so no tag is located.");
  $("groups").replaceChildren(...[...groupColours].map(([group, colour]) => {
    const entry = element("bdi", group);
    entry.style.color = colour;
    return entry;
  }));
}

export function showLink(live) {
  document.body.classList.toggle("offline", !live);
  setText($("link"), live ? "live" : "no connection");
  if (live) return;
  document.title = `No connection · ${title}`;
  setText($("warning"), heardAt ? `No connection to the server since ${shortTime(heardAt)}.` : "The server does not answer.");
}

export function showStatus(status) {
  const { alarms, books, receivers } = status, up = receivers.filter(([, state]) => state === "ok").length;
  const located = up && status.positions_per_s >= 0.05;
  heardAt = Date.now();
  document.title = alarms.length ? `(${alarms.length}) ${title}` : title;
  setText($("tags"), number(status.tags));
  setText($("rate"), number(status.positions_per_s));
  setText($("latency"), located ? `${number(status.latency_p99_ms, 1)} ms` : "–");
  setText($("up"), `${number(up)} of ${number(receivers.length)}`, up < receivers.length ? "bad" : "");
  setText($("alarm-count"), number(alarms.length), alarms.length ? "bad" : "");
  setText($("alarm-heading"), alarms.length ? `Alarms: ${number(alarms.length)}` : "No alarms", alarms.length ? "bad" : "");
  fillTable($("alarms"), alarms.map((message) => [[message]]));
  const undrawn = status.undrawn ? `${number(status.undrawn)} more tags are not drawn.` : "";
  setText($("warning"), up ? undrawn : "No receiver is working.");

  const losses = (label, counts) =>
    Object.entries(counts).filter(([, n]) => n).map(([key, n]) => [`${label} ${key}`, n]);
  const counts = [
    ["received", books.received],
    ["fused", books.done],
    ...losses("dropped:", books.dropped),
    ...losses("positions given up by", status.unsent),
  ];
  fillTable($("books"), counts.map(([label, n]) => [[label], [number(n)]]));
}
