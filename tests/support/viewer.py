"""A client for `cellflow view`, and mouse and keyboard input for its page."""

import json
import threading
from contextlib import contextmanager
from urllib.parse import urlencode

import requests

from cellflow.viewer.server import Viewer


class Client:
    def __init__(self, url):
        self.url = url
        self.origin, self.token = url.split("/?token=")
        self._session = requests.Session()
        self._session.trust_env = False  # no proxy

    def request(self, path, body=None, headers=None, **parameters):
        return self._session.request(
            "GET" if body is None else "POST",
            f"{self.origin}/{path}",
            params={"token": self.token} | parameters,
            json=body,
            headers=headers,
        )

    def call(self, name, body=None, **parameters):
        """Return the JSON or the bytes of an API request that must succeed."""
        response = self.request(f"api/{name}", body, **parameters)
        assert response.ok, response.text
        is_json = response.headers["content-type"] == "application/json"
        return response.json() if is_json else response.content

    def label_cells(self, cells, label):
        """Label the rows of a cell table, and return the edit's id."""
        items = cells[["image", "x", "y"]].assign(label=label).to_dict("records")
        return self.call("labels", {"cells": items})["id"]

    def select_cell(self, cell, **query):
        """Return the response to a click on a row of a cell table."""
        query |= {"image": cell["image"], "point": [cell["x"], cell["y"]]}
        return self.call("select", query)


@contextmanager
def serve_run(path):
    """Serve in a thread. Corrections are applied only by `client.viewer.session.close()`."""
    viewer = Viewer(path)
    viewer.session.schedule_updates = lambda: None
    thread = threading.Thread(target=viewer.serve_requests)
    thread.start()
    client = Client(viewer.url)
    client.viewer = viewer
    try:
        yield client
    finally:
        viewer.stop()
        thread.join()


class ViewerPage:
    """Drives the viewer in a `support.browser.Page`, to which other methods are delegated."""

    def __init__(self, page):
        self._page = page

    def __getattr__(self, name):
        return getattr(self._page, name)

    def open_url(self, url, width=1400, height=900, **state):
        size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.send_command("Emulation.setDeviceMetricsOverride", **size)
        self.send_command("Page.navigate", url="about:blank")
        self._page.errors, self._page.requests = [], []
        self.send_command("Page.navigate", url=f"{url}#{urlencode(state)}" if state else url)
        self.wait_for(".leaflet-tile-loaded, .cohort tbody tr, .cell, .content .notice")
        self.wait_until("!page?.isLoading?.()")

    def wait_for_text(self, selector, text):
        elements = f"[...document.querySelectorAll({json.dumps(selector)})]"
        self.wait_until(f"{elements}.some(e => e.textContent.includes({json.dumps(text)}))")

    def _send_mouse_event(self, event_type, point, **options):
        """`point` is an (x, y) of the image."""
        position = self.evaluate(
            f"""(() => {{
              const {{x, y}} = page.map.latLngToContainerPoint([{point[1]}, {point[0]}]);
              const box = page.map.getContainer().getBoundingClientRect();
              return {{x: x + box.x, y: y + box.y}};
            }})()"""
        )
        options = {"button": "left", "buttons": 1, "clickCount": 1} | options
        self.send_command("Input.dispatchMouseEvent", type=event_type, **position, **options)

    def click_point(self, x, y):
        self._send_mouse_event("mousePressed", (x, y))
        self._send_mouse_event("mouseReleased", (x, y), buttons=0)

    def drag_lasso(self, *points):
        shift = {"modifiers": 8}
        self._send_mouse_event("mousePressed", points[0], **shift)
        for point in points[1:]:
            self._send_mouse_event("mouseMoved", point, **shift)
        self._send_mouse_event("mouseReleased", points[-1], buttons=0, **shift)

    def press_key(self, key, control=False):
        code = f"Digit{key}" if key.isdigit() else key
        for event_type in "keyDown", "keyUp":
            options = {"key": key, "code": code, "modifiers": 2 * control}
            self.send_command("Input.dispatchKeyEvent", type=event_type, **options)
