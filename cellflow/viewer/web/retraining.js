// The retraining panel. The fragment's `preview` names the model whose classes are shown.

const retraining = { classifier: null, isFitting: false, error: "", model: null, scores: null, saved: null };
const retrainingPanel = h("section");

/** The previewed model's id. An id that the server no longer has is ignored. */
const getPreviewId = () => (getState("preview") === run.preview?.id ? run.preview.id : null);

async function retrainModel() {
  Object.assign(retraining, { isFitting: true, error: "" });
  renderRetraining();
  try {
    await editQueue;
    const { id } = await requestJson("retrain", {}, { classifier: retraining.classifier });
    writeState({ preview: id, colour: null });
    await refreshRun({ force: true });
  } catch (error) {
    retraining.error = error.message;
  }
  retraining.isFitting = false;
  renderRetraining();
}

async function loadScores(id) {
  Object.assign(retraining, { model: id, scores: null, saved: null });
  const scores = await requestJson("scores", { preview: id }).catch((error) => ({ notes: [error.message] }));
  if (retraining.model === id) retraining.scores = scores;
  renderRetraining();
}

async function saveModel() {
  retraining.saved = await requestJson("model", {}, { preview: run.preview.id });
  renderRetraining();
  retrainingPanel.scrollIntoView({ block: "end" });
}

function createScoreTable({ counts }, scores) {
  const createRow = ([name, count]) => [h("span", createSwatch(getLabelColour(name)), name), formatCount(count),
    ...["recall", "precision"].map((rate) => formatPercent(scores?.[rate]?.[name]))];
  return createNumberTable(["Class", "Labels", "Recall", "Precision"], counts.map(createRow));
}

function renderRetraining() {
  const { preview } = run;
  if (preview && retraining.model !== preview.id) loadScores(preview.id);
  const { isFitting, error, scores, saved } = retraining;
  retraining.classifier ??= run.classifiers[0];
  const togglePreview = () => {
    writeState({ preview: getPreviewId() ? null : preview.id });
    page.refresh();
  };
  replaceContent(retrainingPanel,
    h(".line", h("h2.grow", "Model"),
      createSelect("classifier", "Classifier", run.classifiers.map((name) => [name, name]), retraining.classifier, (name) => (retraining.classifier = name)),
      appendContent(createButton("retrain", !isFitting, retrainModel, isFitting ? "Fitting…" : "Retrain"), [{ class: "chip primary" }])),
    error && h(".notice.bad", error),
    !preview && !error && h("p.soft.small", "Fits a classifier on your labels, and previews its classes. The run's results do not change."),
    preview && [
      h("label.line", createCheckbox("preview", getPreviewId(), togglePreview), `Show the new ${preview.classifier} model's classes`),
      h("p.small", { id: "scores" }, !scores ? "Cross-validating…" : scores.method && [
        h("b", `Accuracy ${formatPercent(scores.accuracy)}, macro F1 ${scores.macro_f1.toFixed(2)}`), h("span.soft", ` (${scores.method})`)]),
      createScoreTable(preview, scores),
      [...preview.notes, ...(scores?.notes ?? []), preview.is_outdated && "Labels have changed since this fit."].map((note) => note && h(".notice", note)),
      h(".row",
        run.writable && h("button.chip", { id: "save-model", onclick: saveModel }, "Save model"),
        h("a.chip", { href: getApiUrl("model", { preview: preview.id }), download: "" }, "Download")),
      saved && [h("p.soft.small", "Saved. This command applies it to the run:"), h("code.command", saved.command), saved.notes.map((note) => h(".notice", note))],
    ]);
}
