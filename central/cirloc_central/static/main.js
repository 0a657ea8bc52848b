// The stream from the server, and the figures and tables beside the floor plan.
import { Floor } from "./floor.js";

const SILENCE_MS = 4000;
const $ = (id) => document.getElementById(id);
const floor = new Floor($("floor"));
let source, heardAt, note = "";

// Names and messages come from users' files, so they only ever become text.
function element(kind, text, className = "") {
  return Object.assign(document.createElement(kind), { textContent: text, className });
}

function row(...cells) {
  const tr = document.createElement("tr");
  tr.append(...cells);
  return tr;
}

function number(value, digits = 0) {
  const options = { minimumFractionDigits: digits, maximumFractionDigits: digits };
  return value == null ? "–" : value.toLocaleString("en", { ...options, signDisplay: "negative" });
}

const cell = (value, digits, odd) => element("td", number(value, digits), odd ? "warn" : "");
const sum = (counts) => Object.values(counts).reduce((a, b) => a + b, 0);

function receiverRow(receiver) {
  const { name, state, records_per_s, heard_share, residual_m, drift_ns, agent, clock } = receiver;
  const lost = agent && agent.lost_datagrams + sum(agent.bad_datagrams);
  return row(
    element("td", name),
    element("td", state, state === "ok" ? "good" : "bad"),
    cell(records_per_s, 0),
    cell(100 * heard_share, 0, heard_share < 0.5),
    cell(agent?.level_db, 1),
    cell(agent && 100 * agent.clipped_share, 1, agent?.clipped_share > 0.01),
    cell(lost, 0, lost > 0),
    cell(residual_m, 2, Math.abs(residual_m) > 0.5),
    ...(clock
      ? [cell(clock.rate_ppm, 1), cell(clock.sync_error_ns, 2, clock.sync_error_ns > 1)]
      : [cell(drift_ns, 1)]),
  );
}

function showStatus(status) {
  const { books, receivers } = status;
  const up = receivers.filter((receiver) => receiver.state === "ok").length;
  $("tags").textContent = number(status.tags);
  $("rate").textContent = number(status.positions_per_s);
  $("latency").textContent = `${number(status.latency_p99_ms, 1)} ms`;
  $("up").textContent = `${up} of ${receivers.length}`;
  $("up").className = up < receivers.length ? "bad" : "";
  $("alarms").replaceChildren(...status.alarms.map((alarm) => element("li", alarm.message)));
  const free = Boolean(receivers[0].clock);
  $("drift").hidden = free;
  $("ppm").hidden = $("sync").hidden = !free;
  $("receivers").replaceChildren(...receivers.map(receiverRow));
  const losses = (label, counts) =>
    Object.entries(counts).filter(([, n]) => n).map(([key, n]) => [`${label} ${key}`, n]);
  const counts = [
    ["received", books.received],
    ["fused", books.done],
    ...losses("dropped:", books.dropped),
    ...losses("positions given up by", status.unsent),
  ];
  $("books").replaceChildren(...counts.map(([label, n]) => row(element("td", label), cell(n))));
  const some = status.tags > status.tags_shown ? ` Only ${status.tags_shown} tags are drawn.` : "";
  $("note").textContent = note + some;
  floor.states = new Map(receivers.map((receiver) => [receiver.name, receiver.state]));
}

function showSite(site) {
  $("site").textContent = site.name;
  document.title = `${site.name} · cirloc`;
  const height = site.height_m == null ? "" : ` A height of ${number(site.height_m, 2)} m is assumed.`;
  note = site.locating
    ? `Metres. Circles are 95% error radii.${height}`
    : "Bring-up: there is no model yet, so no tag is located.";
  floor.setSite(site);
}

function showTags(data) {
  floor.update(new Float64Array(Uint8Array.from(atob(data), (c) => c.charCodeAt(0)).buffer));
}

function showLink(live) {
  document.body.classList.toggle("offline", !live);
  $("link").textContent = live ? "live" : "no connection";
}

function connect() {
  source?.close();
  heardAt = performance.now();
  source = new EventSource(`${location.origin}${location.pathname}events`);
  source.onerror = () => showLink(false);
  source.addEventListener("site", (event) => showSite(JSON.parse(event.data)));
  source.addEventListener("addresses", (event) => (floor.addresses = JSON.parse(event.data).addresses));
  source.addEventListener("tags", (event) => showTags(event.data));
  source.addEventListener("status", (event) => {
    heardAt = performance.now();
    showLink(true);
    showStatus(JSON.parse(event.data));
  });
}

// A frozen server or a cut cable raises no error, and a stale map must not look live.
setInterval(() => {
  if (performance.now() - heardAt < SILENCE_MS) return;
  showLink(false);
  connect();
}, 500);
$("find").oninput = (event) => (floor.wanted = event.target.value.trim().toLowerCase());
connect();
