// The evaluation page: scores, the confusion matrix, counts, curves and the worst errors.

const { result } = data, classNames = result.classes ?? [], classifiers = result.classifiers ?? [];
const colours = assignColours(classNames, classifiers[0]?.two_class?.positive ?? []);
const SCORE_TITLES = { macro_f1: "Macro F1", accuracy: "Accuracy", g_mean: "G-mean", kappa: "Kappa", auc: "AUC" };
const MAX_MATRIX_CLASSES = 40, MAX_COUNT_ROWS = 30, MAX_FAILURES = 20;
const rowNoun = result.level === "slide" ? "slides" : "cells";
const formatScore = (value) => (isNumber(value) ? value.toFixed(3) : "–");

function createRankingCard() {
  const createCell = (classifier, key) => [formatScore(classifier.scores[key]), classifier.spread && h("span.soft.small", ` ± ${formatScore(classifier.spread[key])}`)];
  const rows = classifiers.map((classifier) => [h("b", classifier.name), ...Object.keys(SCORE_TITLES).map((key) => createCell(classifier, key))]);
  return createCard("Classifiers", "on the same folds, ± one standard deviation", createNumberTable(["", ...Object.values(SCORE_TITLES)], rows));
}

function createConfusionCard({ confusion }) {
  if (classNames.length > MAX_MATRIX_CLASSES) return createCard("Confusion matrix", "too wide to show; --json has it");
  const createCell = (trueCode, predictedCode) => {
    const cellCount = confusion[trueCode][predictedCode], fraction = cellCount / (sum(confusion[trueCode]) || 1), rgb = trueCode === predictedCode ? "13 130 120" : "220 38 69";
    const style = `background:${cellCount ? `rgb(${rgb} / ${0.07 + 0.93 * fraction})` : "#f7f8fa"};color:${fraction > 0.6 ? "#fff" : cellCount ? "inherit" : "#aab"}`;
    return h("td", { style, title: `${formatPercent(fraction)} of ${classNames[trueCode]} were predicted as ${classNames[predictedCode]}` }, formatCount(cellCount));
  };
  const header = h("tr", h("th"), classNames.map((name) => h("th", name.replaceAll("_", "_\u200b"))));
  const rows = classNames.map((name, trueCode) => h("tr", h("th", name), classNames.map((_, predictedCode) => createCell(trueCode, predictedCode))));
  return createCard("Confusion matrix", "rows are the labels, and columns the predictions", h(".scroll", h("table.matrix", h("thead", header), h("tbody", rows))));
}

function createClassesCard(classifier) {
  const createRow = (name, code) => [
    [createSwatch(colours[code]), name],
    formatCount(sum(classifier.confusion[code])),
    formatCount(sum(classifier.confusion.map((row) => row[code]))),
    ...["recall", "precision", "f1"].map((key) => formatScore(classifier[key][name])),
  ];
  return createCard("Classes", "", createNumberTable(["", "True", "Predicted", "Recall", "Precision", "F1"], classNames.map(createRow)));
}

function createCountsCard({ by_image: byImage, fraction_error: fractionErrors }) {
  const computeError = ([, counts]) => sum(counts.true.map((trueCount, code) => Math.abs(counts.predicted[code] - trueCount)));
  const entries = Object.entries(byImage).sort((a, b) => computeError(b) - computeError(a));
  const rows = entries.slice(0, MAX_COUNT_ROWS).map(([image, counts]) => [image, ...counts.true.map((trueCount, code) => [formatCount(counts.predicted[code]), h("span.soft", ` / ${formatCount(trueCount)}`)])]);
  const summary = [h("b", "Mean error of the fraction"), ...classNames.map((name) => h("b", formatScore(fractionErrors[name])))];
  const extent = entries.length > MAX_COUNT_ROWS ? `the ${MAX_COUNT_ROWS} worst of ${formatCount(entries.length)} images` : "largest difference first";
  return createCard("Counts per image", `predicted / true, among the labelled cells; ${extent}`, createNumberTable(["", ...classNames], [summary, ...rows], { id: "counts" }));
}

