// Where the tags are and have just been, live or in playback.

const TRAIL_MS = 3000, STALE_MS = 3000, GLIDE_MS = 80;
const JUMP_M = 5; // a trail is not drawn across a longer step
const MOST_TRAILS = 500;

export class Tags {
  byId = new Map();
  speed = 1; // of `now` against the wall clock
  changedAt = -Infinity; // by performance.now()

  // `now` gives the time that is shown, in milliseconds.
  constructor(now) {
    this.now = now;
  }

  // A row is id, x, y, z, radius, z's radius and age in seconds.
  update(rows) {
    const now = this.now();
    for (const [id, x, y, z, radius, zRadius, age] of rows) {
      let tag = this.byId.get(id);
      if (!tag || Math.hypot(x - tag.x, y - tag.y) > JUMP_M * this.speed) {
        this.byId.set(id, (tag = { id, at: [x, y], trail: [] }));
      }
      if (x !== tag.x || y !== tag.y) {
        this.changedAt = performance.now();
        if ("x" in tag && this.byId.size <= MOST_TRAILS) tag.trail.push([...tag.at, now]);
      }
      Object.assign(tag, { x, y, z, radius, zRadius, seenAt: now - 1000 * age });
      this.#shorten(tag.trail, now);
    }
  }

  // The same, and the tags that are not among the rows go.
  replace(rows) {
    const ids = new Set(rows.map(([id]) => id));
    for (const id of this.byId.keys()) if (!ids.has(id)) this.byId.delete(id);
    this.update(rows);
  }

  // Moves each dot towards its tag's place, as far as it gets in so long a frame.
  glide(frameMs) {
    const share = 1 - Math.exp(-frameMs / GLIDE_MS), now = this.now();
    for (const { at, x, y, trail } of this.byId.values()) {
      at[0] += (x - at[0]) * share;
      at[1] += (y - at[1]) * share;
      this.#shorten(trail, now);
    }
  }

  get moving() {
    return performance.now() - this.changedAt < 5 * GLIDE_MS;
  }

  // How long the tag has been silent, or 0 while it is heard.
  silence(tag, now = this.now()) {
    return now - tag.seenAt > STALE_MS * this.speed ? now - tag.seenAt : 0;
  }

  #shorten(trail, now) {
    while (trail.length && trail[0][2] < now - TRAIL_MS * this.speed) trail.shift();
  }
}
