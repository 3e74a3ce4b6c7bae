// The cohort page, with a summary and a paginated table, and the router for both pages.

const PAGE_SIZE = 50;
function describePipeline() {
  if (data.modelName) return `Model ${data.modelName}`;
  const classifier = data.model ? `classifier ${data.model.classifier} (model ${data.model.digest.slice(0, 8)})` : "no cell classifier";
  return `Pipeline ${data.pipeline}, segmenter ${data.segmenter}, ${classifier}`;
}

const TOP_CELLS_TITLE = textValues.has("predicted_diagnosis") ? "Cells that drove the diagnosis" : classNames.length ? "Most suspicious cells" : "Largest nuclei";
const FLAGGING_REASONS = {
  named: "as named with --flag",
  "not normal": "by default, the classes that are not normal",
  abnormal: "by default, the classes whose names denote disease",
  epithelial: "by default, the class that includes tumour",
  first: "by default, the first phenotype",
  rarest: "by default, the rarest in training; name others with --flag",
};
const collator = new Intl.Collator("en", { numeric: true });

// A column has an `id` for the URL, a `title`, `createCell`, and `getValue` if it is sortable.
const createNumberColumn = (id, title, getValue, format = formatValue) => ({ id, title, getValue, className: ".number", createCell: (image) => format(getValue(image)) });

/** A manifest column sorts numerically if all of its values are numbers. */
function createManifestColumn([title, texts]) {
  const isNumeric = texts.every((text) => isNumber(+text));
  return { id: `manifest:${title}`, title, getValue: (image) => (!texts[image] ? NaN : isNumeric ? +texts[image] : texts[image]), createCell: (image) => texts[image] };
}

function createNameCell(image) {
  const error = failures.get(image) ?? waiting.get(image);
  return [
    h("a", { id: `image-${image}`, href: createImageLink(image) }, data.images[image]),
    h(".row",
      failures.has(image) && h("span.tag.bad", "failed"),
      waiting.has(image) && h("span.tag", "waiting"),
      listQcFlags(image).map((name) => h("span.tag", { title: QC_DESCRIPTIONS.get(name) }, name)),
      error && h("span.soft.small", error)),
  ];
}

function createFractionCell(image) {
  const toSegment = (code) => [classCountGetters[code](image) / getCellCount(image), state.colours[code] + (state.flagged.includes(code) ? "" : "55"), classNames[code]];
  return isNumber(getFlaggedFraction(image)) && h(".fraction", h("b", formatPercent(getFlaggedFraction(image))), createBar(listClassesFlaggedFirst().map(toSegment)));
}

/** These values are the result of a run, so they precede the columns that may need scrolling. */
const isLeadingValue = ({ title }) => /^(predicted_diagnosis|(hotspot_)?nucleus_dab_positive_share)$/.test(title);
const valueColumns = valueGetters.filter(([name]) => name !== data.rankingValue).map(([name, getValue]) => createNumberColumn(`value:${name}`, name, getValue));
const columns = [
  { id: "name", title: capitalize(noun), getValue: (image) => data.images[image], className: ".name", createCell: createNameCell, isAscending: true },
  data.rankingTitle && createNumberColumn("score", data.rankingTitle, createGetter("ranking_score")),
  valueColumns.filter(isLeadingValue),
  classNames.length > 0 && [
    { id: "fraction", title: "Flagged fraction", className: ".full", getValue: getFlaggedFraction, breakTie: getMeanFlaggedProbability, createCell: createFractionCell },
    { ...createNumberColumn("flagged", "Flagged", countFlagged, formatCount), breakTie: getMeanFlaggedProbability },
  ],
  createNumberColumn("cells", "Cells", getCellCount, formatCount),
  { title: TOP_CELLS_TITLE, className: ".full", createCell: () => h(".strip") },
  createNumberColumn("area", `Specimen, ${areaUnit}`, getSpecimenArea),
  createNumberColumn("density", `Cells per ${areaUnit}`, (image) => getCellCount(image) / getSpecimenArea(image), formatCount),
  !classNames.length && createNumberColumn("nucleus", `Nucleus, ${lengthUnit}`, getNucleusDiameter),
  valueColumns.filter((column) => !isLeadingValue(column)),
  data.manifest.map(createManifestColumn),
].flat().filter(Boolean);

const filters = [
  ["All", () => true],
  ["failed", (image) => failures.has(image)],
  ["waiting", (image) => waiting.has(image)],
  ...data.qualityFlags.map((name, bit) => [name, (image) => (getFlagBits(image) >> bit) & 1]),
].map(([name, accepts]) => ({ name, accepts, imageCount: images.filter(accepts).length })).filter((filter, index) => !index || filter.imageCount);

let sortCache = {};

