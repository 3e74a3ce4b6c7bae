// Canvas rendering of pixels and cell outlines. A box is [top, left, bottom, right] in
// full-resolution pixels, and a view is a box followed by its base64 JPEG.

let showsOutlines = true;

async function decodeJpeg(base64) {
  const image = new Image();
  image.src = `data:image/jpeg;base64,${base64}`;
  await image.decode().catch(() => {});
  return image;
}

/** The bit-packed masks of one region, with a [top, left, height, width] box per row. */
class Masks {
  constructor({ boxes, bits }) {
    this.boxes = decodeArray(Int32Array, boxes);
    this.bits = decodeArray(Uint8Array, bits);
    this.offsets = [0];
    for (let index = 0; index < this.boxes.length; index += 4) {
      this.offsets.push(this.offsets.at(-1) + Math.ceil((this.boxes[index + 2] * this.boxes[index + 3]) / 8));
    }
  }

  getBox(row) {
    return [...this.boxes.subarray(4 * row, 4 * row + 4)];
  }

  countPixels(row) {
    let pixelCount = 0;
    for (let byte of this.bits.subarray(this.offsets[row], this.offsets[row + 1])) {
      for (; byte; byte &= byte - 1) pixelCount++;
    }
    return pixelCount;
  }

  /** Trace the pixel edges of a mask and smooth the corners. The path is in mask pixels. */
  traceOutline(maskRow) {
    const [top, left, height, width] = this.getBox(maskRow), offset = this.offsets[maskRow];
    const isSet = (y, x) => y >= 0 && x >= 0 && y < height && x < width && (this.bits[offset + ((y * width + x) >> 3)] >> ((y * width + x) & 7)) & 1;
    const path = new Path2D(), visited = new Set();
    for (let y = 0; y < height; y++) {
      for (let x = 0; x < width; x++) {
        if (!isSet(y, x) || isSet(y - 1, x) || visited.has(y * width + x)) continue;
        const points = [];
        let [row, column, dy, dx] = [y, x, 0, 1];
        do {
          if (dx === 1) visited.add(row * width + column);
          points.push([left + column + 0.5 + dy / 2, top + row + 0.5 - dx / 2]);
          if (!isSet(row + dy, column + dx)) [dy, dx] = [dx, -dy];
          else if (!isSet(row + dy - dx, column + dx + dy)) [row, column] = [row + dy, column + dx];
          else [row, column, dy, dx] = [row + dy - dx, column + dx + dy, -dx, dy];
        } while (row !== y || column !== x || dx !== 1);
        points.forEach((point, index) => {
          const [previous, next] = [points.at(index - 1), points[(index + 1) % points.length]];
          path[index ? "lineTo" : "moveTo"](...point.map((value, axis) => (previous[axis] + 2 * value + next[axis]) / 4));
        });
        path.closePath();
      }
    }
    return path;
  }
}

/**
 * Create a canvas of `box`, `width` CSS pixels wide. Each layer is called in order with the 2D
 * context, the number of image pixels per CSS pixel, and the box.
 */
function createCanvas(box, width, label, ...layers) {
  const [top, left, bottom, right] = box, zoom = width / (right - left);
  const pixelRatio = Math.max(devicePixelRatio, 1) * (width > 100 ? 1.5 : 1);
  const canvas = h("canvas", { width: Math.ceil(width * pixelRatio), height: Math.ceil((bottom - top) * zoom * pixelRatio), role: "img", "aria-label": label });
  const context = canvas.getContext("2d"), scale = zoom * pixelRatio;
  const drawLayers = async () => {
    context.setTransform(scale, 0, 0, scale, -left * scale, -top * scale);
    context.imageSmoothingQuality = "high";
    context.fillStyle = "#e9ebf0";
    context.fillRect(left, top, right - left, bottom - top);
    for (const layer of layers.filter(Boolean)) {
      context.save();
      await layer(context, 1 / zoom, box);
      context.restore();
    }
  };
  let pendingDraw = Promise.resolve();
  canvas.redraw = () => (pendingDraw = pendingDraw.then(drawLayers));
  canvas.redraw();
  return canvas;
}

