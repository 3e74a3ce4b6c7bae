import pytest
from support.browser import find_chromium, launch_chromium
from support.viewer import ViewerPage, serve_run

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def browser():
    if not find_chromium():
        pytest.skip("needs Chromium on PATH")
    with launch_chromium() as opened:
        yield ViewerPage(opened)


@pytest.fixture
def page(browser):
    yield browser
    errors = browser.errors
    browser.send_command("Page.navigate", url="about:blank")
    assert not errors


def test_cohort_leads_to_a_slide_and_names_stay_text(page, client):
    page.open_url(client.url)
    page.click(".cohort a", "<img src=x>.png")
    page.wait_for(".leaflet-tile-loaded")
    assert page.get_texts("#subject") == ["<img src=x>.png"]
    assert not page.evaluate("document.querySelector('img[src=x]')")
    assert all(url.startswith((client.origin, "data:", "about:")) for url in page.requests)


def test_url_restores_the_view(page, client, cells):
    cell = cells.query("image == 'slide.tif' and x > 2000 and y > 500").iloc[0]
    page.open_url(client.url, image="slide.tif", view="2000,500,0")
    page.click_point(cell["x"], cell["y"])
    page.wait_for("#cell-class")
    page.click(".measurements a", "nucleus_area_um2")
    page.click("#show-0")
    page.evaluate("void page.map.setView([510, 2020], 1, {animate: false})")
    page.open_url(page.evaluate("location.href"))
    page.wait_for_text("aside", f"cell {cell['cell_id']}")
    assert page.evaluate("[page.map.getZoom(), page.map.getCenter().lng]") == [1, 2020]
    assert page.evaluate("document.querySelector('#colour').value") == "nucleus_area_um2"
    assert not page.evaluate("document.querySelector('#show-0').checked")


def test_click_lasso_keys_undo_and_retrain(page, client, cells):
    def wait_for_counts(expected):
        page.wait_until(f"JSON.stringify(run.label_counts.sort()) === JSON.stringify({expected})")

    image_cells = cells[cells["image"] == "a.png"]
    page.open_url(client.url, image="a.png")
    page.evaluate("document.querySelector('#new-class').value = '<b>new'")
    page.click("form button")
    page.wait_for_text("#label-2", "<b>new")
    page.click_point(*image_cells.iloc[-1][["x", "y"]])
    page.press_key("3")
    wait_for_counts([["<b>new", 1]])
    page.drag_lasso((0, 120), (0, 0), (400, 0), (400, 120))
    count = int((image_cells["y"] < 119.5).sum())
    page.wait_for_text("#selection-count", f"{count} cells")
    page.press_key("0")
    wait_for_counts([["<b>new", 1], ["not a cell", count]])
    page.press_key("z", control=True)
    wait_for_counts([["<b>new", 1]])

    # As from another tab.
    client.label_cells(image_cells[:20], "normal")
    wait_for_counts([["<b>new", 1], ["normal", 20]])
    page.click("#retrain")
    page.wait_until("retraining.scores && getPreviewId()")
    page.click("#save-model")
    page.wait_for_text(".command", "--model")


def test_gallery_labels_cells_and_links_to_them(page, client):
    first = client.call("gallery")["cells"][0]
    page.open_url(client.url, gallery="")
    page.click("#cell-0")
    page.press_key("1")
    page.wait_for_text(".cell", "yours")
    page.click(".cell a")
    page.wait_for_text("#cell-class", "normal")
    assert page.evaluate("page.map.getCenter().lng") == pytest.approx(first["x"], abs=1)


def test_channel_controls_change_the_tiles(page, fluorescence_run):
    with serve_run(fluorescence_run) as client:
        page.open_url(client.url, image="field.ome.tif")
        page.click("#channel-0")
        page.wait_for(".leaflet-tile-loaded[src*='channel=1']")
        assert page.evaluate("readState().getAll('channel').map(text => text[0])") == ["1"]