/** Images without a value come last in both directions. The result is cached. */
function sortImages(column, isAscending) {
  const key = JSON.stringify([column.id, isAscending, state.flagged]);
  if (sortCache.key !== key) {
    const values = images.map(column.getValue), tieValues = images.map(column.breakTie ?? (() => 0)), sign = isAscending ? 1 : -1;
    const hasValue = (image) => typeof values[image] === "string" || isNumber(values[image]);
    const compareValues = (a, b) => (typeof values[a] === "string" ? collator.compare(values[a], values[b]) : values[a] - values[b] || tieValues[a] - tieValues[b]);
    sortCache = { key, sorted: images.filter(hasValue).sort((a, b) => sign * compareValues(a, b)).concat(images.filter((image) => !hasValue(image))) };
  }
  return sortCache.sorted;
}

/** Resolve the URL's sort, filter, search and page to the table's rows. */
function resolveTable() {
  const { parameters } = state;
  const findColumn = (id) => columns.find((column) => column.id === id);
  const column = findColumn(parameters.get("sort")) ?? (state.isDefaultFlagged ? findColumn("score") : null) ?? findColumn("fraction") ?? columns[0];
  const isAscending = parameters.has("order") ? parameters.get("order") === "ascending" : Boolean(column.isAscending);
  const filter = filters.find(({ name }) => name === parameters.get("filter")) ?? filters[0];
  const query = (parameters.get("search") ?? "").toLowerCase(), textColumns = [data.images, ...textValues.values(), ...data.manifest.map(([, values]) => values)];
  const order = sortImages(column, isAscending).filter((image) => filter.accepts(image) && (!query || textColumns.some((texts) => texts[image].toLowerCase().includes(query))));
  const pageCount = Math.max(Math.ceil(order.length / PAGE_SIZE), 1);
  return { column, isAscending, filter, order, pageCount, page: Math.min(Math.max(parseInt(parameters.get("page")) || 1, 1), pageCount) };
}

const rowObserver = new IntersectionObserver((entries) => {
  for (const { target: row } of entries.filter((entry) => entry.isIntersecting)) {
    rowObserver.unobserve(row);
    loadPreviews(row.image).then((previews) => previews && addRowPreviews(row, previews));
  }
}, { rootMargin: "200px" });

function addRowPreviews(row, previews) {
  if (previews.thumbnail) row.querySelector(".thumbnail").replaceWith(h("img.thumbnail", { src: `data:image/jpeg;base64,${previews.thumbnail[4]}`, alt: "" }));
  replaceContent(row.querySelector(".strip"), previews.listTopCells().slice(0, 5).map((cell) => createCloseUp(cell, 52)));
}

function createTableRow(image, position) {
  const openImage = (event) => event.target.closest("a") || String(getSelection()) || (location.hash = createImageLink(image));
  const cells = columns.map((column) => h(`td${column.className ?? ""}`, { "data-title": column.title }, column.createCell(image)));
  const row = h("tr", { onclick: openImage }, h("td.number.soft", formatCount(position + 1)), h("td", h(".thumbnail")), cells);
  rowObserver.observe(Object.assign(row, { image }));
  return row;
}

function renderTable(table) {
  const { order, page, pageCount } = table, start = (page - 1) * PAGE_SIZE, pageImages = order.slice(start, start + PAGE_SIZE);
  const createHeader = (column, index) => {
    const isSorted = column === table.column, sortsAscending = isSorted ? !table.isAscending : column.isAscending;
    const sortByColumn = () => updateState({ sort: column.id, order: sortsAscending ? "ascending" : "descending", page: null });
    const direction = isSorted ? (table.isAscending ? "ascending" : "descending") : null;
    return h(`th${column.className ?? ""}`, { "aria-sort": direction }, column.getValue ? h("button", { id: `sort-${index}`, onclick: sortByColumn }, column.title) : column.title);
  };
  const createFilterToggle = (filter, index) => createToggle(`filter-${index}`, filter === table.filter, () => updateState({ filter: index ? filter.name : null, page: null }), filter.name, h("span.soft", formatCount(filter.imageCount)));
  const createPageButton = (id, target, label) => createButton(id, target >= 1 && target <= pageCount && target !== page, () => { updateState({ page: target }); tableCard.scrollIntoView(); }, label);
  rowObserver.disconnect();
  replaceContent(sections.filters, filters.length > 1 && filters.map(createFilterToggle));
  replaceContent(sections.table, h("table.cohort", h("thead", h("tr", h("th"), h("th"), columns.map(createHeader))), h("tbody", pageImages.map((image, index) => createTableRow(image, start + index)))));
  replaceContent(sections.pager,
    h("span.soft.small", pageImages.length ? `${formatCount(start + 1)} to ${formatCount(start + pageImages.length)} of ${formatCount(order.length)}` : `No ${noun} matches`),
    pageCount > 1 && [h("span.push"), createPageButton("first-page", 1, "First"), createPageButton("previous-page", page - 1, "← Previous"), createPageButton("next-page", page + 1, "Next →"), createPageButton("last-page", pageCount, "Last")]);
}

