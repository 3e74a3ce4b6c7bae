// Routing, keyboard shortcuts, and polling for changes from a run or another tab.

const POLL_INTERVAL_MS = 2000;
const loadRun = keepLatest(() => requestJson("run"));
let isRefreshForced = false;

function renderNotices(connectionError) {
  const notices = [
    connectionError && h(".notice.bad", connectionError),
    !run?.writable && run && h(".notice", "Read-only: you cannot write to this run directory, so labels cannot be saved."),
    run?.notices.map((notice) => h(".notice", notice)),
  ];
  replaceContent(document.getElementById("notices"), notices);
}

async function refreshRun({ force = false } = {}) {
  isRefreshForced ||= force;
  const loaded = await loadRun();
  if (!loaded) return;
  const hasChanged = isRefreshForced || JSON.stringify(loaded) !== JSON.stringify(run);
  [run, isRefreshForced] = [loaded, false];
  renderNotices();
  if (hasChanged) await page?.refresh();
}

async function routePage() {
  const image = getState("image"), isGallery = readState().has("gallery");
  const key = image ? `image:${image}` : isGallery ? "gallery" : "cohort";
  const createTab = (name, state) => h("a", { href: createLink(state), "aria-current": key === name ? "page" : null, onclick: (event) => (event.target.href = createLink({ ...state, preview: getPreviewId() })) }, capitalize(name));
  replaceContent(document.querySelector("header nav"), createTab("cohort", {}), createTab("gallery", { gallery: "" }));
  replaceContent(document.getElementById("subject"), image ?? run.title);
  document.title = `${image ?? run.title} · cellflow`;
  if (page?.key !== key) {
    page?.remove?.();
    page = null;
    replaceContent(main, h(".content.soft", "Loading…"));
    try {
      const opened = image ? await openSlidePage(image) : isGallery ? openGalleryPage() : openCohortPage();
      if (!opened) return;
      page = Object.assign(opened, { key });
    } catch (error) {
      if (!(error instanceof RequestError)) throw error;
      return replaceContent(main, h(".content", h(".notice.bad", error.message)));
    }
  }
  await page.update();
}

async function pollRun() {
  if (!document.hidden || !run) {
    const isFirst = !run;
    await refreshRun().catch((error) => renderNotices(error.message));
    if (isFirst && run) routePage();
  }
  setTimeout(pollRun, POLL_INTERVAL_MS);
}

addEventListener("keydown", (event) => {
  if (event.altKey || event.repeat || !page || event.target.matches("select, input:not([type=checkbox], [type=range])")) return;
  const action = run.writable && page.getSelection && getLabelAction(event);
  if (action) {
    event.preventDefault();
    action();
  } else if (!event.ctrlKey && !event.metaKey) page.handleKey?.(event);
});
addEventListener("unhandledrejection", (event) => {
  showToast(event.reason.message, true);
  if (event.reason instanceof RequestError) event.preventDefault();
});
addEventListener("hashchange", () => run && routePage());
pollRun();
