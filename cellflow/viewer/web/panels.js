// The slide page's panels for channels, colouring and cell details.

/** Return the displayed channels, from the fragment's `channel=number:colour:low:high` items. */
function getChannels(slide) {
  if (!readState().has("channel")) return slide.channels.filter((channel) => channel.visible);
  const items = readState().getAll("channel").map((text) => text.split(":"));
  return items.filter(([number]) => slide.channels[number]).map(([number, colour, low, high]) => ({ number: +number, colour, low: +low, high: +high }));
}

const encodeChannels = (channels) => (channels.length ? channels.map(({ number, colour, low, high }) => [number, colour, +low.toPrecision(5), +high.toPrecision(5)].join(":")) : [""]);

function createChannelControls(slide) {
  const displayed = getChannels(slide);
  const setChannel = (number, channel) => updateState({ channel: encodeChannels([...getChannels(slide).filter((other) => other.number !== number), ...(channel ? [channel] : [])]) });
  const createRow = (defaults) => {
    const { number, name, limit } = defaults, channel = displayed.find((other) => other.number === number);
    const createLevel = (key, label) => {
      const attributes = { "aria-label": `${name} ${label}`, step: "any", value: +channel[key].toPrecision(4), onchange: (event) => setChannel(number, { ...channel, [key]: +event.target.value }) };
      return h(".line", h("span.soft.small", { style: "width:26px" }, label),
        h("input", { id: `${key}-${number}`, type: "range", min: Math.min(0, defaults.low), max: Math.max(limit, channel.high) }, attributes),
        h("input", { id: `${key}-value-${number}`, type: "number" }, attributes));
    };
    return h(".channel",
      h(".line", h("label.line.grow", createCheckbox(`channel-${number}`, channel, () => setChannel(number, !channel && defaults)), h("span.clip", name)),
        channel && h("input", { type: "color", "aria-label": `${name} colour`, value: `#${channel.colour}`, onchange: (event) => setChannel(number, { ...channel, colour: event.target.value.slice(1) }) })),
      channel && [createLevel("low", "min"), createLevel("high", "max")]);
  };
  return slide.channels.length > 0 && [
    h(".line", h("h2.grow", "Channels"), createButton("reset-channels", readState().has("channel"), () => updateState({ channel: null }), "Reset")),
    slide.channels.map(createRow)];
}

const getCategoryColour = (index) => ADDED_COLOURS[index % ADDED_COLOURS.length];

function createColumnLegend({ categories, range: limits, scale }) {
  if (categories) return h(".row.small", categories.map((name, index) => h("span", createSwatch(getCategoryColour(index)), name)));
  return h("div",
    h(".scale", { style: `background:linear-gradient(to right,${scale.map((rgb) => `rgb(${rgb})`)})` }),
    h(".row.small.soft", `≤ ${formatNumber(limits[0])}`, h("span.push", `≥ ${formatNumber(limits[1])}`)));
}

let measurementFilter = "";

function createCellDetails(cell, details) {
  const list = h(".measurements");
  const createRow = ([name, value]) => [
    h("a", { href: "#", title: "Colour cells by this column", onclick: (event) => { event.preventDefault(); updateState({ colour: name }); } }, name),
    typeof value === "number" || value === null ? formatNumber(value) : String(value)];
  const renderList = () => replaceContent(list, createPropertyTable(details.values.filter(([name]) => name.toLowerCase().includes(measurementFilter.toLowerCase())).map(createRow)));
  renderList();
  const source = cell.is_labelled ? "your label" : cell.label !== null && (getPreviewId() ? "new model" : "model");
  return [
    h(".line", createSwatch(getLabelColour(cell.label)), h("h2.clip", { id: "cell-class" }, formatLabel(cell.label)), source && h("span.tag", source),
      h("span.soft.small.push", { title: `x ${formatCount(cell.x)}, y ${formatCount(cell.y)}` }, `cell ${details.cell_id}`)),
    details.probabilities.length > 0 && h("table.plain", h("tbody", details.probabilities.map(([name, probability]) =>
      h("tr", h("td", name), h("td.wide", createBar([[probability, getLabelColour(name)]])), h("td.number", formatPercent(probability)))))),
    h("input", { id: "measurement-filter", type: "search", placeholder: "Filter measurements", "aria-label": "Filter measurements", value: measurementFilter,
      oninput: (event) => { measurementFilter = event.target.value; renderList(); } }),
    list];
}
