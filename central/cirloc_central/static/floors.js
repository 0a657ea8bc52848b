// The choice of a floor, and the floors' plans.
import { url } from "./stream.js";
import { $, element } from "./text.js";

export class Floors {
  #plans = []; // each floor that has one, with its image

  constructor(scene) {
    this.scene = scene;
    $("floors").onchange = () => {
      scene.setFloor(scene.site.floors[$("floors").selectedIndex - 1]);
      scene.following = false;
    };
    scene.addEventListener("site", () => this.#load(scene.site.floors));
    scene.addEventListener("floor", () => ($("floors").selectedIndex = 1 + scene.site.floors.indexOf(scene.floor)));
  }

  // Puts the plans where the view has their corners.
  place() {
    const { view, floor } = this.scene;
    for (const [each, image] of this.#plans) {
      const [[left, bottom], [right, top]] = each.corners.map((corner) => view.pixel(corner));
      const box = { left, top, width: right - left, height: bottom - top };
      for (const [side, pixels] of Object.entries(box)) image.style[side] = `${pixels}px`;
      image.hidden = floor !== null && floor !== each;
    }
  }

  #load(floors) {
    $("floors").hidden = !floors.some((floor) => floor.z) && floors.length < 2;
    $("floors").replaceChildren(...["All floors", ...floors.map(({ name }) => name)].map((name) => element("option", name)));
    this.#plans = floors.filter((floor) => floor.plan).map((floor) => [floor, planImage(floor)]);
    $("plans").replaceChildren(...this.#plans.map(([, image]) => image));
  }
}

// As an image, an SVG runs no script and loads nothing.
function planImage({ name, plan }) {
  const image = element("img");
  image.alt = `The plan of ${name} cannot be shown: its file is damaged, or is an SVG without xmlns.`;
  image.onerror = () => image.classList.add("broken");
  image.onload = () => image.classList.toggle("paper", isLight(image));
  image.src = url(plan) + (plan.endsWith(".svg") ? "#svgView(preserveAspectRatio(none))" : "");
  return image;
}

// A drawing on white paper is inverted, to suit the dark map.
function isLight(image) {
  const pen = new OffscreenCanvas(16, 16).getContext("2d");
  pen.fillStyle = "#fff";
  pen.fillRect(0, 0, 16, 16);
  pen.drawImage(image, 0, 0, 16, 16);
  try {
    const greens = pen.getImageData(0, 0, 16, 16).data.filter((_, i) => i % 4 === 1);
    return greens.filter((green) => green > 127).length > greens.length / 2;
  } catch {
    return true; // a browser may not let an SVG with HTML in it be read
  }
}
