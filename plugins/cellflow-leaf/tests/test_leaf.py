import cv2
import numpy as np
import pandas as pd
import pytest
from cellflow_leaf.incidence import IncidenceModel
from cellflow_leaf.lesions import Lesions
from cellflow_leaf.segmenter import LeafSegmenter
from cellflow_leaf.surface import LeafSurface

import cellflow
from cellflow.stages import ImageError, Patch
from cellflow.testing import check_stage

GREY, GREEN, BROWN = (160, 150, 165), (80, 125, 70), (110, 80, 55)
SPOTS = {"healthy": (0, 0), "speckled": (9, 4), "blotched": (2, 13)}
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def draw_leaf(kind="speckled", background=GREY, seed=0):
    """Return a photo of a leaf with a shadow, and its class map: 1 is healthy and 2 lesion."""
    rng, (count, radius) = np.random.default_rng(seed), SPOTS[kind]
    class_map = np.zeros((160, 200), np.uint8)
    cv2.ellipse(class_map, (100, 80), (70, int(rng.integers(50, 60))), 0, 0, 360, 1, cv2.FILLED)
    for angle in rng.random() + np.arange(count) * 2 * np.pi / max(count, 1):
        centre = int(100 + 40 * np.cos(angle)), int(80 + 28 * np.sin(angle))
        cv2.circle(class_map, centre, radius, 2, cv2.FILLED)
    image = np.array([background, GREEN, BROWN], np.float32)[class_map]
    image[(np.roll(class_map, 12, axis=1) > 0) & (class_map == 0)] *= 0.4
    return (image + rng.normal(0, 3, image.shape)).clip(0, 255).astype(np.uint8), class_map


def run_segmenter(image):
    return LeafSegmenter().segment(Patch.of(image), {})


def measure_leaf(image, cells=None):
    cells, values = cells or run_segmenter(image), {}
    for stage in Lesions(), LeafSurface():
        row = stage.measure(Patch.of(image), cells, {})[0]
        values |= dict(zip((column.name for column in stage.columns()), row, strict=True))
    return pd.Series(values)


def get_full_mask(cells, region, shape):
    full_mask, (window, mask) = np.zeros(shape, bool), cells.region(region)[0]
    full_mask[window] = mask
    return full_mask


@pytest.mark.parametrize(
    "background", [GREY, (0, 0, 0), (255, 255, 255), (170, 140, 120), (60, 80, 160)]
)
def test_segments_leaf_and_lesions_without_shadow(background):
    image, class_map = draw_leaf("blotched", background)
    leaf, lesion = (
        get_full_mask(run_segmenter(image), name, class_map.shape) for name in ("leaf", "lesion")
    )
    assert leaf[class_map > 0].mean() > 0.9
    assert (class_map[leaf] > 0).mean() > 0.999
    assert (lesion ^ (class_map == 2)).sum() < 0.15 * (class_map == 2).sum()


def test_leaf_filling_the_image():
    assert (
        get_full_mask(run_segmenter(draw_leaf()[0][45:115, 55:145]), "leaf", (70, 90)).mean() > 0.9
    )


def test_background_has_no_leaf_and_greyscale_is_rejected():
    assert not len(run_segmenter(draw_leaf()[0][:20]))
    with pytest.raises(ImageError, match="RGB"):
        run_segmenter(draw_leaf()[0][..., 0])


@pytest.mark.parametrize("zoom", [1, 6])
def test_lesions_are_counted_at_any_resolution(zoom):
    image, class_map = draw_leaf()
    values = measure_leaf(cv2.resize(image, None, fx=zoom, fy=zoom))
    assert values["lesion_count"] == 9
    assert values["lesion_share"] == pytest.approx(
        (class_map == 2).sum() / (class_map > 0).sum(), rel=0.3
    )
    assert values.notna().all()


def test_healthy_leaf_has_no_lesions():
    values = measure_leaf(draw_leaf("healthy")[0])
    assert values["lesion_share"] == values["lesion_count"] == 0
    assert np.isnan(values["lesion_colour_a_mean"])


@pytest.mark.parametrize("zoom", [1, 3])
def test_background_pixels_do_not_affect_features(zoom):
    image = cv2.resize(draw_leaf()[0], None, fx=zoom, fy=zoom)
    cells, noise = (
        run_segmenter(image),
        np.random.default_rng(0).integers(0, 256, image.shape, np.uint8),
    )
    repainted = np.where(get_full_mask(cells, "leaf", image.shape[:2])[..., None], image, noise)
    pd.testing.assert_series_equal(
        measure_leaf(repainted, cells), measure_leaf(image), check_exact=True
    )


