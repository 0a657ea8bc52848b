// Moves tags as the history has them. It fetches a little ahead of the time that is shown.
import { ask, oneAtATime } from "./api.js";
import { Tags } from "./tags.js";

const LOOK_BACK_MS = 120000; // for the tags' last places before a time
const CROWD = 300; // tags
// How much of the wall clock's time a step and a request cover.
const FEW = { stepMs: 200, aheadMs: 6000 }, MANY = { stepMs: 1000, aheadMs: 5000 };

export class Playback {
  time = null; // UTC in milliseconds; null while the map is live
  speed = 0; // 0 while it is paused
  tags = new Tags(() => this.time);
  #run = null; // since the last seek: the rows that wait, and the time that they reach to

  // `storedUntil` gives the end of the history.
  constructor(storedUntil, onError) {
    this.storedUntil = storedUntil;
    this.load = oneAtATime(() => this.#load(), (error) => ((this.speed = 0), onError(error)));
  }

  get loading() {
    return this.#run !== null && (this.#run.until === null || (this.speed > 0 && this.time >= this.#run.until));
  }

  seek(time, speed = this.speed) {
    Object.assign(this, { time, speed });
    this.#run = time === null ? null : { rows: [], until: null };
    this.load();
  }

  // Time stands still while rows are on their way.
  advance(wallMs) {
    const run = this.#run;
    if (!this.speed || run?.until == null) return;
    this.time = Math.min(this.time + wallMs * this.speed, run.until);
    const later = run.rows.findIndex(({ time }) => Date.parse(time) > this.time);
    this.tags.update(run.rows.splice(0, later < 0 ? Infinity : later).map((row) => this.#tagRow(row)));
    if (this.time >= this.storedUntil()) this.seek(this.time, 0);
    else this.load();
  }

  async #load() {
    const run = this.#run, { time, speed, tags } = this;
    if (run?.until === null) {
      const { positions } = await ask("positions", { from: time - LOOK_BACK_MS, to: time, step_s: LOOK_BACK_MS / 1000 });
      if (!this.#run) return;
      // While the slider is dragged, an answer that is a moment old is better than none.
      const last = new Map(positions.map((row) => [row.tag, this.#tagRow(row, time)]));
      tags.byId.clear();
      tags.speed = speed || 1;
      tags.update(last.values());
      run.until = time;
    } else if (run && speed) {
      const { stepMs, aheadMs } = tags.byId.size > CROWD ? MANY : FEW;
      const to = Math.min(run.until + aheadMs * speed, this.storedUntil());
      if (to <= run.until || run.until - time > (aheadMs * speed) / 2) return;
      const { positions } = await ask("positions", { from: run.until, to, step_s: (stepMs * speed) / 1000 });
      run.rows = run.rows.concat(positions);
      run.until = to;
    }
  }

  #tagRow({ tag, x, y, z, radius_m, time }, now = this.time) {
    return [tag, x, y, z, radius_m, 0, (now - Date.parse(time)) / 1000];
  }
}