function renderSummary() {
  const computeTotal = (getValue) => sum(images.map(getValue).filter(isNumber)), countImages = (accepts) => formatCount(images.filter(accepts).length);
  const createClassToggle = (code) => {
    const names = classNames.filter((_, other) => state.flagged.includes(other) !== (other === code));
    // An empty value distinguishes "no class is flagged" from the default.
    const toggleClass = () => updateState({ flag: names.length ? names : "", page: null });
    return createToggle(`class-${code}`, state.flagged.includes(code), toggleClass, createSwatch(state.colours[code]), classNames[code], h("span.soft", formatCount(computeTotal(classCountGetters[code]))));
  };
  const toggleOrder = [...new Set([...data.flagging.flagged, ...classNames])].map((name) => classNames.indexOf(name));
  replaceContent(sections.summary,
    h(".figures",
      createStatistic(`${capitalize(noun)}s`, formatCount(images.length), `${countImages((image) => isNumber(getCellCount(image)))} analysed`),
      createStatistic("Cells", formatCount(computeTotal(getCellCount)), `in ${formatNumber(computeTotal(getSpecimenArea))} ${areaUnit} of specimen`),
      classNames.length > 0 && createStatistic("Flagged cells", formatPercent(computeTotal(countFlagged) / computeTotal(getCellCount)), `${formatCount(computeTotal(countFlagged))}, in ${countImages((image) => countFlagged(image) > 0)} ${noun}s`),
      createStatistic("Quality flags", countImages(getFlagBits), `${noun}s to check`),
      createStatistic("Failed", formatCount(failures.size), failures.size ? "not in the ranking" : "none")),
    classNames.length > 0 && h(".row", { id: "classes" }, h("b", "Flagged classes"), toggleOrder.map(createClassToggle), h("span.soft.small", state.isDefaultFlagged ? FLAGGING_REASONS[data.flagging.reason] : "as set in this page's URL")));
}

const searchInput = h("input", { id: "search", type: "search", placeholder: `Find ${noun}s`, "aria-label": `Find ${noun}s`, oninput: () => updateState({ search: searchInput.value || null, page: null }) });
const sections = { summary: h(".stack"), filters: h("span.row"), table: h(".scroll"), pager: h("nav.row") };
const tableCard = h("section.card.flush", h(".row", searchInput, sections.filters), sections.table, sections.pager);
const cohortPage = h(".stack",
  h("div", h("h1", data.title), h("p.soft", { id: "pipeline" }, describePipeline())),
  !data.complete && h("p.notice", h("b", "The run has not finished. "), "Only the finished images are shown."),
  sections.summary,
  tableCard,
);

/** Apply `changes` to the URL without adding a history entry, and render. */
function updateState(changes) {
  history.replaceState(null, "", createLink(changes));
  renderPage();
}

let displayedImage = -1;

async function renderPage() {
  readStateFromUrl();
  const { image } = state, previousImage = displayedImage, hash = location.hash, table = resolveTable();
  if (image >= 0) {
    const previews = await loadPreviews(image);
    if (hash !== location.hash) return;
    dialog.close();
    replaceContent(main, createImagePage(image, previews, table.order));
    if (image !== previousImage) scrollTo(0, 0);
    if (previousImage < 0) document.getElementById("back").focus({ preventScroll: true });
  } else {
    // On return from an image's page, show and focus its row.
    const position = table.order.indexOf(previousImage), page = Math.floor(position / PAGE_SIZE) + 1;
    displayedImage = -1;
    if (position >= 0 && page !== table.page) {
      history.replaceState(null, "", createLink({ page: (table.page = page) }));
      readStateFromUrl();
    }
    dialog.close();
    if (!cohortPage.isConnected) replaceContent(main, cohortPage);
    searchInput.value = state.parameters.get("search") ?? "";
    renderSummary();
    renderTable(table);
    const link = document.getElementById(`image-${previousImage}`);
    link?.focus({ preventScroll: true });
    link?.scrollIntoView({ block: "center" });
  }
  displayedImage = image;
}

history.scrollRestoration = "manual";
addEventListener("hashchange", renderPage);
addEventListener("keydown", (event) => isShortcut(event) && event.key.startsWith("Arrow") && !dialog.open && document.getElementById(event.key)?.click());
setPageTitle("Screening report");
renderPage();