def test_delegate_versions_match_own_version():
    assert {other.version for s in (Lesions(), LeafSurface()) for other in s.get_delegates()} == {1}


@pytest.fixture(scope="module")
def weather(tmp_path_factory):
    """A table in which the incidence peaks at 20 degrees."""
    rng, path = np.random.default_rng(0), tmp_path_factory.mktemp("weather") / "weather.csv"
    degrees = rng.uniform(5, 35, 200)
    blotched = rng.random(200) < 0.9 * np.exp(-(((degrees - 20) / 5) ** 2))
    pd.DataFrame({"Degrees": degrees, "blotched": blotched, "farm": "a"}).to_csv(path, index=False)
    return str(path)


def fit_weighted(weather, **parameters):
    """Fit `weather-weighted` on constant image features."""
    options = {"weather": weather, "covariates": ["degrees"], "learner": "elm", "random_state": 0}
    model = cellflow.make_classifier("weather-weighted", **options | parameters)
    return model.fit(np.zeros((20, 2)), ["blotched", "healthy"] * 10)


def test_weather_shifts_equal_probabilities(weather):
    rows = np.array([[0, 20], [0, 8], [0, 33], [0, 900], [0, np.nan]])
    mild, cold, hot, absurd, unknown = fit_weighted(weather).predict_proba(rows)[:, 0]
    assert mild > 0.7 > 0.4 > max(cold, hot, absurd)
    assert unknown == pytest.approx(0.5, abs=0.01)


def test_uninformative_weather_has_odds_ratio_near_one():
    rng = np.random.default_rng(0)
    sites, diseased = rng.random((100, 3)).repeat(4, axis=0), (rng.random(100) < 0.3).repeat(4)
    factors = (
        IncidenceModel(random_state=0)
        .fit(sites, diseased * 1.0)
        .predict_odds_ratio(rng.random((99, 3)))
    )
    assert np.abs(np.log(factors)).mean() < 0.2


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"weather": "missing.csv"}, "cannot read /.*missing.csv"),
        ({"weather": None}, "set both"),
        ({"covariates": ["rain"]}, "no column 'rain'"),
        ({"covariates": ["farm"]}, "must hold numbers"),
        ({"incidence": {"rust": "blotched"}}, "blotched, healthy"),
        ({"incidence": {"blotched": "degrees"}}, "0 or 1"),
        ({"strength": -1}, "strength"),
    ],
)
def test_invalid_weather_parameters_are_reported(weather, parameters, message):
    with pytest.raises(ValueError, match=message):
        fit_weighted(**{"weather": weather} | parameters)


@pytest.mark.slow
def test_contract_with_weather(weather):
    parameters = {"weather": weather, "covariates": ["degrees"], "learner": "elm"}
    parameters["incidence"] = {"a": "blotched"}
    check_stage("weather-weighted", parameters=parameters, skip=["speed"])


@pytest.mark.slow
def test_train_and_run_with_weather(tmp_path, weather):
    rows = []
    for seed, kind in enumerate([*SPOTS] * 8):
        cv2.imwrite(str(tmp_path / f"{seed}.png"), draw_leaf(kind, seed=seed)[0][..., ::-1])
        rows.append(
            {"image": f"{seed}.png", "class": kind, "degrees": 20 if kind == "blotched" else 9}
        )
    table = pd.DataFrame(rows)
    table[:18].to_csv(tmp_path / "labelled.csv", index=False)
    table[18:].drop(columns="class").to_csv(tmp_path / "new.csv", index=False)
    settings = [f"weather-weighted.weather={weather}", "weather-weighted.covariates=degrees"]
    options = {"classifier": "weather-weighted", "settings": settings, "folds": 0, "workers": 1}
    cellflow.train(tmp_path / "labelled.csv", tmp_path / "leaf.model", pipeline="leaf", **options)
    cellflow.run(tmp_path / "new.csv", tmp_path / "out", model=tmp_path / "leaf.model", workers=1)
    results = cellflow.open_run(tmp_path / "out")
    assert results.cells.sort_values("image")["class"].tolist() == table["class"][18:].tolist()
    assert (results.images["lesion_share"] > 0).tolist() == [False, True, True] * 2
