// Mouse, fingers and keys on the floor: pan, zoom, point and pin.

const TAP_PX = 8; // a press that moves further is a drag
const REACH_PX = { mouse: 14, pen: 14, touch: 28 };
const KEY_PX = 60, KEY_ZOOM = 1.5;

const middle = (points) => [0, 1].map((axis) => points.reduce((sum, p) => sum + p[axis], 0) / points.length);
const distance = ([ax, ay], [bx, by]) => Math.hypot(ax - bx, ay - by);

export function watchGestures(canvas, scene) {
  const { view } = scene, pressed = new Map(); // each pointer's pixel
  let start, dragged;
  const pixelOf = (event) => [event.offsetX, event.offsetY];
  const pan = (right, down) => ((scene.following = false), view.pan(right, down));

  canvas.onpointerdown = (event) => {
    if (event.button) return;
    canvas.setPointerCapture(event.pointerId);
    pressed.set(event.pointerId, (start = pixelOf(event)));
    dragged = pressed.size > 1;
  };
  canvas.onpointermove = (event) => {
    const pixel = pixelOf(event);
    scene.pointer = pressed.size ? null : [...pixel, REACH_PX.mouse];
    if (!pressed.has(event.pointerId) || !(dragged ||= distance(start, pixel) > TAP_PX)) return;
    const before = [...pressed.values()], after = [...pressed.set(event.pointerId, pixel).values()];
    const [from, to] = [middle(before), middle(after)];
    if (pressed.size === 1) return pan(to[0] - from[0], to[1] - from[1]);
    view.pan(to[0] - from[0], to[1] - from[1]);
    view.zoom(Math.max(distance(...after), 1) / Math.max(distance(...before), 1), to);
  };
  canvas.onpointerup = (event) => {
    if (!pressed.delete(event.pointerId) || dragged) return;
    scene.pin(scene.nearest(...pixelOf(event), REACH_PX[event.pointerType] ?? REACH_PX.mouse)?.id ?? null);
  };
  canvas.onpointercancel = (event) => pressed.delete(event.pointerId);
  canvas.onpointerleave = () => (scene.pointer = null);
  canvas.ondblclick = () => scene.pinned === null && scene.fit();
  canvas.onwheel = (event) => {
    event.preventDefault();
    view.zoom(0.998 ** event.deltaY, pixelOf(event));
  };

  const keys = {
    "+": () => view.zoom(KEY_ZOOM),
    "-": () => view.zoom(1 / KEY_ZOOM),
    0: () => scene.fit(),
    ArrowLeft: () => pan(KEY_PX, 0),
    ArrowRight: () => pan(-KEY_PX, 0),
    ArrowUp: () => pan(0, KEY_PX),
    ArrowDown: () => pan(0, -KEY_PX),
    Escape: () => scene.pin(null),
  };
  canvas.onkeydown = (event) => {
    if (event.ctrlKey || event.metaKey || event.altKey || !keys[event.key]) return;
    event.preventDefault();
    keys[event.key]();
  };
  for (const button of document.querySelectorAll("[data-key]")) button.onclick = keys[button.dataset.key];
}
