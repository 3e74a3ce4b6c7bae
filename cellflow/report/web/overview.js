// An image's thumbnail, with a cell density map and pins on the highest-scoring cells.

const HEAT_COLOURS = [[255, 236, 130], [253, 174, 45], [235, 75, 35], [150, 10, 45]];
const MIN_CELLS_FOR_DENSITY = 100;
const AREA_COLOURS = new Map([["stroma", "#0d9f8f"], ["margin", "#eab308"], ["tumour", "#dc2645"]]), HOTSPOT_COLOURS = ["#1d1b3a", "#2563eb", "#d946ef", "#166534", "#f97316"];
const MAX_PIN_COUNT = 8, PIN_SPACING_PX = 23;

/** Count the cells in each grid bin, for the class codes that `includesClass` accepts. */
function computeDensity(previews, includesClass) {
  const defaultStep = Math.max(...previews.box) / 10;
  const { step, shape, layers } = previews.entry.density ?? { step: defaultStep, shape: previews.box.slice(2).map((length) => Math.ceil(length / defaultStep)) };
  const counts = new Float32Array(shape[0] * shape[1]);
  for (const [code, maxCount, base64] of layers ?? []) {
    if (includesClass(code)) decodeArray(Uint8Array, base64).forEach((level, index) => (counts[index] += (level * maxCount) / 255));
  }
  for (const cell of layers ? [] : previews.cells) {
    if (includesClass(cell.code)) counts[Math.floor(cell.y / step) * shape[1] + Math.floor(cell.x / step)]++;
  }
  return { step, shape, counts, maxCount: Math.max(...counts) };
}

const createDensityLayer = ({ step, shape: [rowCount, columnCount], counts, maxCount }) => (context) => {
  if (!maxCount) return;
  const pixels = new ImageData(columnCount, rowCount), heatMap = h("canvas", { width: columnCount, height: rowCount });
  counts.forEach((cellCount, index) => {
    const level = cellCount / maxCount, position = level * (HEAT_COLOURS.length - 1), stop = Math.min(Math.floor(position), HEAT_COLOURS.length - 2);
    const rgb = HEAT_COLOURS[stop].map((low, channel) => low + (HEAT_COLOURS[stop + 1][channel] - low) * (position - stop));
    if (cellCount) pixels.data.set([...rgb, 80 + 150 * level], 4 * index);
  });
  heatMap.getContext("2d").putImageData(pixels, 0, 0);
  // The thumbnail is desaturated, because stains have the same hues as the heat map.
  const bounds = [0, 0, columnCount * step, rowCount * step];
  Object.assign(context, { globalCompositeOperation: "saturation", fillStyle: "#808080d8" }).fillRect(...bounds);
  Object.assign(context, { globalCompositeOperation: "source-over", fillStyle: "#ffffff38" }).fillRect(...bounds);
  context.drawImage(heatMap, ...bounds);
};

/** List the aggregators' areas: compartments, which are filled, and then all others. */
function listAreas(previews) {
  const outlines = new Map(previews.entry.outlines ?? []), others = [...outlines.keys()].filter((name) => !AREA_COLOURS.has(name));
  return [...AREA_COLOURS.keys(), ...others].filter((name) => outlines.has(name)).map((name) => (
    { name, rings: outlines.get(name), isFilled: AREA_COLOURS.has(name), colour: AREA_COLOURS.get(name) ?? HOTSPOT_COLOURS[others.indexOf(name) % HOTSPOT_COLOURS.length] }));
}

/** A ring is a flat list of x and y in full-resolution pixels. */
const createAreaLayer = (areas) => (context, pixelSize) => {
  for (const { rings, isFilled, colour } of areas) {
    const path = new Path2D(rings.map((ring) => `M${ring.join(" ")}Z`).join(""));
    if (isFilled) Object.assign(context, { fillStyle: `${colour}38` }).fill(path, "evenodd");
    else Object.assign(context, { strokeStyle: "#fff", lineWidth: 4.5 * pixelSize }).stroke(path);
    Object.assign(context, { strokeStyle: colour, lineWidth: (isFilled ? 1 : 2.5) * pixelSize }).stroke(path);
  }
};

