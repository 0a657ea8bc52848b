// The list of events, newest first: all of them, or those of the tag that is pinned.
import { $, fillTable, isolated, onRowClick, setText, shortTime } from "./text.js";

const MOST_LISTED = 100;
const newestFirst = (a, b) => Date.parse(b.time) - Date.parse(a.time) || Number(BigInt(b.id) - BigInt(a.id));

export class EventList {
  #live = [];
  #stored = [];
  #listed = [];
  #held = false; // rows must not move away from under the pointer

  // `onChoose` takes the event that was clicked.
  constructor(scene, onChoose) {
    this.scene = scene;
    $("events").onpointerenter = () => (this.#held = true);
    $("events").onpointerleave = () => ((this.#held = false), this.#fill());
    onRowClick($("events"), (index) => onChoose(this.#listed[index]));
    scene.addEventListener("pin", () => this.#fill());
  }

  // The newest that the stream has told of.
  setLive(events) {
    this.#live = events;
    if (!this.#held) this.#fill();
  }

  // The newest that the history has, up to the time that is shown.
  setStored(events) {
    this.#stored = events;
    if (!this.#held) this.#fill();
  }

  #fill() {
    const { scene } = this, { pinned } = scene;
    const known = scene.tags === scene.liveTags ? [...this.#stored, ...this.#live] : this.#stored;
    const unique = [...new Map(known.map((event) => [event.id, event])).values()];
    this.#listed = unique.filter(({ tag }) => pinned === null || tag === pinned).sort(newestFirst).slice(0, MOST_LISTED);
    fillTable($("events"), this.#listed.map(({ time, tag, event, zone }) => [
      [shortTime(Date.parse(time)), "faint"], [scene.name(tag), "name"], [event, event], [zone ?? "", "name"],
    ]));
    const whose = pinned === null ? "" : ` of ${isolated(scene.name(pinned))}`;
    setText($("events-note"), this.#listed.length ? whose && `Only the events${whose}.` : `No recent events${whose}.`);
  }
}
