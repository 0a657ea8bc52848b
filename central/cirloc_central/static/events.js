// The list of events, newest first: all of them, or those of the tag that is pinned.
import { $, fillTable, isolated, onRowClick, setText, shortTime } from "./text.js";

const MOST_LISTED = 100;

export class EventList {
  #events = [];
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

  // An event may be given twice.
  show(events) {
    const unique = [...new Map(events.map((event) => [event.id, event])).values()];
    this.#events = unique.sort((a, b) => Date.parse(b.time) - Date.parse(a.time) || Number(BigInt(b.id) - BigInt(a.id)));
    if (!this.#held) this.#fill();
  }

  #fill() {
    const { scene } = this, { pinned } = scene;
    this.#listed = this.#events.filter(({ tag }) => pinned === null || tag === pinned).slice(0, MOST_LISTED);
    fillTable($("events"), this.#listed.map(({ time, tag, event, zone }) => [
      [shortTime(Date.parse(time)), "faint"], [scene.name(tag), "name"], [event, event], [zone ?? "", "name"],
    ]));
    const whose = pinned === null ? "" : ` of ${isolated(scene.name(pinned))}`;
    setText($("events-note"), this.#listed.length ? whose && `Only the events${whose}.` : `No recent events${whose}.`);
  }
}
