// DOM construction and number formatting. Strings are only ever inserted as text nodes.

const data = JSON.parse(document.getElementById("data").textContent);
const main = document.querySelector("main");
const dialog = document.querySelector("dialog");

/** Create an element: h("td.number", {title: "…"}, ...children). `on…` attributes are listeners. */
function h(selector, ...content) {
  const [tag, ...classNames] = selector.split(".");
  const element = document.createElement(tag || "div");
  element.classList.add(...classNames);
  return appendContent(element, content);
}

const svg = (tag, ...content) => appendContent(document.createElementNS("http://www.w3.org/2000/svg", tag), content);

/** Append nodes and strings, apply attribute objects, and ignore every other value. */
function appendContent(element, content) {
  for (const item of content.flat(Infinity)) {
    if (item instanceof Node || (item && typeof item === "string")) element.append(item);
    else if (item?.constructor === Object) {
      for (const [name, value] of Object.entries(item)) {
        if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
        else if (value != null) element.setAttribute(name, value);
      }
    }
  }
  return element;
}

/** Replace an element's children. Keyboard focus moves to the new element with the same id. */
function replaceContent(element, ...content) {
  const focusedId = element.contains(document.activeElement) && document.activeElement.id;
  element.replaceChildren();
  appendContent(element, content);
  if (focusedId) document.getElementById(focusedId)?.focus({ preventScroll: true });
}

const isNumber = (value) => Number.isFinite(value);
const sum = (values) => values.reduce((total, value) => total + value, 0);
const range = (length) => Array.from({ length }, (_, index) => index);
const capitalize = (text) => text[0].toUpperCase() + text.slice(1);
const decodeArray = (ArrayType, base64) => new ArrayType((Uint8Array.fromBase64?.(base64) ?? Uint8Array.from(atob(base64), (letter) => letter.charCodeAt(0))).buffer);

const INTEGER_FORMAT = new Intl.NumberFormat("en-GB", { maximumFractionDigits: 0 });
const DECIMAL_FORMAT = new Intl.NumberFormat("en-GB", { maximumSignificantDigits: 3 });
const formatCount = (value) => (isNumber(value) ? INTEGER_FORMAT.format(value) : "–");
const formatNumber = (value) => (isNumber(value) && Math.abs(value) < 100 ? DECIMAL_FORMAT.format(value) : formatCount(value));

/** Only exactly 0 and 1 are shown as 0% and 100%. */
function formatPercent(fraction) {
  if (!isNumber(fraction)) return "–";
  if (fraction > 0 && fraction < 1e-4) return "<0.01%";
  if (fraction > 0.999 && fraction < 1) return ">99.9%";
  return `${(100 * fraction).toFixed(fraction === 0 || fraction === 1 ? 0 : fraction < 0.01 ? 2 : 1)}%`;
}

const createSwatch = (colour) => h("span.dot", { style: `background:${colour}` });
const createToggle = (id, isPressed, onclick, ...content) => h("button.chip", { id, "aria-pressed": isPressed, onclick }, content);
// A button with the `disabled` attribute would lose keyboard focus.
const createButton = (id, isEnabled, onclick, label) => h("button.chip", { id, "aria-disabled": !isEnabled, onclick: () => isEnabled && onclick() }, label);
const createStatistic = (label, value, note) => h(".card", h("span.soft.small", label), h("b", value), h("span.soft.small", note));
const createPropertyTable = (pairs) => h("table.plain.properties", h("tbody", pairs.filter(Boolean).map((pair) => h("tr", pair.map((item) => h("td", item))))));
const createCard = (title, note, ...content) => h("section.card", h(".row", h("h2", title), note && h("span.soft.small", note)), content);

/** Create a table with a text column followed by right-aligned columns. */
function createNumberTable(titles, rows, attributes) {
  const createRow = (tag, cells) => h("tr", cells.map((cell, index) => h(index ? `${tag}.number` : tag, cell)));
  return h(".scroll", h("table.plain", attributes, h("thead", createRow("th", titles)), h("tbody", rows.map((row) => createRow("td", row)))));
}

/** Create a stacked bar from [fraction, colour, label] segments. */
function createBar(segments) {
  const title = segments.filter(([fraction, , label]) => fraction && label).map(([fraction, , label]) => `${label}: ${formatPercent(fraction)}`);
  const createSegment = ([fraction, colour]) => fraction > 0 && h("span", { style: `width:${100 * fraction}%;min-width:2px;background:${colour}` });
  return h(".bar", { title: title.join("\n") }, segments.map(createSegment));
}

/** Assign warm colours to the flagged classes, and cool colours to the others. */
function assignColours(classNames, flaggedNames) {
  const warm = ["#dc2645", "#f97316", "#eab308", "#d946ef", "#8f1239", "#fb7185", "#a16207"];
  const cool = ["#0d9f8f", "#3b82f6", "#73b014", "#22c3e6", "#7c6cf0", "#64748b", "#166534"];
  let warmCount = 0, coolCount = 0;
  const colours = classNames.map((name) => (flaggedNames.includes(name) ? warm[warmCount++ % warm.length] : cool[coolCount++ % cool.length]));
  // Red comes before orange, and belongs to the more severe grade.
  const [low, high] = ["low-grade", "high-grade"].map((name) => (flaggedNames.includes(name) ? classNames.indexOf(name) : -1));
  if (low >= 0 && low < high) [colours[low], colours[high]] = [colours[high], colours[low]];
  return colours;
}

function setPageTitle(subject) {
  document.title = `${data.title} · cellflow`;
  replaceContent(document.getElementById("subject"), subject);
  replaceContent(document.querySelector("footer"), `Written by cellflow ${data.version} on ${data.written}. For research use only.`);
}

dialog.addEventListener("click", (event) => event.target === dialog && dialog.close());
