// The controls under the floor, which choose the time that the tags, the events and the heat map show.
import { ask, oneAtATime } from "./api.js";
import { loadHeat } from "./heat.js";
import { Playback } from "./playback.js";
import { $, localTime, setText, shortTime } from "./text.js";

const RENEW_MS = 10000; // between questions for how far the history reaches
const EVENTS_MS = 1000, LIVE_EVENTS_MS = 30000; // between questions for events
const EVENTS_BACK_MS = 86400000;
const TICK_MS = 100;

export class Timeline {
  stored = null; // [from, to] of the history, in milliseconds
  #from = 0; // of the slider
  #to = 0;
  #eventsAsked = { at: 0, time: null };
  #problem = "";

  // `onEvents` takes the newest stored events before the time that is shown.
  constructor(scene, onEvents) {
    const onError = (error) => (this.#problem = error.status ? error.message : "The server does not answer.");
    this.scene = scene;
    this.playback = new Playback(() => this.stored[1], onError);
    this.renew = oneAtATime(() => this.#renew(), () => {}); // the header tells of a lost connection
    this.renewHeat = oneAtATime(() => this.#renewHeat(), onError);
    this.renewEvents = oneAtATime(async () => onEvents(await this.#events()), (error) => {
      if (this.playback.time !== null) onError(error); // live, the stream brings them too
    });
    for (const change of ["pin", "floor"]) scene.addEventListener(change, this.renewHeat);
    scene.addEventListener("pin", () => this.stored && this.renewEvents());
    this.#watchControls();
    setInterval(() => this.stored && !document.hidden && this.renew(), RENEW_MS);
    let tickedAt = 0;
    setInterval(() => {
      if (this.stored && !document.hidden) this.#tick(Math.min(performance.now() - tickedAt, 10 * TICK_MS));
      tickedAt = performance.now();
    }, TICK_MS);
  }

  // null is live.
  goTo(time, speed = this.playback.speed) {
    const { scene, playback, stored } = this;
    this.#problem = "";
    if (time === null) playback.seek(null, 0);
    else playback.seek(Math.min(Math.max(time, stored[0] + 1), stored[1]), speed);
    scene.tags = time === null ? scene.liveTags : playback.tags;
    this.#tick(0);
  }

  #watchControls() {
    const { playback } = this, speed = () => Number($("speed").value);
    $("live").onclick = () => (this.goTo(null), this.#placeSlider(), this.renewHeat());
    $("play").onclick = () => {
      const atEnd = playback.time === null || playback.time >= this.stored[1];
      this.goTo(atEnd ? this.#from : playback.time, playback.speed ? 0 : speed());
    };
    $("speed").onchange = () => playback.speed && this.goTo(playback.time, speed());
    $("slider").oninput = () => this.goTo(this.#from + 1000 * $("slider").valueAsNumber);
    $("time").onchange = () => $("time").value && this.goTo(new Date($("time").value).getTime());
    $("span").onchange = () => (this.#placeSlider(), this.renewHeat());
    $("heat").onclick = () => {
      $("heat").ariaPressed = $("heat").ariaPressed !== "true";
      this.#problem = "";
      this.renewHeat();
    };
  }

  async #renew() {
    // A server without a history answers 404.
    const { from, to } = await ask("history").catch((error) => (error.status === 404 ? {} : Promise.reject(error)));
    if (!from && this.stored) this.goTo(null);
    this.stored = from ? [Date.parse(from), Date.parse(to) + 1] : null;
    $("timeline").hidden = !this.stored;
    if (from === null) setTimeout(this.renew, RENEW_MS / 5);
    if (this.stored && this.playback.time === null) this.#placeSlider();
  }

  async #renewHeat() {
    const wanted = () => this.stored && $("heat").ariaPressed === "true";
    this.scene.heat = null;
    $("heat-key").hidden = !wanted();
    const heat = wanted() && (await loadHeat(this.scene, this.#from, this.#to));
    if (wanted()) this.scene.heat = heat;
  }

  async #events() {
    const to = this.playback.time, from = (to ?? this.stored[1]) - EVENTS_BACK_MS;
    this.#eventsAsked = { at: performance.now(), time: to };
    return (await ask("events", { from, to, tag: this.scene.pinned, limit: 100, newest: true })).events;
  }

  // Around the time that is shown, within what is stored.
  #placeSlider() {
    const [first, last] = this.stored, length = Number($("span").value) * 1000;
    this.#from = Math.max(first, Math.min((this.playback.time ?? last) - length / 2, last - length));
    this.#to = Math.min(last, this.#from + length);
  }

  #tick(wallMs) {
    const { playback } = this;
    playback.advance(wallMs);
    const { time, speed, loading } = playback, past = time !== null, asked = this.#eventsAsked;
    if (past && (time < this.#from || time > this.#to)) (this.#placeSlider(), this.renewHeat());
    const pause = time !== asked.time ? EVENTS_MS : past ? Infinity : LIVE_EVENTS_MS;
    if (!asked.at || performance.now() - asked.at > pause) this.renewEvents();

    const shown = time ?? this.#to, seconds = (ms) => Math.ceil((ms - this.#from) / 1000);
    Object.assign($("slider"), { max: seconds(this.#to), value: seconds(shown) });
    if (document.activeElement !== $("time")) $("time").value = localTime(time ?? Date.now());
    document.body.classList.toggle("past", past);
    $("live").ariaPressed = !past;
    setText($("play"), speed ? "Pause" : "Play");
    setText($("slider-from"), shortTime(this.#from));
    setText($("slider-to"), shortTime(this.#to));
    setText($("problem"), this.#problem);
    const remark = loading ? ", loading" : playback.tags.byId.size ? "" : ": nothing is stored";
    setText($("shown"), past ? `Playback of ${shortTime(time)}${remark}` : "");
  }
}
