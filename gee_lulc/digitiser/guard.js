// Keys, and input checks that only the browser can make. `guard.py` is the kernel's side.

const PING_INTERVAL_MS = 1000;
const PING_TIMEOUT_MS = 5000;
const CONNECTION_CHECK_INTERVAL_MS = 100;
const DOUBLE_CLICK_MS = 500;
// Leaflet-Geoman's markers for the vertices that were placed so far, in a polygon and in a rectangle.
const PLACED_VERTEX =
  ".geoman-draw-cursor :is(.marker-icon:not(.cursor-marker, .rect-start-marker, .rect-style-marker), " +
  ".rect-start-marker.visible)";
const TEXT_FIELD = "input:not([type=range], [type=color]), textarea, [contenteditable=true]";
const NAME_FIELD_MESSAGES = { ".lulc-new-name": "add_class", ".lulc-rename": "rename_class" };
const BUTTONS_BY_KEY = { Enter: ".lulc-accept", Delete: ".lulc-reject", ArrowLeft: ".lulc-back", ArrowRight: ".lulc-skip" };

function render({ model, el }) {
  const findRoot = () => el.closest(".lulc");
  const pendingPings = new Map();
  const viewId = Math.random().toString(36).slice(2); // replies are broadcast to every view of the widget
  let pingCount = 0;
  let lastPingTime = -Infinity;
  let confirmedAt = new Date();
  let lockCount = 0;
  let lastClickedButton = null;
  let leafletMap = null;
  let hasKeyboard = "voila" in document.body.dataset; // in a notebook, only after a click in this widget

  /** Resolves when the kernel has processed every earlier message, because it handles them in order. */
  function pingKernel() {
    return new Promise((resolve) => {
      const id = `${viewId}-${pingCount++}`;
      lastPingTime = performance.now();
      pendingPings.set(id, { resolve, startTime: lastPingTime, sentAt: new Date() });
      model.send({ type: "ping", id });
    });
  }

  function handleReply({ id }) {
    const ping = pendingPings.get(id);
    if (!ping) return;
    confirmedAt = ping.sentAt;
    for (const [pendingId, { resolve }] of pendingPings) { // a reconnection can lose earlier replies
      pendingPings.delete(pendingId);
      resolve();
      if (pendingId === id) break;
    }
  }

  function checkConnection() {
    const root = findRoot();
    if (!root) return;
    root.style.setProperty("--lulc-fill", model.get("overlay_opacity"));
    if (!leafletMap) findLeafletMap(root);
    // Jupyter and Voilà report a closed websocket at once. Elsewhere, and for a dead kernel, the timeout applies.
    const isDisconnected = (model.widget_manager?.kernel?.connectionStatus ?? "connected") !== "connected";
    const [oldestPing] = pendingPings.values();
    const isBlocked = isDisconnected || (!!oldestPing && performance.now() - oldestPing.startTime > PING_TIMEOUT_MS);
    if (isBlocked !== root.classList.contains("lulc-disconnected")) {
      root.classList.toggle("lulc-disconnected", isBlocked);
      for (const child of root.children) child.inert = isBlocked && !child.contains(el);
      el.replaceChildren(...(isBlocked ? [createAlert(confirmedAt)] : []));
    }
    const intervalMs = oldestPing ? PING_TIMEOUT_MS : PING_INTERVAL_MS;
    if (!isDisconnected && !document.hidden && performance.now() - lastPingTime > intervalMs) pingKernel();
  }

  /** Disables the class buttons until the next validation point has been displayed. */
  async function lockChoices(root) {
    root.classList.toggle("lulc-choices-locked", ++lockCount > 0);
    await sleep(0); // the button's own message must precede the ping
    await pingKernel();
    await sleep(DOUBLE_CLICK_MS);
    root.classList.toggle("lulc-choices-locked", --lockCount > 0);
  }

  async function findLeafletMap(root) {
    const mapModel = await model.widget_manager.get_model(model.get("map_id"));
    const views = await Promise.all(Object.values(mapModel.views));
    const map = views.find((view) => root.contains(view.el))?.obj;
    if (!map || leafletMap) return;
    leafletMap = map;
    map.on("layeradd", ({ layer }) => layer.pm && deferDraggedVertex(layer));
  }

  function filterClick(event) {
    const root = findRoot();
    const button = event.target.closest?.("button");
    const isRepeated = event.detail > 1;
    const hasMoved = isRepeated && button !== lastClickedButton; // the first click changed the layout
    lastClickedButton = button;
    if (!button || !root?.contains(button)) return;
    if (hasMoved || (isRepeated && button.matches(".lulc-once, .lulc-choice, .lulc-class"))) {
      event.stopPropagation();
    } else if (button.matches(".lulc-choice") && lockCount > 0) {
      event.stopPropagation();
    } else if (button.matches(".lulc-step")) {
      lockChoices(root);
    } else if (button.matches(".lulc-undo") && root.querySelector(PLACED_VERTEX)) {
      event.stopPropagation();
      model.send({ type: "discard_shape" });
    }
  }

  /** Returns the function that handles a key outside a text field, or undefined if the key has no use now. */
  function findKeyAction(root, { key, code, ctrlKey, metaKey, shiftKey, altKey, target }) {
    const makeClick = (button) => (button?.offsetParent ? () => button.click() : undefined);
    const vertexCount = root.querySelectorAll(PLACED_VERTEX).length;
    const discardShape = () => model.send({ type: "discard_shape" });
    if (altKey) return;
    if (ctrlKey || metaKey) {
      const selector = { z: shiftKey ? ".lulc-redo" : ".lulc-undo", y: ".lulc-redo" }[key.toLowerCase()];
      return selector && makeClick(root.querySelector(selector));
    }
    const digit = (/^\d$/.exec(key) ?? /^Digit(\d)$/.exec(code))?.at(-1); // some layouts need Shift for digits
    if (digit) {
      const list = root.querySelector(".lulc-classes.lulc-keyed") ?? root.querySelector(".lulc-classes");
      return makeClick(list.querySelectorAll("button")[(Number(digit) + 9) % 10]);
    }
    if (key === "Escape") return vertexCount ? discardShape : () => model.send({ type: "cancel" });
    if (key === "Backspace" && vertexCount) {
      return vertexCount > 1 ? () => leafletMap.pm.Draw.Polygon._removeLastVertex() : discardShape;
    }
    if (key.startsWith("Arrow") && target.matches("select, .noUi-handle")) return;
    if (key === "Enter" && target.matches(".lulc button") && target !== lastClickedButton) return; // reached by Tab
    return BUTTONS_BY_KEY[key] && makeClick(root.querySelector(BUTTONS_BY_KEY[key]));
  }

  function findNameFieldAction({ key, target }) {
    if (key === "Escape") return () => target.blur();
    const [, type] = Object.entries(NAME_FIELD_MESSAGES).find(([selector]) => target.closest(selector)) ?? [];
    if (key !== "Enter" || !type) return;
    return () => {
      model.send({ type, values: [target.value] }); // the widget's own `value` may lag behind the typing
      target.value = "";
      target.dispatchEvent(new Event("input", { bubbles: true })); // or a delayed `value` would refill the field
      target.blur();
    };
  }

  function handleKey(event) {
    const root = findRoot();
    if (!root?.offsetWidth || !hasKeyboard || event.isComposing || root.matches(".lulc-disconnected")) return;
    const action = event.target.matches(TEXT_FIELD)
      ? root.contains(event.target) && findNameFieldAction(event)
      : findKeyAction(root, event);
    if (!action) return;
    event.preventDefault();
    event.stopImmediatePropagation(); // JupyterLab would turn the cell into a heading, for example
    if (!event.repeat) action();
  }

  function trackFocus({ type, target }) {
    const root = findRoot();
    // A click in the widget also focuses its notebook cell, which must not release the keyboard.
    if (root && !(type === "focusin" && target.contains(root))) hasKeyboard = root.contains(target);
  }

  const listeners = { click: filterClick, keydown: handleKey, pointerdown: trackFocus, focusin: trackFocus };
  model.on("msg:custom", handleReply);
  for (const [type, listener] of Object.entries(listeners)) window.addEventListener(type, listener, true);
  model.send({ type: "ready" });
  const timer = setInterval(checkConnection, CONNECTION_CHECK_INTERVAL_MS);
  return () => {
    clearInterval(timer);
    for (const [type, listener] of Object.entries(listeners)) window.removeEventListener(type, listener, true);
    model.off("msg:custom", handleReply);
  };
}

/**
 * ipyleaflet recreates a layer when a vertex is added, which would end the drag of a midpoint handle at its start.
 * The end of the drag reports the new vertex too.
 */
function deferDraggedVertex(layer) {
  const fire = layer.fire;
  layer.fire = function (type, event, ...rest) {
    return type === "pm:vertexadded" && event.marker?._dragging ? this : fire.call(this, type, event, ...rest);
  };
}

function createAlert(confirmedAt) {
  const alert = document.createElement("div");
  alert.setAttribute("role", "alert");
  alert.appendChild(document.createElement("h3")).textContent = "Not connected. Nothing is being saved.";
  alert.appendChild(document.createElement("p")).textContent =
    `The digitiser's server or kernel last responded at ${confirmedAt.toLocaleTimeString()}. ` +
    "A change made after that may not be in your files. Editing resumes if it responds again.";
  alert.appendChild(document.createElement("p")).textContent =
    "Otherwise reload this page. If the server has stopped, run gee-lulc digitise again and open the new address. " +
    "In a notebook, wait for any running cell, or run this cell again.";
  return alert;
}

function sleep(milliseconds) {
  return new Promise((resolve) => setTimeout(resolve, milliseconds));
}

export default { render };
