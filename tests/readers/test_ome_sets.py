import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.formats import write_ome_set

from cellflow.errors import CellflowError
from cellflow.readers.discovery import list_input
from cellflow.readers.opening import list_scenes
from cellflow.readers.paths import format_signature
from cellflow.readers.signatures import compute_signature
from cellflow.stages import ImageError


@pytest.fixture
def stack(fluorescence_image):
    return np.random.default_rng(0).integers(0, 40, (2, 2, 3, 1, 1), np.uint16) + fluorescence_image


def list_names(path):
    return [file.name for file in list_input(path).files]


@pytest.mark.parametrize("companion", [False, True])
def test_channels_in_several_files_are_one_image(tmp_path, stack, read_image, companion):
    files = write_ome_set(tmp_path, stack, companion=companion, stem="R&D")
    assert list_names(tmp_path) == [files[0].name, files[2].name]
    for index, file in enumerate(files):
        assert list_names(file) == [files[index // 2 * 2].name]
        [info] = list_scenes(file)
        assert (info.channels, info.mpp) == (("DAPI", "FITC"), 0.5)
        assert "joined from 2 files" in info.note
        assert_array_equal(read_image(file), stack[index // 2].max(axis=1).transpose(1, 2, 0))


def test_signature_covers_only_member_files(tmp_path, stack):
    files = write_ome_set(tmp_path, stack)
    before = [compute_signature(str(files[index])) for index in (0, 2)]
    files[1].write_bytes(files[1].read_bytes() + bytes(2))
    assert (
        compute_signature(str(files[0])) == before[0],
        compute_signature(str(files[2])) == before[1],
    ) == (False, True)


def test_standalone_file_keeps_name_and_signature(tmp_path, stack):
    files = write_ome_set(tmp_path, stack[:, :1])
    assert list_names(tmp_path) == [file.name for file in files]
    assert compute_signature(str(files[1])) == format_signature(files[1].stat())


def test_missing_member_is_noted_and_changes_signature(tmp_path, stack):
    first, second = write_ome_set(tmp_path, stack[:1])
    second.rename(tmp_path / "aside")
    before, [info] = compute_signature(str(first)), list_scenes(first)
    assert (info.channels, second.name in info.note) == (("DAPI",), True)
    (tmp_path / "aside").rename(second)
    assert compute_signature(str(first)) != before
    first.unlink()
    assert (list_names(tmp_path), list_scenes(second)[0].channels) == ([second.name], ("FITC",))


def test_file_of_another_set_is_refused(tmp_path, stack):
    first, second = write_ome_set(tmp_path, stack[:1])
    write_ome_set(tmp_path / "other", stack[:1], stem="b")[1].replace(second)
    with pytest.raises(ImageError, match="another set"):
        list_scenes(first)


def test_manifest_lists_a_set_once(tmp_path, stack):
    first, second = (file.name for file in write_ome_set(tmp_path, stack[:1]))
    (tmp_path / "m.csv").write_text(f"image,site\n{first},A\n{second},A\n")
    assert list_names(tmp_path / "m.csv") == [first]
    (tmp_path / "m.csv").write_text(f"image,site\n{first},A\n{second},B\n")
    with pytest.raises(CellflowError, match=r"line 3.*also on line 2"):
        list_names(tmp_path / "m.csv")
