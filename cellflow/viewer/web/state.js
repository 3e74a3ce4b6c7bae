// The URL's fragment, which holds the view, and requests to the server.

let run = null; // the latest response of api/run
let page = null; // {key, update(), refresh(), remove?(), handleKey?(event)}

const readState = () => new URLSearchParams(location.hash.slice(1));
const getState = (name) => readState().get(name);
const createLink = (state) => `#${encodeParameters(state)}`;

/** Arrays become repeated parameters, and null or undefined values are omitted. */
function encodeParameters(parameters) {
  return new URLSearchParams(Object.entries(parameters).flatMap(([name, value]) => [value ?? []].flat().map((item) => [name, item])));
}

/** Change parameters of the fragment without adding a history entry. */
function writeState(changes) {
  const state = readState();
  for (const name of Object.keys(changes)) state.delete(name);
  history.replaceState(null, "", `#${new URLSearchParams([...state, ...encodeParameters(changes)])}`);
}

function updateState(changes) {
  writeState(changes);
  page.update();
}

function toggleStateItem(name, item) {
  updateState({ [name]: [...new Set(readState().getAll(name)).symmetricDifference(new Set([item]))] });
}

const getApiUrl = (path, parameters) => `api/${path}?${encodeParameters({ ...parameters, token: data.token })}`;

class RequestError extends Error {}

async function requestJson(path, parameters, body) {
  const options = body && { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  const response = await fetch(getApiUrl(path, parameters), options).catch(() => {
    throw new RequestError("The server does not respond. Check that cellflow view and any SSH tunnel are running.");
  });
  if (!response.ok) throw new RequestError(await response.text());
  return response.json();
}

/** Wrap an async function so that it resolves to undefined if it has been called again since. */
function keepLatest(load) {
  let callCount = 0;
  return async (...parameters) => {
    const callNumber = ++callCount, result = await load(...parameters);
    return callNumber === callCount ? result : undefined;
  };
}

let toastTimer;
function showToast(message, isError = false) {
  const toast = document.getElementById("toast");
  Object.assign(toast, { textContent: message, hidden: false, className: isError ? "bad" : "" });
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => (toast.hidden = true), isError ? 10000 : 2500);
}

const formatQuantity = (count, noun) => `${formatCount(count)} ${noun}${count === 1 ? "" : "s"}`;
const createCheckbox = (id, isChecked, onchange, label) => h("input", { id, type: "checkbox", checked: isChecked ? "" : null, onchange, "aria-label": label });

/** Create a select element from [value, label] options. */
function createSelect(id, label, options, selected, onchange) {
  const createOption = ([value, text]) => h("option", { value, selected: value === selected ? "" : null }, text);
  return h("select", { id, "aria-label": label, onchange: (event) => onchange(event.target.value) }, options.map(createOption));
}

function createPager({ page: index, page_size: size, count }) {
  const goTo = (target) => updateState({ page: target ? target + 1 : null });
  return count > size && h(".row.push",
    h("span.soft.small", `${formatCount(index * size + 1)}–${formatCount(Math.min(count, (index + 1) * size))} of ${formatCount(count)}`),
    createButton("previous-page", index > 0, () => goTo(index - 1), "Previous"),
    createButton("next-page", (index + 1) * size < count, () => goTo(index + 1), "Next"));
}

const getPageIndex = () => Math.max((parseInt(getState("page")) || 1) - 1, 0);
