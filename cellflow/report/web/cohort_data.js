// The cohort's columns, and the view state that the URL holds. An image is a row index.

const numberColumns = new Map(data.numbers.map(([name, byteCount, base64]) => [name, decodeArray(byteCount === 8 ? Float64Array : Float32Array, base64)]));
const createGetter = (name) => { const column = numberColumns.get(name); return (image) => column[image]; };
const images = range(data.images.length);
const [failures, waiting, notes, previewErrors, regions] = ["failed", "waiting", "notes", "previewErrors", "regions"].map((key) => new Map(data[key]));
const [getCellCount, getMpp, getHeight, getWidth, getFlagBits] = ["cells", "mpp", "height", "width", "flags"].map(createGetter);

/** The classes that only the user assigns come last. They have counts, but no probabilities or previews. */
const modelClassNames = data.flagging.classes, classNames = [...modelClassNames, ...data.addedClasses];
const classCountGetters = classNames.map((name) => createGetter(`total:count_${name}`));
const textValues = new Map(data.textValues);
/** The per-image values of extractors and aggregators, as [name, getter]. A value that no image has is left out. */
const valueGetters = data.values
  .map((name) => [name, textValues.has(name) ? (image) => textValues.get(name)[image] || NaN : createGetter(`total:${name}`)])
  .filter(([, getValue]) => images.some((image) => !Number.isNaN(getValue(image))));
const formatValue = (value) => (typeof value === "string" ? value : formatNumber(value));

const noun = images.some((image) => getHeight(image) * getWidth(image) > 2 ** 22) ? "slide" : "image";
const hasMpp = images.some((image) => isNumber(getMpp(image)));
const [lengthUnit, areaUnit] = hasMpp ? ["µm", "mm²"] : ["px", "Mpx"];

/** The view state. `flagged` has class codes, and `colours` follows from it. */
const state = {};

function readStateFromUrl() {
  const parameters = new URLSearchParams(location.hash.slice(1));
  const flaggedNames = parameters.has("flag") ? parameters.getAll("flag") : data.flagging.flagged;
  Object.assign(state, {
    parameters,
    image: data.images.findIndex((name) => name.toWellFormed() === parameters.get("image")),
    flagged: range(classNames.length).filter((code) => flaggedNames.includes(classNames[code])),
    colours: assignColours(classNames, flaggedNames),
  });
  state.isDefaultFlagged = state.flagged.length === data.flagging.flagged.length && state.flagged.every((code) => data.flagging.flagged.includes(classNames[code]));
}

/** Return the current URL fragment with `changes` applied. Null removes a parameter. */
function createLink(changes) {
  const parameters = new URLSearchParams(state.parameters);
  for (const [name, values] of Object.entries(changes)) {
    parameters.delete(name);
    for (const value of [values ?? []].flat()) parameters.append(name, value);
  }
  return `#${parameters}`;
}

const createImageLink = (image) => createLink({ image: data.images[image] });

const countFlagged = (image) => sum(state.flagged.map((code) => classCountGetters[code](image)));
const getFlaggedFraction = (image) => countFlagged(image) / getCellCount(image);
const toAreaUnits = (pixelCount, image) => (pixelCount * (hasMpp ? getMpp(image) ** 2 : 1)) / 1e6;
const getSpecimenArea = (image) => (isNumber(getCellCount(image)) ? toAreaUnits(numberColumns.get("specimen")[image] * getHeight(image) * getWidth(image), image) : NaN);
const getNucleusDiameter = (image) => (numberColumns.get("nucleus_px")[image] || NaN) * (hasMpp ? getMpp(image) : 1);
const listClassesFlaggedFirst = () => [...new Set([...state.flagged, ...range(classNames.length)])];

/** The mean probability of the flagged classes, which breaks ties in the flagged fraction. */
function getMeanFlaggedProbability(image) {
  const probability = sum(state.flagged.map((code) => numberColumns.get(`mean_p:${classNames[code]}`)?.[image] ?? 0));
  return isNumber(probability) ? probability : (state.isDefaultFlagged && numberColumns.get("cell_score")[image]) || 0;
}

const QC_DESCRIPTIONS = new Map([
  ["no specimen", "The image contains only background."],
  ["no cells", "The image has specimen, but no cell was detected."],
  ["blurred", "The samples lack fine detail, so cells may be missed or misclassified."],
  ["odd stain", "The stain's strength or hue is an outlier among the images of this run."],
  ["unlike training", "The cells' features are far from the model's training data, so their classes are unreliable."],
  ["no threshold", "A marker's threshold could not be estimated, so the phenotypes are blank. Set gating.thresholds."],
  ["no DAB", "The image is not stained with haematoxylin and DAB, so its DAB values are blank."],
]);
const listQcFlags = (image) => data.qualityFlags.filter((_, bit) => (getFlagBits(image) >> bit) & 1);
