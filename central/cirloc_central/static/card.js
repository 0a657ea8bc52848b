// The card of the tag that is pinned.
import { $, duration, fillTable, number, setText } from "./text.js";

export function watchCard(scene) {
  $("unpin").onclick = () => scene.pin(null);
  $("follow").onclick = () => (scene.following = !scene.following);
}

export function showCard(scene) {
  const { pinned: id, tags, site } = scene, tag = tags.byId.get(id);
  if (($("card").hidden = id === null)) return;
  setText($("pinned"), scene.name(id));
  $("follow").ariaPressed = scene.following;
  const silence = tag && tags.silence(tag), within = (radius) => (radius > 0 ? ` ± ${number(radius, 2)}` : "");
  const rows = [
    ["x, y", tag && `${tag.x.toFixed(2)}, ${tag.y.toFixed(2)}${within(tag.radius)} m`],
    ["z", tag && `${tag.z.toFixed(2)}${within(tag.zRadius)} m`],
    ["heard", !tag ? "not lately" : silence ? `${duration(silence)} ago` : "just now"],
    ["group", site.groups[id]],
    ["id", scene.addresses[id] ?? String(id)],
  ];
  fillTable($("facts"), rows.filter(([, text]) => text).map(([label, text]) => [[label, "faint"], [text]]));
}
