// The list of images.

function openCohortPage() {
  const summary = h(".figures"), pager = h(".push"), table = h("table.cohort");
  const search = h("input", {
    id: "search", type: "search", placeholder: "Search names and manifest", "aria-label": "Search", value: getState("search"),
    oninput: () => updateState({ search: search.value || null, page: null }),
  });
  replaceContent(main, h(".content.stack", h("h1", run.title), summary, h(".card.flush", h(".row", search, pager), h(".scroll", table))));
  const loadImages = keepLatest(() => requestJson("images", { search: getState("search"), sort: getState("sort"), page: getPageIndex() }));

  function createHeading(title, key, sort) {
    const direction = sort === key ? "ascending" : sort === `-${key}` ? "descending" : null;
    const isDescending = direction ? direction === "ascending" : key !== "name";
    const onclick = () => updateState({ sort: isDescending ? `-${key}` : key, page: null });
    return h(key === "name" ? "th" : "th.number", { "aria-sort": direction }, key ? h("button", { id: `sort-${key}`, onclick }, title) : title);
  }

  function createRow(item) {
    const href = createLink({ image: item.image, preview: getPreviewId() }), isDone = item.status === "done";
    const thumbnail = h("img.thumbnail", { alt: "", loading: "lazy", src: getApiUrl("thumbnail", { image: item.image }), onerror: () => thumbnail.replaceWith(h("span.thumbnail")) });
    return h("tr", { onclick: (event) => isDone && !event.target.closest("a") && (location.hash = href) },
      h("td", isDone && thumbnail),
      h("td.name", isDone ? h("a", { href }, item.image) : item.image,
        h(".row", !isDone && h("span.tag.bad", item.status), item.qc_flags.map((flag) => h("span.tag", flag)), h("span.soft.small", item.error || item.manifest))),
      h("td.number", { "data-title": "Cells" }, isDone && formatCount(item.cells)),
      h("td.number", { "data-title": "Your labels" }, item.labels > 0 && formatCount(item.labels)),
      run.flagged.length > 0 && h("td.number", { "data-title": "Flagged" }, formatPercent(item.flagged)),
      run.model_classes.length > 0 && h("td", { "data-title": "Classes" }, createBar(item.counts.map((count, index) => [count / item.cells, getLabelColour(run.classes[index]), run.classes[index]]))));
  }

  async function update() {
    const listing = await loadImages();
    if (!listing) return;
    replaceContent(summary,
      createStatistic("Images", formatCount(run.image_count)), createStatistic("Cells", formatCount(run.cell_count)),
      createStatistic("Your labels", formatCount(sum(run.label_counts.map(([, count]) => count)))));
    replaceContent(pager, createPager(listing) || h(".row.small", run.model_classes.length > 0 && run.classes.map((name) => h("span", createSwatch(getLabelColour(name)), name))));
    const headings = [["", ""], ["Image", "name"], ["Cells", "cells"], ["Your labels", "labels"],
      run.flagged.length > 0 && [`Flagged: ${run.flagged.join(", ")}`, "flagged"], run.model_classes.length > 0 && ["Classes", ""]];
    replaceContent(table,
      h("thead", h("tr", headings.map((heading) => heading && createHeading(...heading, listing.sort)))),
      h("tbody", listing.images.map(createRow), !listing.count && h("tr", h("td.soft", { colspan: 6 }, run.image_count ? "No image matches." : "No image has finished yet."))));
  }
  return { update, refresh: update };
}
