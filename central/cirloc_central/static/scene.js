// What the map shows, and what the user has chosen of it. The other files draw it or change it.
import { View, boundsOf } from "./view.js";

const COLOURS = ["#4cc9f0", "#ffc145", "#c49bff", "#ff8fab", "#a3e635", "#ff9f5a", "#7aa2ff"];
const UNGROUPED = "#e3e9f2";
const AROUND_M = 8; // of a zone or a receiver that is shown

// It fires "site", "floor" and "pin" when these change.
export class Scene extends EventTarget {
  view = new View();
  site = null;
  floor = null; // null for all of them
  addresses = {};
  troubled = new Set(); // receivers' names
  occupants = new Map(); // how many tags each zone holds now
  heat = null;
  pointer = null; // its pixel, and how far it reaches
  found = null; // the ids that match what is typed
  pinned = null; // an id
  following = false;
  marked = null; // a zone or a receiver

  constructor(tags) {
    super();
    this.tags = this.liveTags = tags;
  }

  setSite(site) {
    this.site = site;
    for (const zone of site.zones) zone.bounds = boundsOf(zone.polygon);
    const groups = [...new Set(Object.values(site.groups))].sort();
    this.groupColours = new Map(groups.map((group, i) => [group, COLOURS[i % COLOURS.length]]));
    this.#fire("site");
    this.setFloor(site.floors.find(({ name }) => name === this.floor?.name));
  }

  setFloor(floor = null) {
    const { site } = this;
    this.floor = floor;
    const everything = [
      [...site.receivers, ...site.references].map((each) => each.position),
      site.zones.flatMap((zone) => zone.polygon),
      site.floors.flatMap((each) => each.corners),
      site.obstacles.flat(),
      site.area,
    ];
    this.bounds = boundsOf(floor?.corners ?? everything.flat().filter(Boolean));
    this.#fire("floor");
  }

  // Whether the heights from `low` to `high` reach into the floor.
  onFloor(low, high = low, floor = this.floor) {
    return !floor?.z || (low < floor.z[1] && (high > floor.z[0] || low >= floor.z[0]));
  }

  name(id) {
    return this.site.names[id] ?? this.addresses[id] ?? String(id);
  }

  colour(id) {
    if (!this.groupColours.size) return COLOURS[id % COLOURS.length];
    return this.groupColours.get(this.site.groups[id]) ?? UNGROUPED;
  }

  nearest(x, y, reach) {
    let nearest = null;
    for (const tag of this.tags.byId.values()) {
      const [tagX, tagY] = this.view.pixel(tag.at), distance = Math.hypot(tagX - x, tagY - y);
      if (distance < reach && this.onFloor(tag.z)) [nearest, reach] = [tag, distance];
    }
    return nearest;
  }

  pin(id, following = false) {
    const changed = id !== this.pinned;
    Object.assign(this, { pinned: id, following, marked: null });
    if (changed) this.#fire("pin");
  }

  fit() {
    this.following = false;
    this.view.fitted = true;
  }

  // Brings a zone or a receiver into view.
  show(thing) {
    Object.assign(this, { marked: thing, following: false });
    if (thing.z && !this.onFloor(...thing.z)) this.#goToFloor(...thing.z);
    if (thing.bounds ?? thing.position) this.view.show(thing.bounds ?? boundsOf([thing.position]), AROUND_M);
  }

  // Keeps the view on the whole floor, or on the tag that is followed.
  aim() {
    const { view } = this, tag = this.following && this.tags.byId.get(this.pinned);
    if (tag && !this.onFloor(tag.z)) this.#goToFloor(tag.z);
    if (view.fitted) {
      view.show(this.bounds);
      view.fitted = true;
    }
    if (tag && !(view.fitted && view.holds(view.pixel(tag.at)))) view.centre(tag.at);
  }

  #goToFloor(low, high = low) {
    this.setFloor(this.site.floors.find((floor) => this.onFloor(low, high, floor)));
  }

  #fire(kind) {
    this.dispatchEvent(new Event(kind));
  }
}
