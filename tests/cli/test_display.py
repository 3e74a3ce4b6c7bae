import pytest
from support.images import draw_nuclei, write_archive, write_image
from support.runs import run_cli, wait_until

from cellflow.cli import display
from cellflow.store.status import create_status


def test_failures_are_grouped_by_error():
    status = create_status("failed")
    status["images"]["failed"] = 140
    status["failures"] = [{"image": f"{i}.png", "error": "no pixel size"} for i in range(99)]
    status["failures"].append({"image": "z.svs", "error": "truncated"})
    assert display.format_failures(status) == [
        "  0.png and 98 more: no pixel size",
        "  z.svs: truncated",
        "  and 40 more, in images.csv",
    ]
    assert len(display.format_failures(status, brief=False)) == 101


def test_log_lines_are_written_before_first_status(capsys, monkeypatch):
    monkeypatch.setattr(display, "_MIN_LOG_INTERVAL_S", 0.01)
    with display.show_progress("compiling"):
        assert wait_until(lambda: capsys.readouterr().err).startswith("compiling")


@pytest.mark.slow
def test_status_reports_latest_run_summary(tmp_path):
    images, out = write_archive(tmp_path / "in", crop_count=3, slide_count=0), tmp_path / "out"
    command = ("run", images, "--out", out, "--pipeline", "texture")
    run_cli(*command)
    (images / "crop000.png").unlink()
    write_image(images / "late.png", draw_nuclei(60, 60))
    (images / "empty.png").touch()
    for text in run_cli(*command, exit_code=1), run_cli("status", out):
        assert "processed 1 of them" in text
        assert "until `cellflow prune`" in text
    assert "the rest are complete" in text
    log = run_cli("logs", out)
    assert "finished late.png: 1 cells" in log
    assert "ended as failed: 1 images processed, 1 failed" in log


def test_compiling_is_mentioned_only_before_the_first_result():
    status = create_status("running") | {"phase": "processing", "workers": 1, "fraction": 0.0}
    assert display.COMPILING in display.format_status(status)
    assert "50% done, processing" in display.format_status(status | {"fraction": 0.5})
