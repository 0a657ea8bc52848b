// The heat map: how long tags have spent in each cell of the floor.
import { ask } from "./api.js";
import { $, duration, isolated, setText, shortTime } from "./text.js";

const SHADES = ["#420a6890", "#6a176e90", "#93266790", "#bc375490", "#dd513a90", "#f3781998", "#fca50aa8", "#f6d746c0"];
const CELLS_M = [0.5, 1, 2, 5, 10, 20, 50], MOST_ACROSS = 150;

// Of the chosen floor, and of the pinned tag if there is one. Each shade has twice the time of the one before.
export async function loadHeat(scene, from, to) {
  const { bounds: [left, bottom, right, top], floor, pinned } = scene;
  const across = Math.max(right - left, top - bottom);
  const wanted = CELLS_M.find((side) => across / side <= MOST_ACROSS) ?? CELLS_M.at(-1);
  const [z_low, z_high] = floor?.z ?? [];
  setText($("heat-note"), "No heat map yet");
  $("heat-scale").hidden = true;
  const { cell_m: side, cells } = await ask("heat", { from, to, cell_m: wanted, tag: pinned, z_low, z_high });
  // A few parked tags must not leave every path in the darkest shade.
  const sorted = Float64Array.from(cells, ({ seconds }) => seconds).sort();
  const hot = sorted[Math.floor(0.98 * sorted.length)], last = SHADES.length - 1;
  const heat = SHADES.map((colour) => [colour, new Path2D()]);
  for (const { x, y, seconds } of cells) {
    const shade = Math.min(last, Math.max(0, last + Math.floor(Math.log2(seconds / hot)) || 0));
    heat[shade][1].rect(x - side / 2, y - side / 2, side, side);
  }
  const whose = pinned === null ? "all tags" : isolated(scene.name(pinned));
  const span = `${whose}, ${shortTime(from)} to ${shortTime(to)}`;
  setText($("heat-note"), cells.length ? `Time in each ${side} m cell: ${span}` : `Nothing is stored of ${span}`);
  $("heat-scale").hidden = !cells.length;
  $("heat-shades").style.background = `linear-gradient(to right, ${SHADES})`;
  setText($("heat-bottom"), `under ${duration((1000 * hot) / 2 ** (last - 1))}`);
  setText($("heat-top"), `${duration(1000 * hot)} or more`);
  return heat;
}