/** Place each pin at the nearest free position around its cell, with a leader line to the cell. */
function createPins(cells, [, , height, width], displayWidth) {
  const zoom = displayWidth / width, occupied = [];
  const isFree = (x, y) => occupied.every((other) => Math.max(Math.abs(other.x - x), Math.abs(other.y - y)) >= PIN_SPACING_PX);
  const isInside = (x, y) => x > 8 && y > 8 && x < displayWidth - 8 && y < height * zoom - 8;
  return cells.map((cell, rank) => {
    const candidates = range(72).map((index) => {
      const radius = 18 + PIN_SPACING_PX * Math.floor(index / 12), angle = ((index % 12) / 6 - 0.25) * Math.PI;
      return { radius, angle, x: cell.x * zoom + radius * Math.cos(angle), y: cell.y * zoom + radius * Math.sin(angle) };
    }).filter(({ x, y }) => isFree(x, y));
    const position = candidates.find(({ x, y }) => isInside(x, y)) ?? candidates[0];
    occupied.push(position);
    const style = `left:${(100 * cell.x) / width}%;top:${(100 * cell.y) / height}%;--radius:${position.radius}px;--angle:${position.angle}rad`;
    return [h("span.leader", { style }), h("button.pin", { style, title: cell.title, onclick: () => openCellDialog(cell) }, `${rank + 1}`)];
  });
}

function createOverviewCard(previews) {
  const { image, box } = previews, [, , height, width] = box, mpp = getMpp(image);
  const displayWidth = Math.min(780, (520 * width) / height, Math.max(4 * width, 200), innerWidth - 66);
  const hasCells = previews.cells.length > 1, isClassified = classNames.length > 0;
  const areas = listAreas(previews), hiddenNames = state.parameters.getAll("hide");
  const createAreaToggle = ({ name, colour }, index) => {
    const isShown = !hiddenNames.includes(name), toggleArea = () => updateState({ hide: isShown ? [...hiddenNames, name] : hiddenNames.filter((other) => other !== name) });
    return createToggle(`area-${index}`, isShown, toggleArea, createSwatch(colour), name);
  };
  // The map would hide compartments or a small image's outlines, and says little about few cells.
  const defaultMode = areas.some((area) => area.isFilled) || previews.isWhole || getCellCount(image) < MIN_CELLS_FOR_DENSITY ? "none" : isClassified ? "flagged" : "all";
  const mode = state.parameters.get("density") ?? defaultMode;
  const density = hasCells && mode !== "none" && computeDensity(previews, (code) => mode === "all" || state.flagged.includes(code));
  const cellLayer = density ? createDensityLayer(density) : previews.isWhole && createOutlineLayer(previews.cells);
  const createModeToggle = (name, label) => createToggle(`density-${name}`, mode === name, () => updateState({ density: name }), label);
  const peak = density && (mpp ? `${formatNumber(density.maxCount / ((density.step * mpp) / 1000) ** 2)} cells per mm²` : `${formatNumber(density.maxCount)} cells per ${formatCount(density.step)} px square`);
  const pinnedCells = hasCells && (isClassified || data.rankingTitle) ? previews.listTopCells().slice(0, MAX_PIN_COUNT) : [];
  return h("section.card",
    h(".row", h("h2", "Overview"), hasCells && [h("span.push.soft.small", "Density of"), isClassified && createModeToggle("flagged", "Flagged cells"), createModeToggle("all", "All cells"), createModeToggle("none", "Off")]),
    h(".overview", { style: `width:${displayWidth}px` },
      createCanvas(box, displayWidth, "Overview", createPixelLayer(previews.thumbnail), cellLayer, createAreaLayer(areas.filter(({ name }) => !hiddenNames.includes(name))), createScaleBarLayer(mpp)),
      createPins(pinnedCells, box, displayWidth)),
    areas.length > 0 && h(".row.key", { id: "areas" }, areas.map(createAreaToggle)),
    density && h(".row.soft.small.key", density.maxCount ? ["Few", h("span.legend", { style: `background:linear-gradient(90deg,${HEAT_COLOURS.map((rgb) => `rgb(${rgb})`)})` }), peak] : "There are none"),
  );
}
