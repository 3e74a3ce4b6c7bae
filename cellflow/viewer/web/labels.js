// The class list, labelling and undo. A label is a class name, NOT_A_CELL, or null for none.

const NOT_A_CELL = "not a cell";
const UNCLASSIFIED_COLOUR = "#00e676", NOT_A_CELL_COLOUR = "#8b8f99";
const ADDED_COLOURS = ["#ffd500", "#00d5ff", "#ff5c1a", "#ff4fd8", "#3b6bff", "#a3e635", "#b45309", "#a78bfa", "#0f766e"];
const MAX_UNDO_COUNT = 200;
const undoStack = [], redoStack = [];
let editQueue = Promise.resolve();

/** The model's classes have the same colours as in the report. */
function getLabelColour(label) {
  if (label === NOT_A_CELL) return NOT_A_CELL_COLOUR;
  const index = run.classes.indexOf(label);
  if (index < 0) return UNCLASSIFIED_COLOUR;
  if (index >= run.model_classes.length) return ADDED_COLOURS[(index - run.model_classes.length) % ADDED_COLOURS.length];
  return assignColours(run.model_classes, run.flagged)[index];
}

const formatLabel = (label) => (label === NOT_A_CELL ? "Not a cell" : (label ?? "No class"));
const isLabelHidden = (label) => readState().getAll("hide").includes(JSON.stringify(label));
const listVisibleLabels = () => [...run.classes, NOT_A_CELL, null].filter((label) => !isLabelHidden(label));

/** Run edits in the order of their key presses, even if the server is slow. */
function enqueueEdit(edit) {
  const result = editQueue.then(edit);
  editQueue = result.catch(() => {});
  return result.then(() => refreshRun({ force: true }));
}

const requestEdit = (path, body) => requestJson(path, {}, body).catch((error) => {
  throw new RequestError(`Not saved. ${error.message}`);
});

/** Save {image, x, y, label} items as one edit. */
async function saveLabels(cells, description) {
  const { id } = await requestEdit("labels", { cells });
  undoStack.push({ id, cells, description });
  undoStack.splice(0, undoStack.length - MAX_UNDO_COUNT);
  showToast(`Saved ${description}`);
}

/** Give the selected cells the label that `getLabel(cell)` returns. */
function labelSelection(getLabel, description) {
  const selection = page.getSelection();
  return enqueueEdit(async () => {
    const cells = (await selection).map((cell) => ({ image: cell.image, x: cell.x, y: cell.y, label: getLabel(cell) }));
    if (!cells.length) return showToast("Select cells first.");
    await saveLabels(cells, `${formatQuantity(cells.length, "cell")}: ${description}`);
    redoStack.length = 0;
  });
}

const applyLabel = (label) => labelSelection(() => label, label === null ? "label removed" : formatLabel(label));
const confirmClasses = () => labelSelection((cell) => cell.label, "class confirmed");

const undoEdit = () => enqueueEdit(async () => {
  if (!undoStack.length) return;
  await requestEdit("undo", { id: undoStack.at(-1).id });
  redoStack.push(undoStack.pop());
  showToast(`Undid ${redoStack.at(-1).description}`);
});

const redoEdit = () => enqueueEdit(async () => {
  if (!redoStack.length) return;
  await saveLabels(redoStack.at(-1).cells, redoStack.at(-1).description);
  redoStack.pop();
});

/** Return the action of a labelling shortcut, if `event` is one. */
function getLabelAction(event) {
  const key = event.key.toLowerCase();
  if (event.ctrlKey || event.metaKey) return key === "z" && (event.shiftKey ? redoEdit : undoEdit);
  // The physical key, because some layouts type digits only with Shift.
  const digit = /^(?:Digit|Numpad)(\d)$/.exec(event.code)?.[1];
  if (digit === "0") return () => applyLabel(NOT_A_CELL);
  if (digit) return digit <= run.classes.length && (() => applyLabel(run.classes[digit - 1]));
  if (key === "delete" || key === "backspace") return () => applyLabel(null);
  return key === "c" && confirmClasses;
}

async function editClasses(body) {
  await requestJson("classes", {}, body);
  await refreshRun({ force: true });
}

/** List the classes. With `counts`, a Map by label, each also gets its count and a visibility box. */
function createClassList(counts) {
  const labelCounts = new Map(run.label_counts);
  const createRow = (label, index) => {
    const key = label === NOT_A_CELL ? "0" : label !== null && index < 9 && String(index + 1);
    const isRemovable = run.writable && index >= run.model_classes.length && index < run.classes.length && !labelCounts.get(label);
    const isEnabled = run.writable && label !== null;
    const button = createButton(`label-${index}`, isEnabled, () => applyLabel(label), [
      run.writable && key && h("kbd", key), createSwatch(getLabelColour(label)), h("span.clip", formatLabel(label)),
      h("span.soft.small", counts?.has(label) && formatCount(counts.get(label))),
      labelCounts.get(label) > 0 && h("span.label-count", `✎ ${formatCount(labelCounts.get(label))}`)]);
    button.title = `${formatLabel(label)}: ${formatQuantity(labelCounts.get(label) ?? 0, "label")} in the cohort`;
    return h(".line",
      counts && createCheckbox(`show-${index}`, !isLabelHidden(label), () => toggleStateItem("hide", JSON.stringify(label)), `Show ${formatLabel(label)}`),
      button,
      isRemovable && h("button.remove", { title: "Remove this unused class", onclick: () => editClasses({ remove: label }) }, "×"));
  };
  const labels = [...run.classes, NOT_A_CELL, ...(counts?.get(null) ? [null] : [])];
  return h(".classes", labels.map(createRow));
}

/** Create the controls under the class list. The form persists, so a refresh keeps typed text. */
function createLabelControls() {
  const input = h("input.grow", { id: "new-class", type: "text", placeholder: "New class", "aria-label": "New class", maxlength: 100, required: "" });
  const onsubmit = async (event) => {
    event.preventDefault();
    await editClasses({ add: input.value });
    input.value = "";
    input.blur();
  };
  const buttons = h(".row");
  const element = h(".stack", { style: "gap:8px" }, h("form.line", { onsubmit }, input, h("button.chip", "Add")), buttons);
  const render = () => {
    element.hidden = !run.writable;
    replaceContent(buttons,
      h("button.chip", { id: "confirm", title: "Label the selected cells with the classes shown (C)", onclick: confirmClasses }, "Confirm"),
      h("button.chip", { id: "unlabel", title: "Remove your labels from the selected cells (Delete)", onclick: () => applyLabel(null) }, "Unlabel"),
      createButton("undo", undoStack.length > 0, undoEdit, "Undo"),
      createButton("redo", redoStack.length > 0, redoEdit, "Redo"));
  };
  return { element, render };
}
