"""The report pages, opened from disk in Chromium."""

import copy
import csv
import shutil

import cv2
import numpy as np
import pytest
from scipy.spatial.distance import pdist
from support.images import draw_nuclei, write_archive, write_image
from support.reports import (
    REPORT_PIPELINE,
    draw_two_class_field,
    read_previews,
    read_report_data,
    train_two_class_model,
    write_point_labels,
)

import cellflow
from cellflow.report.cohort import CohortReport
from cellflow.report.flagging import FlaggedClasses
from cellflow.store import commit
from cellflow.store.corrections import Correction, save_edit
from cellflow.store.records import Partition, compute_base_name

pytestmark = pytest.mark.slow

HOSTILE = ["<script>", "<img src=x onerror=alert(1)>", "=SUM(1)", "<!--<script ", "__proto__", "$&"]
CLOSING = "</script><script>alert(1)</script>"


@pytest.fixture(autouse=True)
def assert_no_errors_or_network_requests(page):
    yield
    assert not page.errors
    assert all(url.startswith(("file:", "data:", "about:")) for url in page.requests)


def test_table_ranks_sorts_filters_and_reranks(page, cohort):
    page.open(cohort / "out/report.html")
    assert "research use" in page.get_texts("header")[0]
    assert page.get_texts(".name a")[:3] == ["field.png", "crop.png", "slide.tif"]
    images = cellflow.open_run(cohort / "out").images.set_index("image")
    fraction = images["count_tumour"]["field.png"] / images["cells"]["field.png"]
    assert page.get_texts(".fraction b")[0] == f"{fraction:.1%}"
    page.wait_for("tr:nth-child(3) .strip canvas")
    page.click("th button", "Cells")
    assert page.get_texts(".name a") == [
        "slide.tif",
        "field.png",
        "crop.png",
        "glass.png",
        "broken.tif",
    ]
    page.click("th button", "Flagged fraction")
    page.click("#classes button", "normal")
    # All fractions are now 100%, so the order is by the mean probability of the flagged classes.
    tie_values = page.evaluate("images.map(getMeanFlaggedProbability)")[:3]
    assert tie_values == pytest.approx([1, 1, 1], abs=1e-4)
    page.click("#classes button", "tumour")
    assert page.get_texts(".name a")[0] == "slide.tif"
    page.click(".chip", "no specimen")
    assert page.get_texts(".name a") == ["glass.png"]
    page.click(".chip", "failed")
    assert images["error"]["broken.tif"] in page.get_texts("td.name")[0]


def test_url_restores_the_view(page, cohort):
    def read_view():
        pressed = page.get_texts("[aria-pressed=true], [aria-sort]")
        return (
            page.get_texts("td.name, .fraction, .figures"),
            pressed,
            page.evaluate("searchInput.value"),
        )

    page.open(cohort / "out/report.html")
    default_view = read_view()
    page.click("#classes button", "normal")
    page.click("#classes button", "tumour")
    page.click("th button", "Cells")
    page.evaluate("searchInput.value = 'png'; searchInput.dispatchEvent(new Event('input'))")
    expected, url = read_view(), page.evaluate("location.href")
    page.send_command("Page.navigate", url="about:blank")
    page.send_command("Page.navigate", url=url)
    page.wait_for("td.name")
    assert read_view() == expected != default_view
    assert page.evaluate("state.colours") == ["#dc2645", "#0d9f8f"]


def test_buttons_keep_keyboard_focus(page, cohort):
    page.open(cohort / "out/report.html")
    for button_id in ("class-0", "sort-0", "filter-1", "filter-0"):
        page.evaluate(
            f"document.getElementById('{button_id}').focus(); document.activeElement.click()"
        )
        assert page.evaluate("document.activeElement.id") == button_id
    page.open_image_page("slide.tif")
    page.evaluate("document.getElementById('density-all').focus(); document.activeElement.click()")
    page.wait_until("document.activeElement.matches('#density-all[aria-pressed=true]')")


@pytest.mark.parametrize("width", [390, 1400])
def test_layout_has_no_overflow_or_overlapping_pins(page, cohort, width):
    page.open(cohort / "out/report.html", width=width)
    assert width > 640 or page.evaluate("sections.table.scrollWidth <= sections.table.clientWidth")
    page.open_image_page("slide.tif")
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    centres = np.array(
        page.evaluate("""loadPreviews(state.image).then((previews) => {
            const cell = previews.listTopCells()[0], overview = document.querySelector(".overview");
            replaceContent(overview, createPins(Array(8).fill(cell), previews.box, 300));
            const pins = [...overview.querySelectorAll(".pin")];
            return pins.map((pin) => pin.getBoundingClientRect()).map(({ x, y }) => [x, y]);
        })""")
    )
    assert len(centres) == 8 and pdist(centres).min() >= 20