const createPixelLayer = (view) => view && (async (context) => {
  const [top, left, bottom, right, jpeg] = view, image = await (view.image ??= decodeJpeg(jpeg));
  if (image.naturalWidth) context.drawImage(image, left, top, right - left, bottom - top);
});

/** Each cell has `masks`, its `row` in them, their `scale`, and a `colour`. */
const createOutlineLayer = (cells) => (context, pixelSize) => {
  for (const cell of showsOutlines ? cells : []) {
    context.save();
    context.scale(cell.scale, cell.scale);
    cell.outlines ??= cell.masks.map((masks) => masks.traceOutline(cell.row));
    cell.outlines.forEach((path, region) => {
      for (const [colour, width] of [["#ffffffb0", 3], [cell.colour, 1.6]]) {
        const lineWidth = (width * (region || context.canvas.width < 128 ? 0.65 : 1) * pixelSize) / cell.scale;
        Object.assign(context, { strokeStyle: colour, lineJoin: "round", lineWidth });
        context.stroke(path);
      }
    });
    context.restore();
  }
};

const createScaleBarLayer = (mpp) => (context, pixelSize, [, left, bottom, right]) => {
  const maxLength = ((right - left) / 4) * (mpp || 1), magnitude = 10 ** Math.floor(Math.log10(maxLength));
  const length = magnitude * [5, 2, 1].find((factor) => factor * magnitude <= maxLength), width = length / (mpp || 1) / pixelSize;
  context.translate(left + 10 * pixelSize, bottom - 10 * pixelSize);
  context.scale(pixelSize, pixelSize);
  context.fillStyle = "#ffffffd9";
  context.fillRect(0, -27, Math.max(width, 44) + 12, 27);
  Object.assign(context, { fillStyle: "#1b2130", font: "11px Inter, system-ui, sans-serif" });
  context.fillRect(6, -8, width, 3);
  context.fillText(!mpp ? `${length} px` : length < 1000 ? `${length} µm` : `${length / 1000} mm`, 6, -13);
};

/** A gallery cell also has a `box`, the `view` that contains it, a `title` and `createDetails()`. */
function createCloseUp(cell, width, ...layers) {
  const [top, left, bottom, right] = cell.box, side = Math.max(bottom - top, right - left);
  const square = [top + bottom - side, left + right - side, top + bottom + side, left + right + side].map((edge) => edge / 2);
  return createCanvas(square, width, cell.title, createPixelLayer(cell.view), createOutlineLayer([cell]), ...layers);
}

function openCellDialog(cell) {
  const heading = h(".row", h("h2", cell.title), h("button.chip.push", { onclick: () => dialog.close() }, "Close"));
  replaceContent(dialog, h(".split", createCloseUp(cell, 480, createScaleBarLayer(cell.mpp)), h(".stack", heading, cell.createDetails())));
  dialog.showModal();
}

const createCellButton = (cell, width, ...caption) => h("button.cell", { onclick: () => openCellDialog(cell), title: cell.title }, createCloseUp(cell, width), caption);

function createProbabilityTable(classNames, colours, probabilities) {
  const topCodes = range(classNames.length).sort((a, b) => probabilities[b] - probabilities[a]).slice(0, 10);
  const createRow = (code) => h("tr", h("td", createSwatch(colours[code]), classNames[code]), h("td.wide", createBar([[probabilities[code], colours[code]]])), h("td.number", formatPercent(probabilities[code])));
  return h("table.plain", h("tbody", topCodes.map(createRow)));
}

function toggleOutlines() {
  showsOutlines = !showsOutlines;
  document.querySelectorAll("canvas").forEach((canvas) => canvas.redraw?.());
  document.getElementById("outlines")?.setAttribute("aria-pressed", showsOutlines);
}

const createOutlineToggle = () => createToggle("outlines", showsOutlines, toggleOutlines, { title: "Key: O" }, "Outlines");
const isShortcut = (event) => !(event.target.matches("input") || event.ctrlKey || event.metaKey || event.altKey);
addEventListener("keydown", (event) => isShortcut(event) && event.key === "o" && toggleOutlines());
