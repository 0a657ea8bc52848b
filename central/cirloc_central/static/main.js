// Connects the server's stream to the parts of the page.
import { showCard, watchCard } from "./card.js";
import { EventList } from "./events.js";
import { watchFind } from "./find.js";
import { Floors } from "./floors.js";
import { keepDrawing } from "./frames.js";
import { watchGestures } from "./gestures.js";
import { showReceivers, watchReceivers } from "./receivers.js";
import { Scene } from "./scene.js";
import { showLink, showSite, showStatus } from "./status.js";
import { listen } from "./stream.js";
import { Tags } from "./tags.js";
import { $ } from "./text.js";
import { Timeline } from "./timeline.js";
import { showZones, watchZones } from "./zones.js";

const scene = new Scene(new Tags(() => performance.now()));
const floors = new Floors(scene);
const timeline = new Timeline(scene, (stored) => events.setStored(stored));
const events = new EventList(scene, ({ tag, time }) => {
  scene.pin(tag, true);
  if (timeline.stored) timeline.goTo(Date.parse(time) + 1, 0);
});
let status = null;

// A table of a thousand rows is filled only while it is open.
function showTables() {
  if (status && $("receivers").checkVisibility()) showReceivers(status);
  if (status && $("zones").checkVisibility()) showZones(scene);
}

// The site is drawn again whenever one of these is replaced.
function renew(key, value) {
  if (JSON.stringify([...scene[key]]) !== JSON.stringify([...value])) scene[key] = value;
}

watchGestures($("floor"), scene);
for (const watch of [watchCard, watchFind, watchReceivers, watchZones]) watch(scene);
$("tabs").onchange = showTables;
keepDrawing(scene, () => (floors.place(), showCard(scene)));
listen({
  site(site) {
    scene.setSite(site);
    showSite(scene);
    timeline.renew();
  },
  addresses: (addresses) => (scene.addresses = addresses),
  tags: (rows) => scene.liveTags.replace(rows),
  moved: (rows) => scene.liveTags.update(rows),
  events: (newest) => events.setLive(newest),
  status(newest) {
    status = newest;
    renew("troubled", new Set(status.receivers.filter(([, state]) => state !== "ok").map(([name]) => name)));
    renew("occupants", new Map(Object.entries(status.occupants)));
    showStatus(status);
    showTables();
  },
}, showLink);
