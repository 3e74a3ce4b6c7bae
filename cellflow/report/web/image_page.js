// The page of one image.

function createClassesCard(image) {
  const createRow = (code) => {
    const name = classNames[code], cellCount = classCountGetters[code](image), fraction = cellCount / getCellCount(image), colour = state.colours[code];
    return h("tr", h("td", createSwatch(colour), state.flagged.includes(code) ? h("b", name) : name), h("td.wide", createBar([[fraction, colour]])), h("td.number", formatCount(cellCount)), h("td.number.soft", formatPercent(fraction)));
  };
  const summary = `${formatCount(countFlagged(image))} of ${formatCount(getCellCount(image))} cells flagged (${formatPercent(getFlaggedFraction(image))})`;
  return createCard("Classes", summary, h("table.plain", h("tbody", listClassesFlaggedFirst().map(createRow))));
}

function createDetailsCard(image) {
  const mpp = getMpp(image), area = getSpecimenArea(image), diameter = getNucleusDiameter(image);
  const [sharpness, drift] = ["sharpness", "drift"].map((name) => numberColumns.get(name)[image]);
  const createHint = (text) => h("span.soft.small", ` (${text})`);
  return createCard("Details", "", createPropertyTable([
    ["Size", `${formatCount(getWidth(image))} × ${formatCount(getHeight(image))} px, ${mpp ? `${formatNumber(mpp)} µm per pixel` : "no pixel size"}`],
    ["Cells", formatCount(getCellCount(image))],
    isNumber(area) && ["Specimen", `${formatNumber(area)} ${areaUnit}, ${formatCount(getCellCount(image) / area)} cells per ${areaUnit}`],
    isNumber(diameter) && ["Mean nuclear diameter", `${formatNumber(diameter)} ${lengthUnit}`],
    isNumber(sharpness) && ["Sharpness", [formatNumber(sharpness), createHint("0.05 is no detail at all")]],
    isNumber(drift) && ["Distance from training", [formatNumber(drift), createHint("the training cells are at 1")]],
    ...data.manifest.map(([name, values]) => values[image] && [name, values[image]]),
    notes.has(image) && ["Note", notes.get(image)],
  ]));
}

function createValuesCard(image) {
  const pairs = valueGetters.map(([name, getValue]) => [name, formatValue(getValue(image))]);
  return pairs.length > 0 && createCard("Scores", "as in images.csv", h(".columns", { id: "values" }, createPropertyTable(pairs)));
}

function createRegionsCard(image) {
  const codes = listClassesFlaggedFirst();
  const titles = ["Region", `Specimen, ${areaUnit}`, "Cells", ...codes.map((code) => [createSwatch(state.colours[code]), classNames[code]])];
  const rows = (regions.get(image) ?? []).map(([name, pixelCount, cellCount, ...counts]) => [h("b", name), formatNumber(toAreaUnits(pixelCount, image)), formatCount(cellCount), ...codes.map((code) => formatCount(counts[code]))]);
  return rows.length > 0 && createCard("Regions", "only these were analysed; where they overlap, a cell counts in each", createNumberTable(titles, rows, { id: "regions" }));
}

function createTopCellsCard(previews) {
  const cells = previews.listTopCells();
  if (!cells.length) return null;
  const hasDiagnosis = isNumber(cells[0].diagnosisScore), isClassified = cells[0].code >= 0;
  const formatScore = (cell) => (hasDiagnosis ? formatNumber(cell.diagnosisScore) : isClassified ? formatPercent(cell.flaggedProbability) : cell.diameter);
  const createCaption = (cell, rank) => h(".line", h("b", `${rank + 1}`), isClassified && [createSwatch(state.colours[cell.code]), h("span.clip", classNames[cell.code])], h("span.push.soft", formatScore(cell)));
  const priority = state.flagged.includes(classNames.indexOf(data.priorityClass)) ? `${data.priorityClass} first, then ` : "";
  const note = hasDiagnosis ? "by diagnosis_score, the cell's evidence for disease"
    : !isClassified ? "by the diameter of a circle of equal area"
    : previews.matchesFlagged ? `${priority}by the probability of a flagged class, with all classes weighted equally`
    : `among the cells stored for ${previews.partition.flaggedNames.join(", ")}; cellflow report --flag selects from all cells`;
  return createCard(TOP_CELLS_TITLE, note, h(".gallery", cells.map((cell, rank) => createCellButton(cell, 160, createCaption(cell, rank)))));
}