def test_nuclear_diameter_is_of_a_circle_of_equal_area(page, cohort):
    page.open(cohort / "out/report.html")
    script = (
        'loadPreviews(data.images.indexOf("crop.png")).then((p) => p.cells.map((c) => c.diameter))'
    )
    diameters = [float(text.removesuffix(" µm")) for text in page.evaluate(script)]
    areas = cellflow.open_run(cohort / "out").cells.query("image == 'crop.png'").nucleus_area_um2
    assert diameters == pytest.approx(2 * np.sqrt(areas / np.pi), abs=0.06)


def test_immunostained_nuclei_are_coloured_by_positivity(page, tmp_path):
    pixels, centres, is_large = draw_two_class_field(200, 200)
    for y, x in centres[is_large].tolist():
        cv2.circle(pixels, (x, y), 12, (110, 65, 30), -1)
    path = write_image(tmp_path / "ihc.png", pixels)
    run = cellflow.run(path, tmp_path / "out", segmenter="watershed", features="dab", mpp=0.5)
    page.open(run.directory.report)
    assert page.get_texts("th")[3].startswith("nucleus_dab_positive_share")
    page.open_image_page("ihc.png")
    colours = page.evaluate("loadPreviews(0).then((p) => p.cells.map((cell) => cell.colour))")
    expected = np.where(run.cells.nucleus_dab_positive, "#dc2645", "#2563eb").tolist()
    assert colours == expected and len(set(colours)) == 2
    assert "DAB positive" in page.get_texts("nav")[0] and page.get_texts("#values tr")


def test_overview_shows_compartments_and_hot_spots(page, tmp_path, model):
    path = write_image(tmp_path / "a.png", draw_two_class_field(600, 600, every=1)[0])
    options = {"model": model, "mpp": 0.5, "aggregators": "compartments,hotspots"}
    run = cellflow.run(path, tmp_path / "out", **options)
    page.open(run.directory.report).open_image_page("a.png")
    assert {"tumour", "hotspot_tumour"} <= set(page.get_texts("#areas button"))
    assert "tumour_area_mm2" in page.get_texts("#values td")
    script = "document.querySelector('.overview canvas').toDataURL()"
    with_areas = page.evaluate(script)
    page.click("#areas button", "hotspot_tumour")
    page.wait_until("location.hash.includes('hide=hotspot_tumour')")
    page.wait_for_render()
    assert page.evaluate(script) != with_areas


def test_ranking_score_precedes_the_flagged_fraction(page, cohort, tmp_path):
    directory = cellflow.open_run(shutil.copytree(cohort / "out", tmp_path / "out")).directory
    description, partitions = directory.read_description(), commit.load_partitions(directory)
    description["totals"].append("screening_score")
    directory.write_json(directory.root / "run.json", description)
    for record in (record for partition in partitions for record in partition.finished):
        record.totals["screening_score"] = {"slide.tif": 0.9, "crop.png": 0.5}.get(record.image, 0)
    flagging = FlaggedClasses(("normal", "tumour"), ("tumour",), "named")
    CohortReport(partitions, flagging, (), True).write(directory)
    assert page.open(directory.report).get_texts("[aria-sort]") == ["Screening score"]
    assert page.get_texts(".name a")[:3] == ["slide.tif", "crop.png", "field.png"]


def test_image_page_is_self_contained(page, cohort, tmp_path):
    page.open(shutil.copy(cohort / "out/report.html", tmp_path))
    page.open_image_page("slide.tif")
    titles = ["Overview", "Classes", "Details", "Scores", "Most suspicious cells", "Typical cells"]
    assert page.get_texts("h2") == [*titles, "Samples at full resolution"]
    page.click(".pin", "1")
    first = read_previews(cohort / "out")["slide.tif"]["suspects"][0][0]
    assert page.get_texts("dialog[open] h2") == [f"Cell {first}"]
    for image in ("broken.tif", "glass.png", "field.png", "crop.png"):
        page.open_image_page(image)
    page.click("#ArrowLeft")
    page.wait_until("document.querySelector('h1').textContent === 'field.png'")


