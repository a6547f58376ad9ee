"""`find_mismatch` on pairs that a single test of texture misjudges."""

import numpy as np
import pytest

from raystereo.data.layouts import open_dataset
from raystereo.data_check.alignment import Mismatch, find_mismatch, measure_views
from raystereo.data_check.downsampling import resize_image
from raystereo.scene import Views
from raystereo.simulator.scenes import render_opaque_scene


@pytest.mark.parametrize("index", [25, 28, 65, 92, 191])  # aliased or repeating textures
def test_find_mismatch_accepts_small_pair_with_few_matching_patches(index):
    assert find_mismatch(measure_views(render_opaque_scene("96x64", "rates", index).views["unpolarized"])) is None


def test_find_mismatch_rejects_unrelated_photographs_with_straight_edges_or_little_texture(real_data):
    entries = {entry.name.rpartition("/")[2]: entry for entry in open_dataset(real_data / "eth3d").entries}
    for names in (("terrains_1l", "electro_1l"), ("forest_1s", "facade_1s")):
        first, second = (entries[name].read().views["unpolarized"] for name in names)
        right = np.atleast_3d(resize_image(second.right, first.left.shape[1::-1]))
        assert find_mismatch(measure_views(Views(first.left, right))) == Mismatch.UNRELATED