function createExamplesCard(previews) {
  const groups = [-1, ...listClassesFlaggedFirst()].map((code) => [code, previews.listExamples(code)]).filter(([, cells]) => cells.length);
  const createGroup = ([code, cells]) => h("div", code >= 0 && h("h3", createSwatch(state.colours[code]), classNames[code]), h(".gallery", cells.map((cell) => createCellButton(cell, 104))));
  return getCellCount(previews.image) > 16 && groups.length > 0 && createCard("Typical cells", `sampled from the whole ${noun}, regardless of score`, h(".groups", groups.map(createGroup)));
}

function createSamplesCard(previews) {
  const createSample = (view) => {
    const box = view.slice(0, 4), [top, left, bottom, right] = box, caption = `x ${left} to ${right}, y ${top} to ${bottom}`;
    const cells = previews.cells.filter(({ x, y, extent }) => y > top - extent && x > left - extent && y < bottom + extent && x < right + extent);
    return h("figure", createCanvas(box, 660, caption, createPixelLayer(view), createOutlineLayer(cells), createScaleBarLayer(getMpp(previews.image))), h("figcaption", caption));
  };
  return previews.samples.length > 0 && createCard(`Sample${previews.samples.length > 1 ? "s" : ""} at full resolution`, "", h(".samples", previews.samples.map(createSample)));
}

/** A single sample is laid out beside the galleries, and several below them. */
function createGalleries(previews) {
  const galleries = [createTopCellsCard(previews), createExamplesCard(previews)], samples = createSamplesCard(previews);
  return previews.samples.length === 1 && galleries[0] ? h(".split", h(".stack", galleries), samples) : [galleries, samples];
}

/** The legend of the DAB outline colours and, with a model, the switch to class colours. */
function createColourControls(previews) {
  if (!previews?.cells.some((cell) => isNumber(cell.isStained))) return null;
  const byClass = state.parameters.get("colour") === "class";
  const legend = [createSwatch(STAIN_COLOURS[1]), "DAB positive ", createSwatch(STAIN_COLOURS[0]), "negative"];
  if (!classNames.length) return h("span.soft.small", legend);
  return [createToggle("colour-stain", !byClass, () => updateState({ colour: null }), legend), createToggle("colour-class", byClass, () => updateState({ colour: "class" }), "Classes")];
}

function createNotices(image, previews) {
  const remedy = ["Run ", h("code", "cellflow report"), " on the run directory, on a machine that can read the images."];
  return [
    failures.has(image) && h("p.notice.bad", h("b", "Failed. "), failures.get(image)),
    waiting.has(image) && h("p.notice", h("b", "Not analysed yet. "), waiting.get(image)),
    listQcFlags(image).map((name) => h("p.notice", h("b", `${capitalize(name)}. `), QC_DESCRIPTIONS.get(name))),
    previewErrors.has(image) ? h("p.notice", h("b", "Previews are missing: "), `${previewErrors.get(image)}. `, remedy)
      : !previews && isNumber(getCellCount(image)) && h("p.notice", h("b", "No previews. "), `They were not made, or the directory ${data.previewDirectory} is not beside this page. `, remedy),
  ];
}

/** `order` is the cohort table's row order, which Previous and Next follow. */
function createImagePage(image, previews, order) {
  const position = order.indexOf(image), hasResults = isNumber(getCellCount(image));
  const createStepButton = (offset, id, label) => createButton(id, position >= 0 && position + offset in order, () => location.replace(createImageLink(order[position + offset])), label);
  const summary = [classNames.length > 0 && createClassesCard(image), createDetailsCard(image)];
  return h(".stack",
    h("nav.row",
      h("a", { id: "back", href: createLink({ image: null }) }, `← All ${noun}s`), h("span.push"),
      position >= 0 && h("span.soft.small", `${formatCount(position + 1)} of ${formatCount(order.length)}`),
      createStepButton(-1, "ArrowLeft", "← Previous"), createStepButton(1, "ArrowRight", "Next →"), createOutlineToggle(), createColourControls(previews)),
    h("h1", data.images[image]),
    createNotices(image, previews),
    hasResults && [h(".split", previews ? [createOverviewCard(previews), h(".stack", summary)] : summary), createValuesCard(image)],
    createRegionsCard(image),
    previews && createGalleries(previews),
  );
}
