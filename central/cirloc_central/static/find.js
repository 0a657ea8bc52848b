// The search box, for tags, zones and receivers.
import { $, element, number } from "./text.js";

const MOST_LISTED = 8;
const plain = (text) => text.normalize("NFKC").trim().toLowerCase();
const byName = new Intl.Collator("en", { numeric: true }).compare;

// What is called just so, or else all that has the text in its name. A group's name finds its tags.
function search(scene, wanted) {
  const { site, addresses } = scene;
  const ids = new Set([...scene.tags.byId.keys(), ...Object.keys(site.names).map(Number)]);
  const tags = [...ids].map((id) => {
    const name = scene.name(id), kind = site.groups[id] ?? "tag";
    return { id, name, kind, words: [name, addresses[id] ?? ""].map(plain), go: () => scene.pin(id, true) };
  });
  const places = (kind, things) =>
    things.map((thing) => ({ name: thing.name, kind, words: [plain(thing.name)], go: () => scene.show(thing) }));
  const all = [...tags, ...places("zone", site.zones), ...places("receiver", site.receivers)];
  const exact = all.filter(({ id, words }) => words.includes(wanted) || `${id ?? ""}` === wanted);
  if (exact.length) return exact;
  const inGroup = (id) => plain(site.groups[id] ?? "") === wanted;
  return all.filter(({ id, words }) => inGroup(id) || words.some((word) => word.includes(wanted)));
}

export function watchFind(scene) {
  const box = $("find"), list = $("matches");
  let matches = [];

  function choose(match) {
    box.value = "";
    box.oninput();
    match.go();
    $("floor").focus();
  }

  function entry(match) {
    const button = element("button");
    button.append(element("bdi", match.name), element("bdi", match.kind, "faint"));
    button.onclick = () => choose(match);
    return button;
  }

  box.oninput = () => {
    const wanted = scene.site ? plain(box.value) : "";
    if (matches.length === 1 && matches[0].id === scene.pinned) scene.pin(null);
    matches = wanted ? search(scene, wanted).sort((a, b) => byName(a.name, b.name)) : [];
    const ids = matches.map(({ id }) => id).filter((id) => id !== undefined);
    scene.found = ids.length ? new Set(ids) : null;
    list.replaceChildren(...matches.slice(0, MOST_LISTED).map(entry));
    if (matches.length > MOST_LISTED) list.append(element("p", `and ${number(matches.length - MOST_LISTED)} more`));
    if (wanted && !matches.length) list.append(element("p", "No tag, zone or receiver matches."));
    // A tag's id may well be a receiver's name too.
    if (ids.length === 1 || matches.length === 1) (matches.find(({ id }) => id === ids[0]) ?? matches[0]).go();
  };
  box.onkeydown = ({ key }) => {
    if (key === "Enter" && matches.length) choose(matches.find(({ id }) => id === scene.pinned) ?? matches[0]);
  };
}
