// Draws the tags: trails, error circles, dots, and as many names as have room.
import { duration, isolated, number } from "./text.js";

const SILENT = "#8b9ab0";
const ROOM_PX2 = 4000; // of the view for each tag; with less, dots are smaller and have no names
const SIDES = [[1, -1], [1, 1], [-1, -1], [-1, 1]];

export function drawTags(layer, scene, siteLayer) {
  const { pen } = layer, { view, tags, found, pinned } = scene, now = tags.now();
  const pointed = scene.pointer && scene.nearest(...scene.pointer);
  const circle = ([x, y], radius) => (pen.beginPath(), pen.arc(x, y, radius, 0, 2 * Math.PI));
  layer.clear(view);
  layer.canvas.style.cursor = pointed ? "pointer" : "";

  const shown = [];
  for (const tag of tags.byId.values()) {
    const pixel = view.pixel(tag.at), silence = tags.silence(tag, now);
    if (!view.holds(pixel, 4) || !scene.onFloor(tag.z)) continue;
    const rank = tag === pointed ? 4 : tag.id === pinned ? 3 : found && !found.has(tag.id) ? 0 : silence ? 1 : 2;
    shown.push({ tag, pixel, silence, rank, colour: silence ? SILENT : scene.colour(tag.id) });
  }
  shown.sort((a, b) => b.rank - a.rank);
  const room = (count) => (view.width * view.height) / (count * ROOM_PX2);
  const dot = Math.min(3.5, Math.max(1.2, 6 * Math.sqrt(room(shown.length))));

  for (const { tag, pixel, silence, rank, colour } of shown.toReversed()) {
    const strength = [0.15, 0.6][rank] ?? 1, radius = Math.min(tag.radius * view.scale, 1e4);
    Object.assign(pen, { fillStyle: colour, strokeStyle: colour, lineWidth: 1 });
    if (tag.trail.length && !silence) {
      pen.globalAlpha = 0.55 * strength;
      layer.path([...tag.trail.map((point) => view.pixel(point)), pixel]);
      pen.stroke();
    }
    if (radius > 4 && (rank > 2 || !silence)) {
      pen.globalAlpha = 0.18 * strength;
      circle(pixel, radius);
      pen.fill();
    }
    pen.globalAlpha = strength;
    circle(pixel, rank > 2 ? 3.5 : dot);
    pen.fill();
    if (rank > 2) {
      Object.assign(pen, { strokeStyle: "#fff", lineWidth: 1.5 });
      circle(pixel, 7);
      pen.stroke();
    }
  }

  pen.globalAlpha = 1;
  const name = ({ tag, pixel, silence, rank, colour }) => {
    const title = isolated(scene.name(tag.id)) + (silence ? `  ${duration(silence)} ago` : "");
    const lines = tag === pointed ? [title, place(tag)] : [title];
    layer.label(lines, pixel, rank > 2 ? "#fff" : colour, SIDES, rank > 2 ? { gap: 9, backed: true } : { gap: 5 });
  };
  shown.filter(({ rank }) => rank > 2).forEach(name);
  const others = shown.filter(({ rank }) => rank === 1 || rank === 2);
  if (room(others.length) < 1) return;
  layer.avoid(siteLayer);
  for (const { pixel: [x, y] } of others) layer.reserve(x, y, 1, 1);
  others.forEach(name);
}

function place({ x, y, z, radius, zRadius }) {
  const height = zRadius > 0 ? `, z ± ${number(zRadius, 2)} m` : "";
  return `(${[x, y, z].map((value) => value.toFixed(2)).join(", ")}) ± ${number(radius, 2)} m${height}`;
}
