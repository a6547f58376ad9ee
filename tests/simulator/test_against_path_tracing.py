import pytest
from pytest import approx

from tests.support.agreement import COMPARISON_PRIMITIVES, compute_region_means
from tests.support.cue import measure_default_contrast, measure_reference_cue, measure_simulated_cue


@pytest.mark.parametrize("name", COMPARISON_PRIMITIVES)
def test_renderer_region_means_match_mitsuba(name):
    for means in compute_region_means(COMPARISON_PRIMITIVES[name]).values():
        assert means[:2] == approx(means[2:], rel=0.03)


def test_default_rooms_have_realistic_cue_and_false_cues():
    """Lei et al. measured a contrast over 0.05 on 52% of the pixels of a real pane."""
    contrast = measure_default_contrast(100)
    assert 0.25 < contrast["glass"][1] < 0.6
    assert 0.05 < contrast["other"][1] < contrast["glass"][1]


def test_simulated_pane_cue_matches_path_traced_rooms(real_data):
    ratios, background_ratio, high_contrast_fraction = measure_simulated_cue(200)
    reference_ratios, reference_background_ratio, reference_high_contrast_fraction = measure_reference_cue(
        real_data / "polarized"
    )
    assert ratios == approx(reference_ratios, rel=0.2)
    assert background_ratio == approx(reference_background_ratio, abs=0.01)
    assert reference_high_contrast_fraction / 2 < high_contrast_fraction <= reference_high_contrast_fraction