def test_outlines_enclose_the_cells_labels(page, cohort):
    page.open(cohort / "out/report.html")
    traced = page.evaluate("""loadPreviews(data.images.indexOf("crop.png")).then(({ cells }) => {
        const context = h("canvas").getContext("2d");
        const paths = cells.map((c) => c.masks[0].traceOutline(c.row));
        const at = (x, y) => 1 + paths.findIndex((path) => context.isPointInPath(path, x, y));
        return range(200).map((y) => range(200).map((x) => at(x + 0.5, y + 0.5)));
    })""")
    labels = cellflow.open_run(cohort / "out").labels("crop.png").compute()
    assert (np.array(traced) != labels).sum() < 0.01 * np.count_nonzero(labels)


def test_names_and_values_stay_text(page, tmp_path):
    names = [*(f"{name}.png" for name in HOSTILE), f"{CLOSING}.png"]
    with (tmp_path / "m.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["image", CLOSING], *([name, name] for name in names)])
    for name in names:
        write_image(tmp_path / name, draw_two_class_field(100, 100)[0])
    model = train_two_class_model(tmp_path / "training", (CLOSING, HOSTILE[1]))
    run = cellflow.run(tmp_path / "m.csv", tmp_path / "<b>out", model=model, mpp=0.5)
    page.open(run.directory.report)
    assert (
        sorted(page.get_texts(".name a"))
        == sorted(page.get_texts("td:last-child"))
        == sorted(names)
    )
    assert page.get_texts("th")[-1] == CLOSING and page.get_texts("h1") == ["<b>out"]
    for name in names:
        page.open_image_page(name)
        assert {CLOSING, HOSTILE[1], name} <= set(page.get_texts("td"))
        assert page.get_texts(".cell") and not page.get_texts("main script, main img")
    assert "\n'=SUM(1).png," in run.directory.images_csv.read_text()


def test_report_without_model_or_inputs(page, tmp_path):
    images = write_archive(tmp_path / "in", crop_count=1)
    run = cellflow.run(images, tmp_path / "out", tile_size=256, **REPORT_PIPELINE)
    for _ in ("with pixels", "with outlines alone"):
        page.open(run.directory.report).open_image_page("slide0.tif")
        assert {"Overview", "Largest nuclei"} <= set(page.get_texts("h2"))
        page.open_image_page("crop000.png")
        shutil.rmtree(images, ignore_errors=True)
        shutil.rmtree(run.directory.previews_directory)
        cellflow.write_report(run.directory.root)
    assert "Previews are missing: No such file" in page.get_texts(".notice")[0]


def test_large_cohort_is_paginated(page, cohort, tmp_path):
    directory = cellflow.open_run(shutil.copytree(cohort / "out", tmp_path / "out")).directory
    [real] = [
        partition for partition in commit.load_partitions(directory) if not partition.is_batch
    ]
    partitions = [real]
    for index in range(1, 10_000):
        record = copy.copy(real.images[0])
        record.image, record.row_count = f"S{index}.svs", 10_000
        record.totals = {"count_normal": 10_000 - index, "count_tumour": index}
        name = compute_base_name([record.image], is_batch=False)
        partitions.append(Partition(name, False, real.schema, [record]))
    flagging = FlaggedClasses(("normal", "tumour"), ("tumour",), "named")
    CohortReport(partitions, flagging, record.stage_fingerprints, True).write(directory)
    assert directory.report.stat().st_size < 3e6
    page.open(directory.report).wait_for_render()
    assert page.get_texts(".name a") == [f"S{9999 - index}.svs" for index in range(50)]
    assert len(page.requests) < 50
    page.evaluate("document.getElementById('last-page').focus(); document.activeElement.click()")
    assert page.get_texts(".name a")[-1] == "S1.svs" and page.get_texts(":focus") == ["Last"]
    page.evaluate("location.hash = 'image=S5000.svs'")
    page.wait_for("#back")
    page.click("#back")
    page.wait_until("document.activeElement.textContent === 'S5000.svs'")
    assert 0 < page.evaluate("document.activeElement.getBoundingClientRect().top") < 900
    assert page.evaluate("location.hash") == "#page=100"
    page.evaluate("searchInput.value = 'SLIDE'; searchInput.dispatchEvent(new Event('input'))")
    page.click(".name a")
    page.wait_for(".samples canvas")
    assert any(url.endswith(f"report_files/{real.name}.js") for url in page.requests)


def test_evaluation_shows_mislabelled_cells_as_worst_errors(page, tmp_path):
    mislabelled = {(0, 9), (2, 16)}
    points = write_point_labels(tmp_path, ("normal", CLOSING), mislabelled)
    options = {"classifier": "elm,svm", "mpp": 0.5, "folds": 3, "work": tmp_path / "work"}
    result = cellflow.evaluate(points, report=tmp_path / "a.html", **options, **REPORT_PIPELINE)
    report = read_report_data(tmp_path / "a.html")
    rows = [error["row"] for error in report["errors"]["elm"][:2]]
    locations = sorted(
        (p["image"], p["y"], p["x"]) for p in report["thumbnails"] if p["row"] in rows
    )
    for (image, *position), (seed, index) in zip(locations, sorted(mislabelled), strict=True):
        assert image == f"{seed}.png"
        assert position == pytest.approx(draw_two_class_field(300, 300, seed=seed)[1][index], abs=1)
    page.open(tmp_path / "a.html")
    for each in result["classifiers"]:
        page.click(".chip", each["name"])
        assert page.get_texts(".matrix td") == [str(n) for row in each["confusion"] for n in row]
        assert CLOSING in page.get_texts(".matrix th") and len(page.get_texts("svg")) == 2
    assert len(page.get_texts("#counts tbody tr")) == 4
    page.click(".cell")
    assert page.get_texts("dialog[open] canvas")


def test_table_evaluation_lists_errors_and_replaces_only_a_report(page, tmp_path):
    rows = [f"{i % 7},{i},{'ab'[(i > 30) ^ (i == 4)]}" for i in range(60)]
    (tmp_path / "t.csv").write_text("\n".join(["u,v,class", *rows]))
    for _ in range(2):
        cellflow.evaluate(tmp_path / "t.csv", classifier="elm", report=tmp_path / "a.html")
    assert "Labelled row 5" in page.open(tmp_path / "a.html").get_texts("td")
    rows = [f"{i % 7},{i},{'ab'[i * i % 11 > 4]}" for i in range(400)]
    (tmp_path / "t.csv").write_text("\n".join(["u,v,class", *rows]))
    result = cellflow.evaluate(tmp_path / "t.csv", classifier="elm", report=tmp_path / "a.html")
    error_count = 400 - np.trace(result["classifiers"][0]["confusion"])
    assert f"the 36 of {error_count} " in page.open(tmp_path / "a.html").get_texts("main")[0]
    with pytest.raises(cellflow.CellflowError, match="choose another name"):
        cellflow.evaluate(tmp_path / "t.csv", report=tmp_path / "t.csv")


def test_large_image_with_few_cells_is_rendered(page, tmp_path):
    image = write_image(tmp_path / "few.tif", draw_nuclei(700, 900, spacing=200), mpp=0.5)
    page.open(cellflow.run(image, tmp_path / "out").directory.report)
    page.open_image_page("few.tif")
    page.wait_for("section.card canvas")
    assert "Overview" in page.get_texts("h2")


def test_values_that_no_image_has_are_left_out(page, cohort, tmp_path):
    options = {"segmenter": "watershed", "features": "dab"}  # H&E has no DAB score
    run = cellflow.run(cohort / "in/crop.png", tmp_path, **options)
    page.open(run.directory.report)
    assert page.evaluate("[data.values.length, valueGetters.length]") == [2, 0]
    assert page.evaluate("listQcFlags(0)") == ["no DAB"] == run.images["qc_flags"].tolist()
    assert "DAB is not measured, because it has a pink stain" in run.images["note"].item()


def test_header_names_builtin_model_and_classes_include_added_ones(page, cohort, tmp_path):
    run = cellflow.run(cohort / "in/crop.png", tmp_path, model="tissue-cells", mpp=0.5)
    cell = next(run.cells.itertuples())
    save_edit(run.directory, [Correction(cell.image, cell.x, cell.y, "mitosis")])
    page.open(cellflow.write_report(tmp_path))
    assert page.get_texts("#pipeline") == ["Model tissue-cells"]
    assert page.get_texts("#classes button")[-1] == "mitosis1"
    page.click("#classes button", "mitosis")
    page.open_image_page("crop.png")
    assert page.evaluate("loadPreviews(0).then((p) => p.partition.hasCurrentClasses)")


def test_high_grade_is_red_and_low_grade_orange(page, cohort):
    page.open(cohort / "out/report.html")
    grades = ["low-grade", "high-grade"]
    colours = page.evaluate(f"assignColours({['NILM', *grades]}, {grades})")
    assert colours == ["#0d9f8f", "#f97316", "#dc2645"]
