// The floor plan: a canvas in the site's metres, with y upwards.

const TRAIL_MS = 3000, STALE_MS = 3000, FORGET_MS = 60000, GLIDE_MS = 80, FRAME_MS = 30;
const JUMP_M = 5; // a trail is not drawn across a longer step
const MAX_LABELS = 24, MAX_TRAILS = 500, MARGIN_PX = 62;
const COLOURS = ["#4cc9f0", "#ffc145", "#c49bff", "#ff8fab", "#a3e635", "#ff9f5a", "#7aa2ff"];
const FAINT = "#8b9ab0", GOOD = "#3ddc97", BAD = "#ff6b6b";

export class Floor {
  tags = new Map();
  states = new Map();
  addresses = {};
  wanted = "";
  site = null;
  bounds = null; // [left, bottom, right, top]
  chosen = null; // the view, once the user has panned or zoomed
  pointer = null;
  drawnAt = 0;

  constructor(canvas) {
    this.canvas = canvas;
    this.pen = canvas.getContext("2d");
    canvas.ondblclick = () => (this.chosen = null);
    canvas.onpointerleave = () => (this.pointer = null);
    canvas.onpointermove = (event) => {
      this.pointer = [event.offsetX, event.offsetY];
      const { scale, x, y } = this.view();
      if (event.buttons) this.chosen = { scale, x: x + event.movementX, y: y + event.movementY };
    };
    canvas.onwheel = (event) => {
      event.preventDefault();
      const { scale, x, y } = this.view(), { offsetX, offsetY } = event;
      const zoom = Math.min(2000, Math.max(0.1, scale * 0.998 ** event.deltaY)) / scale;
      const about = (origin, at) => at + (origin - at) * zoom;
      this.chosen = { scale: scale * zoom, x: about(x, offsetX), y: about(y, offsetY) };
    };
    const frame = (now) => {
      requestAnimationFrame(frame);
      if (this.site && now - this.drawnAt >= FRAME_MS) this.draw(now);
    };
    requestAnimationFrame(frame);
  }

  setSite(site) {
    this.site = site;
    const places = [...site.receivers, ...site.references].map((each) => each.position);
    const points = [...places, ...site.obstacles.flat(), ...(site.area ?? [])].filter(Boolean);
    const [xs, ys] = [0, 1].map((axis) => (points.length ? points.map((p) => p[axis]) : [0, 10]));
    this.bounds = [Math.min(...xs), Math.min(...ys), Math.max(...xs), Math.max(...ys)];
  }

  // Rows of id, x, y, z, radius, z's radius and age.
  update(rows) {
    const now = performance.now();
    for (let i = 0; i < rows.length; i += 7) {
      const [id, x, y, z, radius, zRadius, age] = rows.subarray(i, i + 7);
      let tag = this.tags.get(id);
      if (!tag || Math.hypot(x - tag.x, y - tag.y) > JUMP_M) tag = { id, at: [x, y], trail: [] };
      else if (age === 0) tag.trail.push([...tag.at, now]);
      while (tag.trail.length && tag.trail[0][2] < now - TRAIL_MS) tag.trail.shift();
      this.tags.set(id, Object.assign(tag, { x, y, z, radius, zRadius, seenAt: now - 1000 * age }));
    }
  }

  // Pixels a metre, and the pixel of the origin.
  view() {
    if (this.chosen) return this.chosen;
    const [left, bottom, right, top] = this.bounds ?? [0, 0, 1, 1];
    const { clientWidth: width, clientHeight: height } = this.canvas;
    const fit = (pixels, metres) => Math.max(pixels - 2 * MARGIN_PX, 50) / Math.max(metres, 1);
    const scale = Math.min(fit(width, right - left), fit(height, top - bottom));
    return { scale, x: (width - scale * (left + right)) / 2, y: (height + scale * (bottom + top)) / 2 };
  }

  draw(now) {
    const { canvas, pen } = this, { clientWidth: width, clientHeight: height } = canvas;
    const size = [width, height].map((pixels) => Math.round(pixels * devicePixelRatio));
    if (canvas.width !== size[0] || canvas.height !== size[1]) [canvas.width, canvas.height] = size;
    pen.setTransform(devicePixelRatio, 0, 0, devicePixelRatio, 0, 0);
    pen.clearRect(0, 0, width, height);
    pen.font = "11px system-ui, sans-serif";
    pen.textBaseline = "middle";
    const view = this.view();
    const pixel = ([x, y]) => [view.x + x * view.scale, view.y - y * view.scale];
    this.drawGrid(view, width, height);
    this.drawSite(pixel);
    this.drawTags(pixel, view.scale, now);
    this.drawnAt = now;
  }

