import json
import zipfile

import pytest
from support.runs import train_model

from cellflow import CellflowError
from cellflow.pipeline.config import Pipeline
from cellflow.pipeline.documents import list_presets
from cellflow.pipeline.model import Model
from cellflow.pipeline.resolved import ResolvedPipeline
from cellflow.pipeline.selection import choose_pipeline


@pytest.mark.parametrize("name", list_presets())
def test_preset_round_trips_through_description(name):
    pipeline = choose_pipeline(name)
    restored = Pipeline.restore(json.loads(json.dumps(pipeline.describe())))
    assert ResolvedPipeline(restored).fingerprints == ResolvedPipeline(pipeline).fingerprints


def test_file_extends_base_preset(tmp_path):
    path = tmp_path / "mine.toml"
    text = 'Base = "Histology"\r\nfeatures = "shape, intensity"\r\n[Net]\r\nexpand_um = 3'
    path.write_text(text, "utf-8-sig")
    pipeline = choose_pipeline(path, settings=["intensity.channels=eosin,grey"])
    assert pipeline.working_mpp == 0.5
    assert pipeline.extractors[1].stage.channels == ("eosin", "grey")
    assert pipeline.extractors[0].stage.regions == ("nucleus", "cell", "cytoplasm")


def test_table_of_unselected_segmenter_is_an_error(tmp_path):
    path = tmp_path / "mine.toml"
    path.write_text('base = "histology"\n[watershed]\nexpand_um = 2\n')
    with pytest.raises(CellflowError, match="--segmenter"):
        choose_pipeline(path)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"settings": ["net.expand=3"]}, "did you mean 'expand_"),
        ({"settings": ["net.expand_um=wide"]}, "expand_um = 'wide'"),
        ({"settings": ["gabor.scales=3"]}, "the stages are"),
        ({"settings": ["watershed.expand_um=3"]}, "add --segmenter watershed"),
        ({"settings": ["expand_um=3"]}, "must name its stage"),
        ({"settings": ["shape.regions=cytoplasm"]}, "needs the region 'cytoplasm'"),
        ({"features": "shap"}, "did you mean 'shape'"),
    ],
)
def test_invalid_override_error_names_cause(overrides, message):
    with pytest.raises(CellflowError, match=message):
        choose_pipeline("histology", **overrides)


def test_fingerprint_covers_only_upstream_stages():
    def compare_fingerprints(setting):
        first, second = (
            ResolvedPipeline.choose("histology", None, settings=s) for s in ([], [setting])
        )
        return [a != b for a, b in zip(first.fingerprints, second.fingerprints, strict=True)]

    assert compare_fingerprints("intensity.channels=eosin") == [False, False, True, False]
    assert compare_fingerprints("pipeline.working_mpp=0.25") == [True] * 4


def rewrite_model(model, path, change):
    with zipfile.ZipFile(model) as source, zipfile.ZipFile(path, "w") as target:
        description = json.loads(source.read("model.json"))
        change(description)
        target.writestr("model.json", json.dumps(description))
        target.writestr("classifier.bin", source.read("classifier.bin"))
    return path


@pytest.mark.slow
def test_model_pins_stage_versions_and_parameters(tmp_path):
    model = train_model(tmp_path / "a.model", ("shape", "haralick"))
    other = tmp_path / "b.model"
    rewrite_model(model, other, lambda d: d["pipeline"]["segmenter"].update(version=0))
    with pytest.raises(CellflowError, match="version 0 of the segmenter"):
        ResolvedPipeline.choose(None, other)
    with pytest.raises(CellflowError, match="newer cellflow"):
        Model.load(rewrite_model(model, other, lambda d: d.update(format_version=99)))
    with pytest.raises(CellflowError, match="does not measure"):
        ResolvedPipeline.choose(None, model, features="shape")
    with pytest.raises(CellflowError, match="other settings for haralick"):
        ResolvedPipeline.choose(None, model, settings=["haralick.levels=4"])
    other.write_bytes(model.read_bytes()[:500])
    with pytest.raises(CellflowError, match="not a cellflow model"):
        Model.load(other)
