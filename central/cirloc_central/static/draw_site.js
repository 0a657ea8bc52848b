// Draws what stands still: the grid, the heat map, obstacles, zones and receivers.
import { isolated } from "./text.js";

const GRID = "#8b9ab016", FAINT = "#8b9ab0", GOOD = "#3ddc97", BAD = "#ff6b6b", ZONE = "#9fb4ff", MARKED = "#ffffff";
const GRID_PX = 60; // between its lines, at least
const ROOM_PX2 = 10000; // of the view for each receiver; with less, only those in trouble are named

export function drawSite(layer, scene) {
  layer.clear(scene.view);
  drawGrid(layer, scene.view);
  if (scene.heat) drawHeat(layer.pen, scene);
  drawBoxes(layer.pen, scene);
  const zones = drawZones(layer, scene);
  drawReceivers(layer, scene);
  for (const zone of zones) nameZone(layer, scene, zone);
}

function drawGrid(layer, { scale, x, y, width, height }) {
  const { pen } = layer, decade = 10 ** Math.floor(Math.log10(GRID_PX / scale));
  const step = decade * [1, 2, 5, 10].find((n) => n * decade * scale >= GRID_PX);
  const pitch = step * scale, metres = (n) => [String(Number((n * step).toFixed(3)))];
  for (let n = Math.ceil(-x / pitch); x + n * pitch < width; n++) {
    pen.fillStyle = GRID;
    pen.fillRect(Math.round(x + n * pitch), 0, 1, height);
    layer.label(metres(n), [x + n * pitch, height], "#6f7f98", [[1, -1]], { gap: 3 });
  }
  for (let n = Math.ceil((y - height) / pitch); y - n * pitch > 0; n++) {
    pen.fillStyle = GRID;
    pen.fillRect(0, Math.round(y - n * pitch), width, 1);
    layer.label(metres(n), [2, y - n * pitch], "#6f7f98", [[1, -1]], { gap: 2 });
  }
}

function drawHeat(pen, { view, heat }) {
  pen.save();
  pen.transform(view.scale, 0, 0, -view.scale, view.x, view.y);
  for (const [colour, cells] of heat) {
    pen.fillStyle = colour;
    pen.fill(cells);
  }
  pen.restore();
}

function drawBoxes(pen, scene) {
  const { site, view } = scene;
  const box = (corners, fillStyle, strokeStyle) => {
    const [[x0, y0], [x1, y1]] = corners.map((corner) => view.pixel(corner));
    Object.assign(pen, { fillStyle, strokeStyle, lineWidth: 1 });
    pen.fillRect(x0, y0, x1 - x0, y1 - y0);
    pen.strokeRect(x0, y0, x1 - x0, y1 - y0);
  };
  pen.setLineDash([5, 4]);
  if (site.area) box(site.area, "transparent", "#4cc9f055");
  pen.setLineDash([]);
  for (const corners of site.obstacles) {
    const heights = corners.map(([, , z]) => z);
    if (scene.onFloor(Math.min(...heights), Math.max(...heights))) box(corners, "#33425a66", "#3d4e69");
  }
}

// Returns those that are in view.
function drawZones(layer, scene) {
  const { pen } = layer, { site, view, marked } = scene;
  const zones = site.zones.filter(({ z, bounds }) => {
    const [left, bottom] = view.pixel(bounds), [right, top] = view.pixel(bounds.slice(2));
    return right > 0 && bottom > 0 && left < view.width && top < view.height && (!z || scene.onFloor(...z));
  });
  for (const zone of zones) {
    layer.path(zone.polygon.map((corner) => view.pixel(corner)));
    pen.closePath();
    Object.assign(pen, { fillStyle: `${ZONE}12`, strokeStyle: `${ZONE}70`, lineWidth: 1 });
    if (zone === marked) Object.assign(pen, { strokeStyle: MARKED, lineWidth: 2 });
    pen.fill();
    pen.stroke();
  }
  return zones;
}

function nameZone(layer, { view, occupants, tags, liveTags, marked }, zone) {
  const [left, , right] = zone.bounds, widest = zone === marked ? Infinity : (right - left) * view.scale - 6;
  if (widest < 20) return;
  const count = tags === liveTags && occupants.get(zone.name);
  const corner = zone.polygon.reduce((best, each) => (each[1] - each[0] > best[1] - best[0] ? each : best));
  const text = isolated(zone.name) + (count ? ` (${count})` : "");
  layer.label([text], view.pixel(corner), ZONE, [[1, 1], [1, -1]], { gap: 4, widest });
}

function drawReceivers(layer, scene) {
  const { site, view, troubled, marked } = scene;
  const inView = (each) => each.position && view.holds(view.pixel(each.position), 8);
  const receivers = site.receivers.filter(inView), few = receivers.length * ROOM_PX2 <= view.width * view.height;
  const mark = ({ position }, outline, size, colour) => {
    const [x, y] = view.pixel(position);
    layer.path(outline.map(([right, down]) => [x + size * right, y + size * down]));
    layer.pen.fillStyle = colour;
    layer.pen.fill();
  };
  for (const tag of site.references.filter(inView)) mark(tag, [[0, -1], [1, 0], [0, 1], [-1, 0]], few ? 5 : 3, FAINT);
  const urgency = (receiver) => 2 * (receiver === marked) + troubled.has(receiver.name);
  for (const receiver of receivers.sort((a, b) => urgency(b) - urgency(a))) {
    const bad = troubled.has(receiver.name), plain = !urgency(receiver);
    mark(receiver, [[0, -1.1], [1, 0.7], [-1, 0.7]], few || !plain ? 7 : 3.5, bad ? BAD : GOOD);
    if (plain && !few) continue;
    const colour = receiver === marked ? MARKED : bad ? BAD : FAINT;
    layer.label([receiver.name], view.pixel(receiver.position), colour, [[0, 1]], { gap: 8 });
  }
}
