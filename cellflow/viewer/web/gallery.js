// Cells from the whole cohort, in an order that is worth reviewing.

function openGalleryPage() {
  const controls = h(".row"), grid = h(".gallery"), classList = h("div"), selectionNote = h("span.soft.small.push");
  const labelControls = createLabelControls(), selected = new Set();
  let cells = [], shownQuery = null;
  replaceContent(main, h(".content.stack", controls, grid),
    h("aside", h("section", h(".line", h("h2", "Classes"), selectionNote), classList, labelControls.element,
      run.writable && h("p.soft.small", "Click cells to select them, then press a class's number. Shift-click selects a range, and A the page.")), retrainingPanel));
  const loadGallery = keepLatest((query) => requestJson("gallery", query));

  function selectCell(event, index) {
    const anchor = [...selected].at(-1) ?? index;
    if (event.shiftKey) range(Math.abs(index - anchor) + 1).forEach((offset) => selected.add(Math.min(index, anchor) + offset));
    else if (!selected.delete(index)) selected.add(index);
    renderSelection();
  }

  function renderSelection() {
    grid.querySelectorAll(".crop").forEach((crop, index) => crop.setAttribute("aria-pressed", selected.has(index)));
    selectionNote.textContent = selected.size ? `${selected.size} selected` : "";
  }

  function createCell(cell, index) {
    const [top, left, bottom, right] = cell.box, colour = getLabelColour(cell.label);
    const image = h("img", { alt: "", src: getApiUrl("window", { image: cell.image, top, left, bottom, right }), onerror: () => image.replaceWith(h("span.tag", "offline")) });
    const href = createLink({ image: cell.image, cell: `${cell.x},${cell.y}`, preview: getPreviewId() });
    return h(".cell",
      h("button.crop", { id: `cell-${index}`, "aria-label": `Select cell ${index + 1}`, onclick: (event) => selectCell(event, index), ondblclick: () => (location.hash = href) },
        image, svg("svg", { viewBox: `${left} ${top} ${right - left} ${bottom - top}` }, svg("path", { stroke: colour, d: cell.outline.map((ring) => `M${ring.join(" ")}Z`).join("") }))),
      h(".line", createSwatch(colour), h("b.clip", formatLabel(cell.label)), h("span.soft.push", cell.is_labelled ? "✎ yours" : isNumber(cell.probability) && formatPercent(cell.probability))),
      h("a.clip", { href, title: `Show on ${cell.image}` }, cell.image));
  }

  async function update() {
    const query = { order: getState("gallery"), page: getPageIndex(), image: getState("in"), preview: getPreviewId() };
    replaceContent(classList, createClassList());
    labelControls.render();
    renderRetraining();
    if (shownQuery !== JSON.stringify(query)) {
      shownQuery = JSON.stringify(query);
      selected.clear();
      replaceContent(grid, h("p.soft", "Ranking cells…"));
    }
    const gallery = await loadGallery(query);
    if (!gallery) return;
    const getPositions = (items) => JSON.stringify(items.map(({ image, x, y }) => [image, x, y]));
    if (getPositions(cells) !== getPositions(gallery.cells)) selected.clear();
    cells = gallery.cells;
    replaceContent(controls, h("h1", "Gallery"),
      createSelect("order", "Order", gallery.orders, gallery.order, (order) => updateState({ gallery: order, page: null })),
      query.image && h("button.chip", { title: "Show the whole cohort", onclick: () => updateState({ in: null, page: null }) }, `${query.image} ×`),
      createPager(gallery));
    replaceContent(grid, cells.map(createCell), !cells.length && h("p.soft", "There are no cells."));
    renderSelection();
  }

  /** Labelling clears the selection, so that the next click starts a new one. */
  function getSelection() {
    const selection = [...selected].map((index) => cells[index]);
    selected.clear();
    renderSelection();
    return selection;
  }

  function handleKey({ key }) {
    if (key === "Escape") selected.clear();
    if (key.toLowerCase() === "a") cells.forEach((_, index) => selected.add(index));
    renderSelection();
  }
  return { update, refresh: update, getSelection, handleKey };
}
