"""Headless Chromium, driven through its DevTools pipe."""

import base64
import fcntl
import json
import os
import shutil
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --hide-scrollbars --remote-debugging-pipe"
)


def find_chromium():
    return next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "chrome"))), None)


class Page:
    """A browser tab. `errors` collects exceptions and dialogs, and `requests` requested URLs."""

    def __init__(self, commands, responses):
        self._commands, self._responses, self._buffer = commands, responses, b""
        self._message_count, self._session = 0, {}
        self.errors, self.requests = [], []
        target = self.send_command("Target.createTarget", url="about:blank")
        self._session = self.send_command("Target.attachToTarget", flatten=True, **target)
        for domain in ("Page", "Runtime", "Network"):
            self.send_command(f"{domain}.enable")

    def send_command(self, method, **params):
        self._message_count = number = self._message_count + 1
        message = {"id": number, "method": method, "params": params, **self._session}
        self._commands.write(json.dumps(message).encode() + b"\0")
        while (response := self._receive_message()).get("id") != number:
            match response.get("method"):
                case "Runtime.exceptionThrown" | "Page.javascriptDialogOpening":
                    self.errors.append(response["params"])
                    assert "type" not in response["params"], "the page opened a dialog"
                case "Network.requestWillBeSent":
                    self.requests.append(response["params"]["request"]["url"][:300])
        return response["result"]

    def _receive_message(self):
        while b"\0" not in self._buffer:
            chunk = self._responses.read(2**20)
            assert chunk, "the browser closed its DevTools pipe"
            self._buffer += chunk
        message, _, self._buffer = self._buffer.partition(b"\0")
        return json.loads(message)

    def open(self, path, width=1400, height=900, zoom=1):
        size = {"width": width, "height": height, "deviceScaleFactor": zoom, "mobile": False}
        self.send_command("Emulation.setDeviceMetricsOverride", **size)
        self.send_command("Page.navigate", url="about:blank")
        self.errors, self.requests = [], []
        self.send_command("Page.navigate", url=Path(path).absolute().as_uri())
        self.wait_for("h1")
        return self

    def evaluate(self, script):
        options = {"returnByValue": True, "awaitPromise": True}
        response = self.send_command("Runtime.evaluate", expression=script, **options)
        assert "exceptionDetails" not in response, response
        return response["result"].get("value")

    def get_texts(self, selector):
        return self.evaluate(f"{_select_all(selector)}.map(e => e.textContent)")

    def wait_until(self, script):
        deadline = time.monotonic() + 90
        while not self.evaluate(script):
            assert time.monotonic() < deadline and not self.errors, (script, self.errors)
            time.sleep(0.05)

    def wait_for(self, selector):
        self.wait_until(f"{_select_all(selector)}.length")

    def click(self, selector, text=""):
        self.evaluate(
            f"{_select_all(selector)}.find(e => e.textContent.includes({json.dumps(text)})).click()"
        )

    def open_image_page(self, image):
        """Navigate to the report's page for `image`."""
        self.evaluate(f"location.hash = new URLSearchParams({{image: {json.dumps(image)}}})")
        self.wait_until(f"{_select_all('h1')}[0].textContent === {json.dumps(image)}")
        self.wait_for_render()

    def wait_for_render(self):
        self.evaluate("new Promise(done => requestAnimationFrame(() => setTimeout(done, 100)))")
        self.evaluate(f"Promise.all({_select_all('canvas')}.map(canvas => canvas.redraw()))")

    def screenshot(self, *, whole=False):
        self.wait_for_render()
        size = self.send_command("Page.getLayoutMetrics")["cssContentSize"] | {"scale": 1}
        options = {"clip": size, "captureBeyondViewport": True} if whole else {}
        return base64.b64decode(self.send_command("Page.captureScreenshot", **options)["data"])


def _select_all(selector):
    return f"[...document.querySelectorAll({json.dumps(selector)})]"


@contextmanager
def launch_chromium():
    # Chromium reads commands from descriptor 3 and writes responses to descriptor 4.
    (child_reader, commands), (responses, child_writer) = os.pipe(), os.pipe()
    child_descriptors = [
        fcntl.fcntl(end, fcntl.F_DUPFD, 10) for end in (child_reader, child_writer)
    ]
    flags = FLAGS.split() + ["--no-sandbox"] * (os.geteuid() == 0)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        redirection = 'exec "$@" 3<&{} 4>&{}'.format(*child_descriptors)
        command = [
            "bash",
            "-c",
            redirection,
            "-",
            find_chromium(),
            *flags,
            f"--user-data-dir={profile}",
        ]
        process = subprocess.Popen(command, pass_fds=child_descriptors, stderr=subprocess.DEVNULL)
        for end in (child_reader, child_writer, *child_descriptors):
            os.close(end)
        try:
            with os.fdopen(commands, "wb", 0) as writer, os.fdopen(responses, "rb", 0) as reader:
                yield Page(writer, reader)
        finally:
            process.terminate()
            process.wait()
