// Each partition's previews are a script, inline or in a sibling directory, loaded on demand.

const MAX_CACHED_PARTITIONS = 60;
const UNCLASSIFIED_COLOUR = "#2fe06a";
const STAIN_COLOURS = ["#2563eb", "#dc2645"];
const partitionCache = new Map(), loadCallbacks = new Map();

/** Called by the stored preview scripts, so its name and its argument's keys are fixed. */
function addPictures(partition) {
  loadCallbacks.get(partition.unit)?.(partition);
}

function loadPartition(name) {
  if (!partitionCache.has(name)) {
    if (partitionCache.size >= MAX_CACHED_PARTITIONS) partitionCache.delete(partitionCache.keys().next().value);
    partitionCache.set(name, new Promise((resolve) => {
      const inlineScript = document.getElementById(name), script = h("script");
      const finishLoading = (partition) => { loadCallbacks.delete(name); script.remove(); resolve(partition && new PartitionPreviews(partition)); };
      loadCallbacks.set(name, finishLoading);
      if (inlineScript) script.textContent = inlineScript.textContent;
      else appendContent(script, [{ src: `${data.previewDirectory}/${name}.js`, onerror: () => finishLoading(null), onload: () => finishLoading(null) }]);
      document.head.append(script);
    }));
  }
  return partitionCache.get(name);
}

class PartitionPreviews {
  constructor({ classes, flagged, images: entries, cells }) {
    this.hasCurrentClasses = JSON.stringify(classes) === JSON.stringify(modelClassNames);
    this.flaggedNames = flagged;
    this.ids = decodeArray(Int32Array, cells.ids);
    this.centres = decodeArray(Float32Array, cells.centres);
    this.codes = decodeArray(Int16Array, cells.classes);
    this.probabilities = decodeArray(Float32Array, cells.probabilities);
    this.masks = cells.masks.map((masks) => new Masks(masks));
    this.values = Object.fromEntries(Object.entries(cells.values ?? {}).map(([name, base64]) => [name, decodeArray(Float32Array, base64)]));
    this.entries = new Map();
    let firstRow = 0;
    for (const entry of entries) {
      this.entries.set(entry.image, { ...entry, firstRow });
      firstRow += entry.count;
    }
  }
}

/** Resolve to an image's `ImagePreviews`, or to null if it has none. */
async function loadPreviews(image) {
  const partition = isNumber(getCellCount(image)) && (await loadPartition(data.partitions[numberColumns.get("partition")[image]]));
  const entry = partition && partition.entries.get(data.images[image]);
  return entry ? new ImagePreviews(image, partition, entry) : null;
}

/** The flagged classes' probability under a uniform class prior, as in `flagging.score_cells`. */
function computeFlaggedProbability(probabilities) {
  const weighted = [...probabilities].map((probability, code) => probability * data.classWeights[code]);
  return sum(state.flagged.map((code) => weighted[code])) / sum(weighted);
}

/** `isWhole` means that the image is small, so one view and all of its cells are stored. */
class ImagePreviews {
  constructor(image, partition, entry) {
    Object.assign(this, { image, partition, entry, box: [0, 0, getHeight(image), getWidth(image)], isWhole: !entry.density });
    this.cells = range(entry.count).map((index) => this.createCell(entry.firstRow + index));
    this.thumbnail = this.isWhole ? entry.views[0] : entry.look.thumbnail && [...this.box, entry.look.thumbnail];
    this.samples = this.isWhole ? [] : (entry.look.samples ?? []).map((box) => this.findView(box));
  }

  findView(box) {
    return this.entry.views.find((view) => box.every((edge, index) => edge === view[index]));
  }

  createCell(row) {
    const { partition, image } = this, { scale } = this.entry, mpp = getMpp(image);
    const [y, x] = partition.centres.subarray(2 * row), id = partition.ids[row];
    const code = partition.hasCurrentClasses ? partition.codes[row] : -1;
    const probabilities = partition.probabilities.subarray(row * modelClassNames.length, (row + 1) * modelClassNames.length);
    const diameterPx = 2 * Math.sqrt(partition.masks[0].countPixels(row) / Math.PI) * scale;
    const diameter = `${formatNumber(diameterPx * (mpp || 1))} ${mpp ? "µm" : "px"}`;
    const flaggedProbability = code < 0 ? NaN : computeFlaggedProbability(probabilities);
    const isPriority = state.flagged.includes(code) && classNames[code] === data.priorityClass;
    const isStained = partition.values.nucleus_dab_positive?.[row], diagnosisScore = partition.values.diagnosis_score?.[row];
    return {
      id, row, x, y, code, diameter, flaggedProbability, diagnosisScore, isStained, scale, mpp, masks: partition.masks, title: `Cell ${id}`,
      extent: Math.max(...partition.masks.flatMap((masks) => masks.getBox(row).slice(2))) * scale,
      colour: (state.parameters.get("colour") === "class" || !isNumber(isStained) ? state.colours[code] : STAIN_COLOURS[isStained]) ?? UNCLASSIFIED_COLOUR,
      score: diagnosisScore ?? (code < 0 ? diameterPx : flaggedProbability + isPriority),
      createDetails: () => [
        code >= 0 && createProbabilityTable(modelClassNames, state.colours, probabilities),
        createPropertyTable([
          [capitalize(noun), data.images[image]],
          code >= 0 && ["Class", classNames[code]],
          isNumber(isStained) && ["DAB", isStained ? "positive" : "negative"],
          isNumber(diagnosisScore) && ["diagnosis_score", formatNumber(diagnosisScore)],
          ["cell_id", `${id}`],
          ["x, y in pixels", `${Math.round(x)}, ${Math.round(y)}`],
          ["Nuclear diameter", diameter],
        ]),
      ],
    };
  }

  /** Return the cells of a stored list of [id, ...box], or all cells if `isWhole`, with their views. */
  resolveCells(storedCells) {
    if (!this.isWhole) {
      const cellsById = new Map(this.cells.map((cell) => [cell.id, cell]));
      return storedCells.map(([id, ...box]) => Object.assign(cellsById.get(id), { box, view: this.findView(box) }));
    }
    const [, , height, width] = this.box, minSide = 3.5 * numberColumns.get("nucleus_px")[this.image];
    return this.cells.map((cell) => {
      const side = Math.max(minSide, 1.4 * cell.extent), clampStart = (centre, length) => Math.max(Math.min(centre - side / 2, length - side), 0);
      const top = clampStart(cell.y, height), left = clampStart(cell.x, width);
      return Object.assign(cell, { box: [top, left, Math.min(top + side, height), Math.min(left + side, width)], view: this.thumbnail });
    });
  }

  /** Whether the stored top cells were selected for the classes that are flagged now. */
  get matchesFlagged() {
    return this.isWhole || JSON.stringify(state.flagged.map((code) => classNames[code])) === JSON.stringify(this.partition.flaggedNames);
  }

  listTopCells() {
    const { suspects: topCells = [], examples = [] } = this.entry;
    const cells = [...new Set(this.resolveCells(this.matchesFlagged ? topCells : [...topCells, ...examples]))];
    return cells.sort((a, b) => b.score - a.score).slice(0, this.isWhole ? 16 : topCells.length);
  }

  listExamples(code) {
    const cells = this.resolveCells(this.entry.examples).filter((cell) => cell.code === code), maxCount = classNames.length > 2 ? 3 : 5;
    return this.isWhole ? cells.filter((_, index) => index % Math.ceil(cells.length / maxCount) === 0) : cells;
  }
}
