import json
import pickle
import re
import shutil
import subprocess
import sys
from dataclasses import replace

import cv2
import numpy as np
import pytest

from raystereo import check
from raystereo.data.encoding import to_srgb
from raystereo.data.layouts import open_dataset
from raystereo.data.layouts.scene_directory import write_scene
from raystereo.data.reader.images import write_image
from raystereo.data_check import REVISION
from raystereo.data_check.check import CheckResult, check_dataset
from raystereo.data_check.issues import Issue
from raystereo.data_check.scene_stats import SceneStats
from raystereo.errors import DataError
from raystereo.simulator.scenes import render_glass_scene, render_opaque_scene
from raystereo.simulator.settings import RigSettings
from tests.data_check.corruptions import CORRUPTIONS, transform_label, transform_views
from tests.support.studies import run_cli


@pytest.fixture(scope="module")
def scenes():
    return [render_opaque_scene("192x128", "fitness", index) for index in range(4)]


def write_and_check(directory, scenes, splits=None):
    for scene in scenes:
        write_scene(directory, scene)
    return check_dataset(open_dataset(directory), splits)


def get_kinds(issues):
    return [issue.kind for issue in issues]


def test_check_passes_rendered_datasets(glass_directory, opaque_directory):
    for directory, count in ((glass_directory, 10), (opaque_directory, 6)):
        result = check(directory)
        assert not result.faults and len(result.scenes) == sum(result.splits.values()) == count
        assert pickle.loads(pickle.dumps(result)) == result and result.raise_on_faults() is None


@pytest.mark.parametrize("name", ["middlebury", "polarized", "kitti2015", "sceneflow"])
def test_check_passes_real_datasets(real_data, name):
    result = check(real_data / name)
    assert not result.faults and {scene.verdict for scene in result.scenes} == {"fits"}


def test_fault_lists_only_affected_files(scenes, tmp_path):
    doubled, unlabelled = (
        CORRUPTIONS["labels ×2"][0](scenes[0]),
        transform_label(scenes[1], lambda label: label * np.nan),
    )
    result = write_and_check(tmp_path, [doubled, unlabelled, *scenes[2:]])
    assert {fault.kind: fault.scenes for fault in result.faults} == {"unreadable": (1,), "label_scale": (0,)}
    with pytest.raises(DataError, match=r"(?s)00001_disparity.exr has no valid pixel.*00000_disparity.exr \([12]"):
        result.raise_on_faults()


def test_nearer_label_without_mask_is_note_unless_widespread(scenes, tmp_path):
    polarized = [replace(scene, views={"polarized": scene.views["unpolarized"]}) for scene in scenes]
    nearer = [CORRUPTIONS["labels ×2"][0](scene) for scene in polarized]
    assert "label_scale" in get_kinds(write_and_check(tmp_path, nearer[:1] + polarized[1:]).notes)
    assert get_kinds(write_and_check(tmp_path, nearer).faults) == ["label_scale"]


def test_check_detects_resized_reexposed_and_reencoded_duplicate(scenes, tmp_path):
    views = scenes[0].views["unpolarized"]
    for role, view in zip(("left", "right"), views, strict=False):
        write_image(
            tmp_path / f"z_{role}.jpg", to_srgb(0.6 * cv2.resize(view, (144, 96), interpolation=cv2.INTER_AREA))
        )
    write_image(tmp_path / "z_disparity.pfm", 0.75 * cv2.resize(scenes[0].disparity, (144, 96)))
    (fault,) = write_and_check(tmp_path, scenes, {"training": [0, 1, 2], "test": [3, 4]}).faults
    assert fault.files == ("scene_00000_left.exr (training) and z_left.jpg (test)",)
    same_split = check_dataset(open_dataset(tmp_path), {"training": [0, 1, 4], "test": [2, 3]})
    assert not same_split.faults and "repeats" in get_kinds(same_split.notes)