  drawGrid({ scale, x, y }, width, height) {
    const { pen } = this, decade = 10 ** Math.floor(Math.log10(60 / scale));
    const step = decade * [1, 2, 5, 10].find((n) => n * decade * scale >= 60);
    const pitch = step * scale, metres = (n) => String(Number((n * step).toFixed(3)));
    for (let n = Math.ceil(-x / pitch); x + n * pitch < width; n++) {
      pen.fillStyle = "#18212f";
      pen.fillRect(Math.round(x + n * pitch), 0, 1, height);
      this.label(metres(n), x + n * pitch + 4, height - 10, "#5d6c84");
    }
    for (let n = Math.ceil((y - height + 30) / pitch); y - n * pitch > 0; n++) {
      pen.fillStyle = "#18212f";
      pen.fillRect(0, Math.round(y - n * pitch), width, 1);
      this.label(metres(n), 6, y - n * pitch - 8, "#5d6c84");
    }
  }

  drawSite(pixel) {
    const { pen, site } = this;
    const box = (corners, fill, stroke) => {
      const [[x0, y0], [x1, y1]] = corners.map(pixel);
      Object.assign(pen, { fillStyle: fill, strokeStyle: stroke, lineWidth: 1 });
      pen.fillRect(x0, y0, x1 - x0, y1 - y0);
      pen.strokeRect(x0, y0, x1 - x0, y1 - y0);
    };
    const mark = (position, outline, colour) => {
      const [x, y] = pixel(position);
      pen.beginPath();
      for (const [dx, dy] of outline) pen.lineTo(x + dx, y + dy);
      pen.fillStyle = colour;
      pen.fill();
      return [x, y];
    };
    pen.setLineDash([5, 4]);
    if (site.area) box(site.area, "#4cc9f00c", "#4cc9f055");
    pen.setLineDash([]);
    for (const corners of site.obstacles) box(corners, "#33425a66", "#3d4e69");
    for (const { position } of site.references) mark(position, [[0, -5], [5, 0], [0, 5], [-5, 0]], FAINT);
    for (const { name, position } of site.receivers.filter((receiver) => receiver.position)) {
      const good = this.states.get(name) === "ok";
      const [x, y] = mark(position, [[0, -8], [7, 5], [-7, 5]], good ? GOOD : BAD);
      this.label(name, x, y + 15, good ? FAINT : BAD, "center");
    }
  }

  drawTags(pixel, scale, now) {
    const { pen, tags, wanted, pointer } = this;
    const glide = 1 - Math.exp((this.drawnAt - now) / GLIDE_MS);
    const disc = (x, y, radius, alpha) => {
      pen.globalAlpha = alpha;
      pen.beginPath();
      pen.arc(x, y, radius, 0, 2 * Math.PI);
      pen.fill();
    };
    for (const tag of tags.values()) {
      const age = now - tag.seenAt;
      if (age > FORGET_MS) tags.delete(tag.id);
      tag.at = [tag.at[0] + (tag.x - tag.at[0]) * glide, tag.at[1] + (tag.y - tag.at[1]) * glide];
      const address = this.addresses[tag.id] ?? "";
      const [x, y] = pixel(tag.at), name = this.site.names[tag.id] ?? (address || String(tag.id));
      const found = wanted && (`${name}\n${address}`.toLowerCase().includes(wanted) || String(tag.id) === wanted);
      const alpha = wanted && !found ? 0.15 : age > STALE_MS ? 0.45 : 1;
      const colour = age > STALE_MS ? FAINT : COLOURS[tag.id % COLOURS.length];
      Object.assign(pen, { fillStyle: colour, strokeStyle: colour, lineWidth: 1 });
      if (age < TRAIL_MS && tags.size <= MAX_TRAILS) {
        pen.globalAlpha = 0.55 * alpha;
        pen.beginPath();
        for (const point of tag.trail) pen.lineTo(...pixel(point));
        pen.lineTo(x, y);
        pen.stroke();
      }
      disc(x, y, Math.min(tag.radius * scale, 1e4), 0.2 * alpha);
      disc(x, y, 3, alpha);
      const pointed = pointer && Math.hypot(x - pointer[0], y - pointer[1]) < 10;
      if (!(pointed || found || tags.size <= MAX_LABELS)) continue;
      const place = [tag.x, tag.y, tag.z].map((value) => value.toFixed(2)).join(", ");
      const height = tag.zRadius > 0 ? `, z ± ${tag.zRadius.toFixed(2)} m` : "";
      const detail = pointed ? `  (${place}) ± ${tag.radius.toFixed(2)} m${height}` : "";
      const since = age > STALE_MS ? `  ${Math.round(age / 1000)} s ago` : "";
      this.label(name + detail + since, x + 8, y - 8, colour);
    }
    pen.globalAlpha = 1;
  }

  label(text, x, y, fillStyle, textAlign = "left") {
    Object.assign(this.pen, { fillStyle, textAlign }).fillText(text, x, y);
  }
}
