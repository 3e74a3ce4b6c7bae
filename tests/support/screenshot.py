"""Retakes the manual's screenshots from the demo: `cd tests && python -m support.screenshot`."""

import io
import tempfile
from pathlib import Path

from PIL import Image

from cellflow.training.demo import run_demo
from support.browser import launch_chromium
from support.viewer import ViewerPage, serve_run

WIDTH, HEIGHT, GAP, SHOWN_WIDTH = 1180, 1010, 24, 1600
IMAGE, DOCS = "whole-section.png", Path(__file__).parents[2] / "docs"


def capture_report(page, run):
    page.open(run.directory.report, WIDTH, HEIGHT)
    page.wait_for("tr:nth-child(8) img")
    shots = [page.screenshot()]
    page.open_image_page(IMAGE)
    shots.append(page.screenshot())
    sheet = Image.new("RGB", (2 * WIDTH + GAP, HEIGHT), "white")
    for index, shot in enumerate(shots):
        sheet.paste(Image.open(io.BytesIO(shot)), (index * (WIDTH + GAP), 0))
    sheet.thumbnail((SHOWN_WIDTH, HEIGHT), Image.Resampling.LANCZOS)
    return sheet


def capture_viewer(page, run, path):
    cells = run.cells[(run.cells["image"] == IMAGE) & (run.cells["class"] == "epithelial")]
    cell = cells.loc[((cells["x"] - 380) ** 2 + (cells["y"] - 240) ** 2).idxmin()]
    with serve_run(path) as client:
        page.open_url(client.url, 1200, 700, image=IMAGE, view="285,250,1")
        page.click_point(float(cell["x"]), float(cell["y"]))
        page.wait_for_text("body", "nucleus_area_um2")
        return Image.open(io.BytesIO(page.screenshot())).convert("RGB")


def save_screenshot(image, name):
    image = image.quantize(256, Image.Quantize.MAXCOVERAGE, kmeans=3, dither=Image.Dither.NONE)
    image.save(DOCS / name, optimize=True)


with tempfile.TemporaryDirectory() as scratch, launch_chromium() as page:
    path = Path(scratch, "demo-results")
    run = run_demo(path, print)
    save_screenshot(capture_report(page, run), "report.png")
    save_screenshot(capture_viewer(ViewerPage(page), run, path), "viewer.png")
