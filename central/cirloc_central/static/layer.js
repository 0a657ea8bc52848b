// A canvas over the floor, on which no two labels overlap.

const LINE_PX = 13, CELL_PX = 7;
const HALO = "#0d131c";

export class Layer {
  #taken = new Set();

  constructor(canvas) {
    this.canvas = canvas;
    this.pen = canvas.getContext("2d");
  }

  clear({ width, height }) {
    const { canvas, pen } = this;
    const size = [width, height].map((pixels) => Math.round(pixels * devicePixelRatio));
    if (canvas.width !== size[0] || canvas.height !== size[1]) [canvas.width, canvas.height] = size;
    pen.setTransform(devicePixelRatio, 0, 0, devicePixelRatio, 0, 0);
    pen.clearRect(0, 0, width, height);
    Object.assign(pen, { font: "11px system-ui, sans-serif", textBaseline: "middle", lineJoin: "round" });
    this.width = width;
    this.#taken.clear();
  }

  path(pixels) {
    this.pen.beginPath();
    for (const [x, y] of pixels) this.pen.lineTo(x, y);
  }

  // Keeps further labels off those of another layer.
  avoid(other) {
    for (const cell of other.#taken) this.#taken.add(cell);
  }

  // Keeps labels off a rectangle, unless something else has some of it.
  reserve(left, top, width, height) {
    const cells = [], cell = (pixels) => Math.floor(pixels / CELL_PX);
    for (let column = cell(left); column <= cell(left + width - 1); column++) {
      for (let row = cell(top); row <= cell(top + height - 1); row++) {
        if (this.#taken.has(column * 4096 + row)) return false;
        cells.push(column * 4096 + row);
      }
    }
    for (const each of cells) this.#taken.add(each);
    return true;
  }

  // Writes `lines` at the first of `sides` that has room. A side is [1, -1] for right and above.
  label(lines, [x, y], colour, sides, { gap = 7, widest = Infinity, backed = false } = {}) {
    const { pen } = this, height = lines.length * LINE_PX;
    const width = Math.max(...lines.map((line) => pen.measureText(line).width));
    for (const [across, down] of width > widest ? [] : sides) {
      const wanted = x + across * gap + ((across - 1) * width) / 2;
      const left = Math.max(2, Math.min(wanted, this.width - width - 2));
      const top = y + down * gap + ((down - 1) * height) / 2;
      if (!this.reserve(left, top + 2, width, height - 4)) continue;
      pen.fillStyle = HALO;
      if (backed) pen.fillRect(left - 3, top - 2, width + 6, height + 3);
      Object.assign(pen, { fillStyle: colour, strokeStyle: HALO, lineWidth: 3 });
      lines.forEach((line, i) => {
        pen.strokeText(line, left, top + (i + 0.5) * LINE_PX);
        pen.fillText(line, left, top + (i + 0.5) * LINE_PX);
      });
      return;
    }
  }
}
