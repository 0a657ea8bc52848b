// Which part of the site is on the screen. Metres have y upwards, and pixels downwards.

const LEAST_SCALE = 0.05, MOST_SCALE = 1000;

// [left, bottom, right, top]
export function boundsOf(points) {
  const bounds = [Infinity, Infinity, -Infinity, -Infinity];
  for (const [x, y] of points.length ? points : [[0, 0], [10, 10]]) {
    bounds[0] = Math.min(bounds[0], x);
    bounds[1] = Math.min(bounds[1], y);
    bounds[2] = Math.max(bounds[2], x);
    bounds[3] = Math.max(bounds[3], y);
  }
  return bounds;
}

export class View {
  scale = 1; // pixels a metre
  x = 0; // the origin's pixel
  y = 0;
  width = 0;
  height = 0;
  fitted = true; // to the whole floor, until it is moved

  pixel([x, y]) {
    return [this.x + x * this.scale, this.y - y * this.scale];
  }

  holds([x, y], margin = 0) {
    return x > -margin && y > -margin && x < this.width + margin && y < this.height + margin;
  }

  resize({ width, height }) {
    this.x += (width - this.width) / 2;
    this.y += (height - this.height) / 2;
    Object.assign(this, { width, height });
  }

  pan(right, down) {
    Object.assign(this, { x: this.x + right, y: this.y + down, fitted: false });
  }

  // The given pixel stays where it is.
  zoom(factor, [x, y] = [this.width / 2, this.height / 2]) {
    factor = Math.min(MOST_SCALE, Math.max(LEAST_SCALE, this.scale * factor)) / this.scale;
    this.scale *= factor;
    this.pan((this.x - x) * (factor - 1), (this.y - y) * (factor - 1));
  }

  centre([x, y]) {
    const [left, top] = [this.width / 2 - x * this.scale, this.height / 2 + y * this.scale];
    Object.assign(this, { x: left, y: top, fitted: false });
  }

  // Shows the bounds, and `aroundM` more on each side.
  show([left, bottom, right, top], aroundM = 0) {
    const margin = Math.min(56, this.width / 14);
    const fit = (pixels, metres) => Math.max(pixels - 2 * margin, 50) / Math.max(metres + 2 * aroundM, 1);
    this.scale = Math.min(fit(this.width, right - left), fit(this.height - 40, top - bottom));
    this.centre([(left + right) / 2, (bottom + top) / 2]);
  }
}
