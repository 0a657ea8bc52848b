// Decides when to draw. A map that is open all day must not keep a processor busy.
import { drawSite } from "./draw_site.js";
import { drawTags } from "./draw_tags.js";
import { Layer } from "./layer.js";
import { $ } from "./text.js";

const FRAME_MS = 30, CROWDED_FRAME_MS = 95, IDLE_FRAME_MS = 250;
const CROWD = 300; // tags

const differ = (a, b) => a.some((value, i) => value !== b[i]);

// `onFrame` is called after each.
export function keepDrawing(scene, onFrame) {
  const { view } = scene, siteLayer = new Layer($("ground")), tagLayer = new Layer($("floor"));
  let drawnAt = 0, drawnSite = [], drawnTags = [];
  const siteInputs = () => [
    ...[view.scale, view.x, view.y, view.width, view.height, view.fitted, devicePixelRatio],
    ...[scene.site, scene.floor, scene.troubled, scene.occupants, scene.heat, scene.marked, scene.tags],
  ];
  const tagInputs = () => [scene.pointer, scene.pinned, scene.found];

  function frame(now) {
    requestAnimationFrame(frame);
    if (!scene.site) return;
    view.resize(tagLayer.canvas.getBoundingClientRect());
    const { tags } = scene, touched = differ(siteInputs(), drawnSite) || differ(tagInputs(), drawnTags);
    const pause = touched ? 0 : !tags.moving ? IDLE_FRAME_MS : tags.byId.size > CROWD ? CROWDED_FRAME_MS : FRAME_MS;
    if (now - drawnAt < pause) return;
    tags.glide(now - drawnAt);
    scene.aim();
    if (differ(siteInputs(), drawnSite)) drawSite(siteLayer, scene);
    drawTags(tagLayer, scene, siteLayer);
    onFrame();
    [drawnAt, drawnSite, drawnTags] = [now, siteInputs(), tagInputs()];
  }
  requestAnimationFrame(frame);
}
