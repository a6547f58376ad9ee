import numpy as np
import pytest
from pytest import approx

from raystereo.data.layouts import open_dataset
from raystereo.data.pairs import list_pairs
from raystereo.data.sources import build_dataset_block
from raystereo.errors import DataError
from raystereo.scene import POLARIZED
from tests.support.layouts import DISPARITY_PX, make_capture, write_files

CANONICAL_CSV = "left,right,disparity\nl/é 1.png,r/1.png,d/1.pfm\nl/2.png,r/2.png,d/2.pfm\n"


@pytest.fixture
def open_file_list(tmp_path):
    write_files(
        tmp_path,
        {"l/é 1.png": make_capture(1).left, "r/1.png": make_capture(1).right, "d/1.pfm": make_capture(1).disparity},
    )
    write_files(
        tmp_path,
        {"l/2.png": make_capture(2).left, "r/2.png": make_capture(2).right, "d/2.pfm": make_capture(2).disparity},
    )
    return lambda content, **extra_files: open_dataset(
        write_files(tmp_path, {"list.csv": content} | extra_files) / "list.csv"
    )


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff" + CANONICAL_CSV.replace("\n", "\r\n"),
        "sep=;\n" + CANONICAL_CSV.replace(",", ";"),
        CANONICAL_CSV.replace(",", "\t"),
        CANONICAL_CSV.replace("é", "e\u0301"),
        CANONICAL_CSV.replace(",", " , ").replace("/", "\\"),
        "My captures, 2026,\n,,\n" + CANONICAL_CSV.replace("\n", "\n\n") + ",,\n",
        CANONICAL_CSV.replace("left,right,disparity", '"Left", "RIGHT", "Disparity"'),
        ',left,right,disparity,glass mask,notes\n0,l/2.png,r/2.png,d/2.pfm,N/A,"a, b"\n1,l/é 1.png,r/1.png,d/1.pfm',
        "left,right,disparity,#preview\nl/2.png,r/2.png,d/2.pfm,p.png\n# second day\nl/é 1.png,r/1.png,d/1.pfm",
    ],
)
def test_file_list_accepts_common_csv_variants(open_file_list, content):
    assert open_file_list(content).entries == open_file_list(CANONICAL_CSV).entries
    assert [entry.name for entry in open_file_list(content).entries] == ["l/2", "l/é 1"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CANONICAL_CSV.encode("cp1252"), "not in UTF-8"),
        (CANONICAL_CSV.encode("utf-16"), "not in UTF-8"),
        (CANONICAL_CSV.partition("\n")[2], "no header"),
        ("left,right,disparity\n", "no rows"),
        (CANONICAL_CSV.replace("disparity", "gt"), "unknown column 'gt'"),
        (CANONICAL_CSV.replace("disparity", "disparity,captures"), "Did you mean 'capture'"),
        (CANONICAL_CSV.replace("disparity", "disparity,left"), "two columns named 'left'"),
        (CANONICAL_CSV.replace("r/2", "r/3"), r"line 3: the right file .*3\.png does not exist"),
        (CANONICAL_CSV.replace(",d/2.pfm", ""), "line 3 has 2.png but no disparity or depth file"),
        (CANONICAL_CSV.replace("2.pfm", "2,5.pfm"), "line 3 has more fields"),
        (CANONICAL_CSV + "l/2.png,r/2.png,d/2.pfm", "line 4 repeats the files of .*line 3"),
        (CANONICAL_CSV.replace("ity", "ity,capture").replace("1.pfm", "1.pfm,hall"), "line 3 has no capture"),
        ("left;right;depth;baseline_m\nl/2.png;r/2.png;d/2.pfm;0,065", "line 2: baseline_m is '0,065'.* decimal point"),
        ("left,right,depth,calibration,focal_px\nl/2.png,r/2.png,d/2.pfm,c.txt,9", "line 2 names a calibration and"),
        ("left,right,disparity,rig\nl/2.png,r/2.png,d/2.pfm,dual", "says that the rig is dual"),
    ],
)
def test_file_list_rejects_invalid_csv(open_file_list, content, message):
    with pytest.raises(DataError, match=message):
        open_file_list(content)


def test_row_settings_override_rig_config_and_enter_job_key(open_file_list):
    content = "left_parallel,right_cross,depth,focal_px\nl/2.png,r/2.png,d/2.pfm,{}\nl/2.png,r/1.png,d/2.pfm,\n"
    dataset = open_file_list(content.format(200), **{"rig.json": {"focal_px": 100, "baseline_m": 0.1}})
    assert (dataset.lights, dataset.rig.focal_px) == ((POLARIZED,), None)
    assert {entry.name: np.nanmax(entry.read().disparity) for entry in dataset.entries} == approx(
        {"l/2": 20 / DISPARITY_PX, "l/2 (2)": 10 / DISPARITY_PX}
    )
    assert (
        build_dataset_block(dataset).build_spec()
        != build_dataset_block(open_file_list(content.format(201))).build_spec()
    )


def test_file_list_is_detected_by_header_and_takes_precedence(open_file_list, tmp_path):
    entries = open_file_list(CANONICAL_CSV).entries
    write_files(tmp_path, {"results.csv": "scene,left,epe\n", "x_left.png": make_capture(0).left})
    assert open_dataset(tmp_path).entries == entries
    with pytest.raises(DataError, match=r"lists list\.csv and more\.csv"):
        open_dataset(write_files(tmp_path, {"more.csv": CANONICAL_CSV}))


def test_list_pairs_accepts_unlabelled_list_with_absolute_paths(open_file_list, tmp_path):
    write_files(tmp_path, {"elsewhere/pairs.csv": f"name,left,right\nhall,{tmp_path}/l/2.png,../r/2.png"})
    ((name, pair),) = list_pairs(tmp_path / "elsewhere" / "pairs.csv", None).items()
    assert (name, pair.files["right"].resolve()) == ("hall", tmp_path / "r" / "2.png")