/** Each line is [points, colour, label]. `operatingPoint` is marked with a dot. */
function createChart(title, [xLabel, yLabel], lines, operatingPoint) {
  const toSvgPoint = ([x, y]) => [40 + 250 * x, 260 - 250 * y];
  const createLine = (points, stroke, width) => svg("polyline", { points: points.map(toSvgPoint).join(" "), stroke, fill: "none", "stroke-width": width, "stroke-linejoin": "round" });
  const createTick = (value) => [
    createLine([[value, 0], [value, 1]], "#e3e6ec", 1), createLine([[0, value], [1, value]], "#e3e6ec", 1),
    svg("text", { x: 40 + 250 * value, y: 274, "text-anchor": "middle" }, `${value}`), svg("text", { x: 34, y: 263 - 250 * value, "text-anchor": "end" }, `${value}`),
  ];
  const plot = svg("svg", { viewBox: "0 0 300 296", role: "img", "aria-label": title },
    [0, 0.2, 0.4, 0.6, 0.8, 1].map(createTick),
    svg("text", { x: 165, y: 291, "text-anchor": "middle" }, xLabel), svg("text", { transform: "translate(10 135) rotate(-90)", "text-anchor": "middle" }, yLabel),
    lines.map(([points, colour]) => createLine(points, colour, 1.6)),
    operatingPoint && svg("circle", { cx: toSvgPoint(operatingPoint)[0], cy: toSvgPoint(operatingPoint)[1], r: 3.5, fill: "#1b2130" }),
  );
  return h("figure", h("h3", title), plot, h("figcaption", lines.map(([, colour, label]) => h("div", createSwatch(colour), label))));
}

function createCurvesCard(classifier) {
  const curves = data.curves[classifier.name], rocLabels = ["1 − specificity", "Sensitivity"];
  const listClassLines = (pointsKey, areaKey, areaName) => curves.map((curve) => [curve[pointsKey], colours[curve.code], `${classNames[curve.code]}: ${areaName} ${formatScore(curve[areaKey])}`]);
  const createScreeningChart = (subject, rates) => {
    if (!isNumber(rates?.auc)) return null;
    const label = `Sensitivity ${formatScore(rates.sensitivity)}, specificity ${formatScore(rates.specificity)}, AUC ${formatScore(rates.auc)}. Positive: ${rates.positive.join(", ")}`;
    return createChart(`${capitalize(subject)}: positive against negative`, rocLabels, [[rates.roc, "#4338ca", label]], [1 - rates.specificity, rates.sensitivity]);
  };
  return createCard("Curves", "", h(".curves",
    createScreeningChart("slides", classifier.slides),
    createScreeningChart(rowNoun, classifier.two_class),
    curves.length > 2 && createChart("Each class against the rest", rocLabels, listClassLines("roc", "auc", "AUC")),
    curves.length > 0 && createChart("Precision and recall", ["Recall", "Precision"], listClassLines("precision_recall", "average_precision", "average precision")),
  ));
}

const thumbnails = new Map(data.thumbnails.map(({ row, view, masks, ...rest }) => [row, { ...rest, view, box: view.slice(0, 4), masks: masks.map((region) => new Masks(region)) }]));

function createErrorsCard({ name, confusion }) {
  const errors = data.errors[name], errorCount = sum(confusion.map((row, code) => sum(row) - row[code]));
  const formatConfidence = (error) => formatPercent(error.probabilities[error.predicted]);
  const createTile = (error) => {
    const { image, id, x, y, ...thumbnail } = thumbnails.get(error.row);
    const properties = [["Label", classNames[error.true]], ["Predicted", classNames[error.predicted]], ["cell_id", `${id}`], ["x, y in pixels", `${x}, ${y}`]];
    const createDetails = () => [createProbabilityTable(classNames, colours, error.probabilities), createPropertyTable(properties)];
    const createCaption = (label, code, suffix) => h(".line", h("span.soft", label), h("span.clip", classNames[code]), suffix);
    const cell = { ...thumbnail, row: 0, title: image, colour: colours[error.predicted], createDetails };
    return createCellButton(cell, 200, createCaption("labelled", error.true), createCaption("predicted", error.predicted, h("span.push.soft", formatConfidence(error))));
  };
  const rows = errors.filter((error) => !thumbnails.has(error.row)).map((error) => [error.name, classNames[error.true], classNames[error.predicted], formatConfidence(error)]);
  const extent = errors.length < errorCount ? `the ${errors.length} of ${formatCount(errorCount)}` : `all ${errorCount}, starting with those`;
  return createCard("Worst errors", errorCount ? `${extent} with the lowest probability for their label; check the labels too` : "there are none",
    h(".gallery", { style: "--side:190px" }, errors.filter((error) => thumbnails.has(error.row)).map(createTile)),
    rows.length > 0 && createNumberTable(["", "Label", "Predicted", "Probability"], rows));
}

