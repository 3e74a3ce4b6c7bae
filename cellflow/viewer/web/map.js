// Leaflet layers and controls. Map units are full-resolution pixels, which zoom 0 shows one to one.

const TILE_SIZE = 512, MAX_ZOOM = 4, MINIMAP_SIZE = 150;
const PIXEL_CRS = L.extend({}, L.CRS.Simple, { transformation: new L.Transformation(1, 0, 1, 0) });
// Leaflet's default also zooms out with the key 6, which is a class's shortcut here.
L.Map.Keyboard.prototype.keyCodes.zoomOut = [189, 109, 173];
const toLatLng = ([x, y]) => L.latLng(y, x);

function createMap(element, { width, height }) {
  const bounds = L.latLngBounds([0, 0], [height, width]);
  const minZoom = Math.min(Math.floor(Math.log2(TILE_SIZE / Math.max(width, height))), 0);
  const options = { crs: PIXEL_CRS, minZoom, maxZoom: MAX_ZOOM, zoomSnap: 0, wheelPxPerZoomLevel: 40, maxBounds: bounds.pad(1) };
  const map = L.map(element, { ...options, attributionControl: false, boxZoom: false, doubleClickZoom: false, fadeAnimation: false, preferCanvas: true });
  return Object.assign(map, { imageBounds: bounds });
}

/** A tile layer whose parameters can change. Old tiles stay until the new ones have loaded. */
class ReplaceableTiles {
  #layers = [];
  #url = null;

  constructor(map, path, options) {
    Object.assign(this, { map, path, options });
  }

  get isLoading() {
    return this.#layers.some((layer) => layer.isLoading());
  }

  /** Show the tiles of `parameters`, or none if it is null. */
  setParameters(parameters) {
    const url = parameters && `${getApiUrl(this.path, parameters)}&zoom={z}&column={x}&row={y}`;
    if (url === this.#url) return;
    this.#url = url;
    // Of the earlier layers, only the first is visible.
    this.#layers.splice(url ? 1 : 0).forEach((layer) => layer.remove());
    if (!url) return;
    const { imageBounds: bounds, options: { minZoom } } = this.map;
    const options = { tileSize: TILE_SIZE, minZoom, maxZoom: MAX_ZOOM, bounds, updateWhenZooming: false, updateInterval: 50, ...this.options };
    const layer = L.tileLayer(url, { ...options, opacity: this.#layers.length ? 0 : 1 });
    const removeEarlierLayers = () => {
      if (!this.#layers.includes(layer)) return;
      this.#layers.splice(0, this.#layers.indexOf(layer)).forEach((earlier) => earlier.remove());
      layer.setOpacity(1);
    };
    this.#layers.push(layer);
    layer.once("load", removeEarlierLayers).on("tileerror", (event) => this.options.onError?.(event.tile.src)).addTo(this.map);
    if (!layer.isLoading()) removeEarlierLayers();
  }
}

function addControl(map, position, element) {
  L.DomEvent.disableClickPropagation(element);
  Object.assign(L.control({ position }), { onAdd: () => element }).addTo(map);
}

function addScaleBar(map, mpp) {
  const element = h(".scale-bar");
  map.on("zoomend viewreset", () => {
    const unitsPerPixel = (mpp ?? 1) / 2 ** map.getZoom(), maxLength = 130 * unitsPerPixel, power = 10 ** Math.floor(Math.log10(maxLength));
    const length = power * [5, 2, 1].find((factor) => factor * power <= maxLength);
    const text = !mpp ? `${formatNumber(length)} px` : length >= 1000 ? `${formatNumber(length / 1000)} mm` : `${formatNumber(length)} µm`;
    // By convention, 1 µm per pixel is a 10× objective.
    replaceContent(element, text, mpp && h("span.soft", ` · ${+(10 / unitsPerPixel).toPrecision(2)}×`), h("div", { style: `width:${length / unitsPerPixel}px` }));
  });
  addControl(map, "bottomleft", element);
}

function addMinimap(map, { image, width, height }) {
  const scale = MINIMAP_SIZE / Math.max(width, height), frame = h("div");
  const thumbnail = h("img", { alt: "Overview", width: width * scale, height: height * scale, src: getApiUrl("thumbnail", { image }), onerror: () => element.remove() });
  const element = h(".minimap", { onclick: (event) => map.panTo([event.offsetY / scale, event.offsetX / scale], { animate: false }) }, thumbnail, frame);
  map.on("move viewreset", () => {
    const view = map.getBounds();
    element.hidden = view.pad(0.01).contains(map.imageBounds);
    const [left, top, right, bottom] = [view.getWest(), view.getSouth(), view.getEast(), view.getNorth()].map((edge) => edge * scale);
    frame.style.cssText = `left:${left}px;top:${top}px;width:${right - left}px;height:${bottom - top}px`;
  });
  addControl(map, "bottomright", element);
}

/** Draw a lasso on a drag with Shift, or while `isActive()`. `onSelect` gets its [x, y] vertices. */
function addLasso(map, isActive, onSelect) {
  const container = map.getContainer();
  container.addEventListener("pointerdown", (start) => {
    if (start.button || !(start.shiftKey || isActive()) || start.target.closest(".leaflet-control")) return;
    const line = L.polygon([map.mouseEventToLatLng(start)], { color: "#facc15", weight: 2, fillOpacity: 0.1, interactive: false }).addTo(map);
    const listeners = new AbortController(), options = { signal: listeners.signal };
    const finishLasso = (event) => {
      listeners.abort();
      line.remove();
      map.dragging.enable();
      const vertices = line.getLatLngs()[0], bounds = line.getBounds();
      const size = map.project(bounds.getNorthEast()).distanceTo(map.project(bounds.getSouthWest()));
      if (event.type !== "pointerup" || vertices.length < 3 || size < 8) return;
      // The browser follows this event with a click, which would replace the selection.
      const suppressClick = (click) => click.stopPropagation();
      container.parentNode.addEventListener("click", suppressClick, true);
      setTimeout(() => container.parentNode.removeEventListener("click", suppressClick, true));
      onSelect(vertices.map(({ lng, lat }) => [lng, lat]), event);
    };
    map.dragging.disable();
    addEventListener("pointermove", (event) => line.addLatLng(map.mouseEventToLatLng(event)), options);
    for (const type of ["pointerup", "pointercancel"]) addEventListener(type, finishLasso, options);
  }, true);
}
