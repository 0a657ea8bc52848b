// The table of receivers. Those in trouble come first.
import { $, fillTable, number, onRowClick } from "./text.js";

const LONG_NAME = 8; // characters; if any is longer, each name gets a line of its own
const PAUSE_MS = 3; // for each row, between updates: a thousand take a tenth of a second to lay out
const UNHEARD = ["offline", "silent"];
const COMPACT = new Intl.NumberFormat("en", { notation: "compact" });

let shownAt = -Infinity;

const cell = (value, digits, odd) => [number(value, digits), odd ? "warn" : ""];

function cells([name, state, rate, heard, level, clipped, lost, residual, ...timing]) {
  const measured = [
    cell(heard, 0, heard < 50),
    cell(level, 1),
    cell(clipped, 1, clipped > 1),
    lost >= 10000 ? [COMPACT.format(lost), "warn"] : cell(lost, 0, lost > 0),
    cell(residual, 2, Math.abs(residual) > 0.5),
    ...timing.map((value, i) => cell(value, i + 1, i === 1 && value > 1)),
  ];
  const first = [[name, "name"], [state, state === "ok" ? "good" : "bad"], cell(rate, 0)];
  // With no records, these figures stay at what they were.
  if (!UNHEARD.includes(state)) return [...first, ...measured];
  return [...first, ["stale", "stale"], ...measured.slice(1).map(([text]) => [text, "stale"])];
}

export function watchReceivers(scene) {
  onRowClick($("receivers"), (index) => {
    const name = $("receivers").rows[index].cells[0].textContent;
    scene.show(scene.site.receivers.find((receiver) => receiver.name === name) ?? {});
  });
}

export function showReceivers({ receivers, free_clocks }) {
  if (performance.now() - shownAt < PAUSE_MS * receivers.length) return;
  shownAt = performance.now();
  $("drift").hidden = free_clocks;
  $("ppm").hidden = $("sync").hidden = !free_clocks;
  $("receivers").parentNode.classList.toggle("long", receivers.some(([name]) => name.length > LONG_NAME));
  fillTable($("receivers"), receivers.toSorted(([, a], [, b]) => (a === "ok") - (b === "ok")).map(cells));
}