function createSegmentationCard({ segmenter, images, scores, by_class: byClass, by_image: byImage }) {
  const keys = Object.keys(scores), titles = keys.map((key) => (key.startsWith("dice_") ? `Dice ${key.slice(5)}` : key.toUpperCase()));
  const toRows = (entries) => entries.map(([name, values]) => [name, ...keys.map((key) => formatScore(values[key]))]);
  const worstImages = Object.entries(byImage).sort((a, b) => a[1][keys[0]] - b[1][keys[0]]).slice(0, 10);
  return createCard("Segmentation", `by ${segmenter}, mean over ${formatCount(images)} images`,
    h(".stack", createNumberTable(["", ...titles], toRows([["All images", scores], ...Object.entries(byClass)])), createNumberTable([`The ${worstImages.length} worst images`, ...titles], toRows(worstImages))));
}

function renderPage() {
  const selectedName = new URLSearchParams(location.hash.slice(1)).get("classifier");
  const classifier = classifiers.find(({ name }) => name === selectedName) ?? classifiers[0], summary = { ...result.data, folds: result.folds };
  const countTitles = { slides: "slides", cells: result.level === "slide" ? "cells" : "labelled cells", images: "images", groups: "groups", features: "features", folds: "folds" };
  const counts = Object.entries(countTitles).filter(([key]) => summary[key]).map(([key, title]) => `${formatCount(summary[key])} ${title}`);
  const createClassifierToggle = ({ name }, index) => createToggle(`classifier-${index}`, name === classifier.name, () => {
    history.replaceState(null, "", `#${new URLSearchParams({ classifier: name })}`);
    renderPage();
  }, name);
  replaceContent(main, h(".stack",
    h(".row", h("div", h("h1", data.title), h("p.soft", counts.join(", "))), h("span.push"), thumbnails.size > 0 && createOutlineToggle()),
    summary.points > 0 && h("p.notice", `${formatCount(summary.points_matched)} of ${formatCount(summary.points)} labelled points have a cell. The scores cover only those.`),
    summary.notes.map((note) => h("p.notice", note)),
    summary.failures.slice(0, MAX_FAILURES).map(({ image, error }) => h("p.notice.bad", h("b", `${image} failed. `), error)),
    summary.failures.length > MAX_FAILURES && h("p.notice.bad", `${formatCount(summary.failures.length - MAX_FAILURES)} more images failed; --json lists them.`),
    classifiers.length > 1 && classifier.scores && createRankingCard(),
    classifier && h(".row", h("b", "Classifier"), classifiers.map(createClassifierToggle)),
    classifier?.scores && [
      h(".figures", Object.entries(SCORE_TITLES).map(([key, title]) => createStatistic(title, formatScore(classifier.scores[key]), classifier.spread && `± ${formatScore(classifier.spread[key])} over folds`))),
      h(".split", createConfusionCard(classifier), createClassesCard(classifier)),
    ],
    classifier?.counts && createCountsCard(classifier.counts),
    classifier && createCurvesCard(classifier),
    classifier?.scores && createErrorsCard(classifier),
    result.segmentation && createSegmentationCard(result.segmentation),
  ));
}

addEventListener("hashchange", renderPage);
setPageTitle("Evaluation");
renderPage();
