"""Reads the map as its user does: by what is painted on its canvases."""

import numpy as np

from tests.outputs import until

# Keeps the dots and the labels of each canvas's last frame.
WATCH = """
const pen = CanvasRenderingContext2D.prototype;
function watch(method, note) {
  const original = pen[method];
  pen[method] = function (...given) {
    note(this.canvas, ...given);
    return original.apply(this, given);
  };
}
watch("clearRect", (canvas) => Object.assign(canvas, { dots: [], labels: {} }));
watch("arc", (canvas, x, y, radius) => radius <= 3.5 && canvas.dots.push([x, y]));
const visible = (text) => text.replace(/[\\u2068\\u2069]/g, "");
watch("fillText", (canvas, text, x, y) => (canvas.labels[visible(text)] = [x, y]));
"""


class MapPage:
    """Pixels count from the upper left corner of the floor."""

    def __init__(self, visit, url, **options):
        self.page = page = visit(url, script=WATCH, **options)
        page.wait_for_selector("body:not(.offline)")
        self.floor = page.locator("#floor")

    def __getitem__(self, selector):
        return self.page.locator(selector)

    def dots(self):
        return np.reshape(self.floor.evaluate("(canvas) => canvas.dots ?? []"), (-1, 2))

    def labels(self, canvas="#floor"):
        return self[canvas].evaluate("(canvas) => canvas.labels ?? {}")

    def middle(self):
        box = self.floor.bounding_box()
        return np.array([box["width"], box["height"]]) / 2

    def on_screen(self, pixel):
        box = self.floor.bounding_box()
        return {"x": box["x"] + float(pixel[0]), "y": box["y"] + float(pixel[1])}

    def has_dot_at(self, pixel):
        return (np.hypot(*(self.dots() - pixel).T) < 1).any()

    def wait_for_dots(self, count):
        until(lambda: len(self.dots()) == count)
        return self.dots()
