"""The results of a study that ran without Ray, as a DataFrame and as a ResultGrid."""

import pytest

import raystereo
from raystereo.errors import SettingsError
from tests.support.studies import ROOT, TINY, copy_study, read_study_table


@pytest.fixture(scope="module")
def grid_study(study, tmp_path_factory):
    """Has a trial that is done and one that diverged."""
    directory = copy_study(study, tmp_path_factory.mktemp("grid"))
    overrides = ["space.scenes=3", "space.light=polarized", "space.grid={stage2.learning_rate: [0.006, 1.0e+30]}"]
    raystereo.train("smoke", [*TINY, *overrides], directory)
    return directory


def test_dataframe_has_the_rows_of_the_table(study):
    assert raystereo.get_dataframe(study)["all_epe"].tolist() == [row["all_epe"] for row in read_study_table(study)]
    assert len(raystereo.get_dataframe(study, "scores")) == len(read_study_table(study, "scores"))
    with pytest.raises(SettingsError, match="Did you mean 'scores'"):
        raystereo.get_dataframe(study, "score")


def test_best_result_has_the_checkpoint_and_the_curve_of_the_best_row(study):
    best_row = min(read_study_table(study), key=lambda row: row["validation_epe"])
    result = raystereo.get_result_grid(study).get_best_result()
    assert result.config == {axis: best_row[axis] for axis in ("path", "injection", "light", "scenes", "seed")}
    assert result.metrics["all_epe"] == best_row["all_epe"]
    assert raystereo.load(result.checkpoint.path).model.card.lineage[-1]["address"] in best_row["checkpoint"]
    assert result.metrics_dataframe.dropna(subset="loss")["training_iteration"].tolist() == [2, 4]


def test_result_grid_has_the_varied_setting_and_the_error(grid_study):
    grid = raystereo.get_result_grid(grid_study)
    assert (grid.num_terminated, grid.num_errors) == (1, 1) and "diverged" in str(grid.errors[0])
    assert grid.get_dataframe()["config/stage2.learning_rate"].tolist() == [0.006, 1e30]
    assert grid.get_best_result("glass_epe", "max").config["stage2.learning_rate"] == 0.006


@pytest.mark.parametrize("version", ["version1", "version2"])
def test_result_grid_opens_a_study_of_an_earlier_release(version):
    study = ROOT / "tests" / "stored" / version / "study"
    (row,) = read_study_table(study)
    assert raystereo.get_result_grid(study).get_best_result().metrics["all_epe"] == row["all_epe"]