def test_same_view_with_different_label_is_not_duplicate(scenes, tmp_path):
    pane = np.zeros(scenes[0].disparity.shape, bool)
    pane[40:70, 60:110] = True
    other = replace(scenes[0], name="z", glass=pane, disparity=scenes[0].disparity * (1 + pane))
    result = write_and_check(tmp_path, [scenes[0], other], {"training": [0], "test": [1]})
    assert not result.faults and "similar" in get_kinds(result.notes)


@pytest.mark.parametrize(
    ("rig", "transform", "expected_note"),
    [
        ({}, None, None),
        ({"polarization": False}, None, "glass_cue"),
        ({"gain_mismatch": [0.2]}, None, "right_gain"),
        ({"exposure": [4.0]}, None, "saturated"),
        ({}, lambda scene: replace(scene, glass=None), "no_mask"),
        ({"objects": ["bottle", "cup"]}, lambda scene: replace(scene, glass=scene.glass & False), "glass"),
        ({}, lambda scene: replace(scene, disparity=scene.see_through), "glass_agreement"),
        ({}, lambda scene: transform_views(scene, lambda left, right: (0 * left, 0 * right)), "uncertain"),
    ],
)
def test_check_reports_quality_note(rig, transform, expected_note, tmp_path):
    rendered = [render_glass_scene(RigSettings(**rig), "notes", index) for index in range(6)]
    result = write_and_check(tmp_path, map(transform, rendered) if transform else rendered)
    assert not result.faults and (expected_note in get_kinds(result.notes) if expected_note else not result.notes)


def test_check_command_writes_escaped_html_and_json(scenes, glass_directory, tmp_path):
    swapped = replace(CORRUPTIONS["views swapped"][0](scenes[0]), name="<b>é [red]")
    write_and_check(tmp_path / "data", [swapped, *scenes[1:]])
    (tmp_path / "data" / "scene_00001_left.exr").write_bytes(b"truncated")
    process = run_cli("check", tmp_path / "data", "--out", tmp_path / "out")
    assert process.returncode == 2 and "<b>é [red]_left.exr, <b>é [red]_right.exr" in process.stdout
    page = (tmp_path / "out" / "check.html").read_text()
    assert "&lt;b&gt;é [red]_left.exr" in page and "<b>" not in page and "overlay after correction" in page
    assert {source[:15] for source in re.findall(r'src="([^"]*)', page)} == {"data:image/jpeg"}

    process = run_cli(
        "check", shutil.copytree(glass_directory, tmp_path / "valid"), "--json", "--out", tmp_path / "out"
    )
    assert process.returncode == 0 and json.loads(process.stdout)["fit"]
    assert json.loads(process.stdout) == json.loads((tmp_path / "out" / "check.json").read_text())


def test_check_json_keeps_its_keys_and_their_order():
    stats = SceneStats("a", "error", "swapped", ("left", "right"), 2.0, True, *range(12))
    issue = Issue("swapped", True, "text", (0,), ("a_left.png",))
    expected = {
        "revision": REVISION,
        "fit": False,
        "source": "data",
        "rig": "dual",
        "splits": {"test": 1},
        "findings": [{"kind": "swapped", "is_fault": True, "text": "text", "scenes": [0], "files": ["a_left.png"]}],
        "scenes": [
            {
                "name": "a",
                "error": "error",
                "verdict": "swapped",
                "roles": ["left", "right"],
                "amount": 2.0,
                "could_be_glass": True,
                "width": 0,
                "labelled": 1,
                "agreement": 2,
                "glass_agreement": 3,
                "rows_off_px": 4,
                "saturated": 5,
                "glass_saturated": 6,
                "right_gain": 7,
                "glass": 8,
                "glass_cue": 9,
                "other_cue": 10,
                "glass_cue_mean": 11,
            }
        ],
    }
    assert json.dumps(CheckResult("data", "dual", {"test": 1}, [issue], [stats]).as_dict()) == json.dumps(expected)


def test_check_does_not_import_torch():
    code = "import sys, raystereo.data_check.check, raystereo.report.check_page; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
