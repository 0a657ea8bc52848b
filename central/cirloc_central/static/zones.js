// The table of zones, with the number of tags in each.
import { $, fillTable, number, onRowClick } from "./text.js";

export function watchZones(scene) {
  onRowClick($("zones"), (index) => scene.show(scene.site.zones[index]));
}

export function showZones({ site, occupants }) {
  fillTable($("zones"), site.zones.map(({ name }) => {
    const count = occupants.get(name) ?? 0;
    return [[name, "name"], [number(count), count ? "" : "stale"]];
  }));
}
