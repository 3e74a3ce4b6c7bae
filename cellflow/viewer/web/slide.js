// One image: the map, its overlay and layers, and the selection.

const CLICK_TOLERANCE_PX = 8, CELL_DISPLAY_SIZE_PX = 45;

async function openSlidePage(image) {
  let slide = await requestJson("image", { image });
  if (getState("image") !== image || page) return null; // a later navigation has overtaken this one
  const [toolbar, classList, colourPanel, channelPanel, layerPanel, cellPanel] = [h(".toolbar.row"), h("div"), ...range(4).map(() => h("section"))];
  const labelControls = createLabelControls(), container = h("div", { id: "map" }), hint = h("p.soft.small");
  replaceContent(main, h(".stage", container, toolbar),
    h("aside", h("section", h("h2", "Classes"), classList, labelControls.element, hint), cellPanel, retrainingPanel, colourPanel, channelPanel, layerPanel));

  const map = createMap(container, slide);
  const onError = async (url) => {
    const response = await fetch(url).catch(() => null);
    if (response && !response.ok) showToast(await response.text(), true);
  };
  const pixels = new ReplaceableTiles(map, "pixels", { className: "pixels", zIndex: 1, maxNativeZoom: 0, onError });
  const overlay = new ReplaceableTiles(map, "overlay", { zIndex: 2, onError });
  const annotations = L.layerGroup().addTo(map), highlight = L.layerGroup().addTo(map);
  let selection = Promise.resolve([]), isLassoActive = false, isRemoved = false, legend = null, shownView = null, shownCell = null;
  const isOverlayHidden = () => getState("overlay") === "off";
  const getRegions = () => slide.regions.filter((name, index) => readState().getAll("toggle").includes(`region:${name}`) !== (index === 0));

  /** Select the cells of `query`. With `isAdditive`, a lasso adds to the selection and a click toggles. */
  function selectCells(query, isAdditive = false) {
    const earlier = selection, request = requestJson("select", {}, { image, preview: getPreviewId(), visible: listVisibleLabels(), ...query });
    const current = (selection = Promise.all([request, earlier.catch(() => [])]).then(([{ cells, details }, earlierCells]) => {
      const byPosition = new Map(isAdditive ? earlierCells.map((cell) => [`${cell.x},${cell.y}`, cell]) : []);
      for (const cell of cells) if (!query.point || !byPosition.delete(`${cell.x},${cell.y}`)) byPosition.set(`${cell.x},${cell.y}`, cell);
      const selected = [...byPosition.values()];
      if (current === selection && !isRemoved) renderSelection(selected, selected[0] === cells[0] && details);
      return selected;
    }));
  }

  function renderSelection(cells, details) {
    shownCell = cells.length === 1 ? `${cells[0].x},${cells[0].y}` : null;
    writeState({ cell: shownCell });
    highlight.clearLayers();
    const rings = cells.flatMap((cell) => cell.outline).map((ring) => ring.map(toLatLng));
    if (shownCell) {
      // A ring around the cell leaves its boundary and chromatin visible.
      const bounds = L.latLngBounds(rings.flat().concat(toLatLng([cells[0].x, cells[0].y])));
      const radius = 0.5 * map.distance(bounds.getNorthEast(), bounds.getSouthWest()) + 2;
      for (const [color, weight] of [["#000", 4], ["#fff", 2]]) L.circle(bounds.getCenter(), { radius, color, weight, fill: false, interactive: false }).addTo(highlight);
    } else {
      const closed = rings.map((ring) => [...ring, ring[0]]);
      for (const [color, weight] of [["#000", 3], ["#fff", 1.5]]) L.polyline(closed, { color, weight, interactive: false }).addTo(highlight);
    }
    replaceContent(cellPanel, shownCell && details ? createCellDetails(cells[0], details) : cells.length > 0 && h("h2", { id: "selection-count" }, `${formatQuantity(cells.length, "cell")} selected`));
  }

  function clearSelection() {
    selection = Promise.resolve([]);
    renderSelection([]);
  }

  /** Labelling ends a selection of several cells, which would hide their new colours. */
  function getSelection() {
    const current = selection;
    current.then((cells) => cells.length > 1 && current === selection && clearSelection());
    return current;
  }

  function setLassoActive(isActive) {
    container.classList.toggle("lasso", (isLassoActive = isActive));
    renderToolbar();
  }

  const toggleOverlay = () => updateState({ overlay: isOverlayHidden() ? null : "off" });
  const fitImage = () => map.fitBounds(map.imageBounds, { animate: false, paddingTopLeft: [12, 48], paddingBottomRight: [12, 12] });
  const getNeighbourLink = (name) => createLink({ image: name, preview: getPreviewId(), colour: getState("colour"), hide: readState().getAll("hide") });

  function renderToolbar() {
    const isDensity = Math.round(map.getZoom()) <= slide.max_density_zoom && !isOverlayHidden();
    replaceContent(toolbar,
      createButton("fit", true, fitImage, "Fit"),
      createToggle("toggle-overlay", !isOverlayHidden(), toggleOverlay, "Cells ", h("kbd", "H")),
      createToggle("lasso", isLassoActive, () => setLassoActive(!isLassoActive), "Lasso ", h("kbd", "L")),
      h("a.chip.push", { href: createLink({ gallery: "", in: image, preview: getPreviewId() }) }, "Gallery of this image"),
      [["previous", "‹ Previous"], ["next", "Next ›"]].map(([key, text]) => slide[key] && h("a.chip", { href: getNeighbourLink(slide[key]), title: slide[key] }, text)),
      slide.offline && h(".notice", { id: "offline" }, h("b", "This image is offline, so only its cells are shown: "), slide.offline),
      slide.notice && h(".notice", slide.notice),
      isDensity && getPreviewId() && !slide.previews_density && h(".notice", "Zoom in to see the new model's classes. This is the density of all cells."));
  }

  function renderLayers() {
    const toggled = readState().getAll("toggle");
    annotations.clearLayers();
    const rows = slide.layers.map(({ kind, name, geometry }, index) => {
      const key = `${kind}:${name}`, color = getCategoryColour(index);
      // The aggregators' outlines start hidden, since together they would obscure the tissue.
      const isVisible = toggled.includes(key) !== (kind === "roi");
      if (isVisible && !isOverlayHidden()) L.geoJSON(geometry, { interactive: false, style: { color, weight: 2.5, fillOpacity: kind === "roi" ? 0 : 0.12 } }).addTo(annotations);
      const zoomToLayer = () => {
        if (!isVisible) toggleStateItem("toggle", key);
        map.fitBounds(L.geoJSON(geometry).getBounds(), { padding: [40, 40] });
      };
      return h(".line", h("label.line.grow", createCheckbox(`layer-${index}`, isVisible, () => toggleStateItem("toggle", key)), createSwatch(color), h("span.clip", name)),
        h("button.chip", { id: `zoom-to-${index}`, onclick: zoomToLayer }, "Go to"));
    });
    const regions = slide.regions.length > 1 ? slide.regions.map((name, index) =>
      h("label.line", createCheckbox(`region-${index}`, getRegions().includes(name), () => toggleStateItem("toggle", `region:${name}`)), `${capitalize(name)} outlines`)) : [];
    replaceContent(layerPanel, rows.length + regions.length > 0 && [h("h2", "Layers"), regions, rows]);
  }

  /** Follow the fragment's `view=x,y,zoom` and `cell=x,y`, if they differ from what is shown. */
  function restoreView() {
    const [view, cell] = ["view", "cell"].map((name) => getState(name)?.split(",").map(Number)).map((values) => values?.every(isNumber) && values);
    const cellText = getState("cell");
    if (getState("view") !== shownView || !shownView) {
      if (view?.length === 3) map.setView(toLatLng(view), view[2], { animate: false });
      else if (cell?.length === 2) map.setView(toLatLng(cell), Math.min(Math.round(Math.log2(CELL_DISPLAY_SIZE_PX / slide.cell_size)), 2), { animate: false });
      else fitImage();
    }
    if (cellText !== shownCell) {
      shownCell = cellText;
      if (cell?.length === 2) selectCells({ centre: cell });
      else clearSelection();
    }
  }

  const loadLegend = keepLatest((column) => requestJson("legend", { image, column }));

  async function update() {
    restoreView();
    renderToolbar();
    renderLayers();
    renderRetraining();
    labelControls.render();
    replaceContent(classList, createClassList(new Map(slide.counts)));
    replaceContent(hint, !run.writable ? "Click a cell to see its measurements." : run.classes.length ? "Click a cell, or Shift-drag around several, then press a class's number. ✎ counts your labels." : "Add two or more classes, then label cells to train a first model.");
    replaceContent(channelPanel, createChannelControls(slide));
    pixels.setParameters(slide.offline ? null : { image, channel: readState().has("channel") ? encodeChannels(getChannels(slide)) : null });
    const column = slide.columns.includes(getState("colour")) ? getState("colour") : null;
    if (column && legend?.column !== column) legend = (await loadLegend(column)) ?? legend;
    if (isRemoved || (column && (legend?.column !== column || getState("colour") !== column))) return;
    const options = [["", "Class"], ...slide.columns.map((name) => [name, name])];
    replaceContent(colourPanel, h(".line", h("h2", { style: "flex:none" }, "Colour by"), appendContent(createSelect("colour", "Colour by", options, column ?? "", (name) => updateState({ colour: name || null })), [{ class: "grow" }])),
      column && createColumnLegend(legend));
    const palette = JSON.stringify({
      labels: listVisibleLabels().map((label) => [label, getLabelColour(label).slice(1)]),
      categories: column && legend.categories ? ADDED_COLOURS.map((colour) => colour.slice(1)) : [],
    });
    overlay.setParameters(isOverlayHidden() ? null : { image, colour: column, palette, region: getRegions(), preview: getPreviewId(), revision: slide.revision });
  }

  const loadSlide = keepLatest(() => requestJson("image", { image, preview: getPreviewId() }));

  async function refresh() {
    const loaded = await loadSlide();
    if (!loaded || isRemoved) return;
    slide = loaded;
    const current = selection;
    current.then((cells) => cells.length === 1 && current === selection && selectCells({ centre: [cells[0].x, cells[0].y] }));
    await update();
  }

  map.on("moveend", () => {
    if (isRemoved || getState("image") !== image) return;
    const { lng, lat } = map.getCenter();
    writeState({ view: (shownView = [Math.round(lng), Math.round(lat), +map.getZoom().toFixed(2)].join()) });
    renderToolbar();
  });
  map.on("click", ({ latlng, originalEvent: event }) => {
    const query = { point: [latlng.lng - 0.5, latlng.lat - 0.5], tolerance: CLICK_TOLERANCE_PX / 2 ** map.getZoom() };
    selectCells(query, event.shiftKey || event.ctrlKey || event.metaKey);
  });
  map.on("dblclick", ({ latlng }) => map.setZoomAround(latlng, Math.round(map.getZoom()) + 1));
  addLasso(map, () => isLassoActive, (polygon, event) => selectCells({ polygon }, event.ctrlKey || event.metaKey));
  addScaleBar(map, slide.mpp);
  if (!slide.offline) addMinimap(map, slide);
  const resizeObserver = new ResizeObserver(() => shownView && map.invalidateSize());
  resizeObserver.observe(container);
  if (getPreviewId()) refresh();

  return {
    map, update, refresh, getSelection,
    isLoading: () => pixels.isLoading || overlay.isLoading,
    handleKey: ({ key }) => ({ h: toggleOverlay, l: () => setLassoActive(!isLassoActive), f: fitImage, escape: () => { setLassoActive(false); clearSelection(); } })[key.toLowerCase()]?.(),
    remove() {
      isRemoved = true;
      resizeObserver.disconnect();
      map.remove();
    },
  };
}
