import pytest

from raystereo.errors import SettingsError
from raystereo.study.config import list_presets, load_settings, save_settings
from raystereo.trial_key import TrialKey


@pytest.mark.parametrize("name", list_presets())
def test_preset_round_trips_and_trains_on_every_scene(name, tmp_path):
    settings = load_settings(name)
    save_settings(tmp_path / "config.yaml", settings)
    assert load_settings(tmp_path / "config.yaml") == settings
    stage = settings.stage2
    assert stage.steps * stage.batch * (1 - stage.replay) >= max(settings.space.scenes)


def test_presets_define_documented_grids():
    quick_grid = {(key.injection, key.light, key.scenes) for key in load_settings("quick").space.list_trial_keys()}
    modes = [("input", "polarized"), ("refinement", "polarized"), ("aligned", "polarized"), ("aligned", "unpolarized")]
    assert quick_grid == {(*mode, scenes) for mode in modes for scenes in (100, 300, 1000)}
    assert load_settings("cpu").space.scenes == load_settings("gpu").space.scenes == [1000, 3000, 6000]


def test_grid_applies_exclude_and_include_without_duplicates():
    overrides = [
        "space.scenes=[5,5,9]",
        "space.exclude=[{light: unpolarized, scenes: 5}]",
        "space.include=[{injection: input, light: polarized, scenes: 7}, {light: polarized}]",
    ]
    assert [key.name for key in load_settings("smoke", overrides).space.list_trial_keys()] == [
        "aligned-5-seed0",
        "aligned-9-seed0",
        "aligned-unpolarized-9-seed0",
        "input-7-seed0",
    ]


@pytest.mark.parametrize(
    "text",
    [
        "space:\n  scenes: [5]\n  injection: [input]\nstage2:\n  learning_rate: 0.001\n",
        "\ufeff# né\r\nspace:\r\n  scenes: 5\r\n  injection: input\r\nrig:\r\nstage2:\r\n  learning_rate: 1e-3",
        '{"space": {"scenes": ["5"], "injection": ["input"]}, "stage2": {"learning_rate": "0.001"}}',
    ],
)
def test_load_settings_accepts_yaml_variants_and_json(text, tmp_path):
    (tmp_path / "a.yaml").write_bytes(text.encode())
    settings = load_settings(tmp_path / "a.yaml")
    assert (settings.space.list_trial_keys()[0], settings.stage2.learning_rate) == (
        TrialKey("curriculum", "input", "polarized", 5, 0),
        0.001,
    )


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("stage2.learnig_rate=1", "no setting 'stage2.learnig_rate'. Did you mean 'learning_rate'"),
        ("stgae1.steps=1", "Did you mean 'stage1'"),
        ("space.injection=[aligend]", "Did you mean 'aligned'"),
        ("space.light=polarised", "Did you mean 'polarized'"),
        ("space.exclude=[{injection: alined}]", "Did you mean 'aligned'"),
        ("space.include=[{mode: aligned}]", "unknown axis 'mode'"),
        ("space.exclude=[{injection: aligned}]", "leaves no trial"),
        ("space.scenes=[1,000]", "space.scenes has 0"),
        ("space.seed=[]", "space.seed is empty"),
        ("space.scenes=[1,", "not valid"),
        (f"space.seed={list(range(3000))}", "at most 10000"),
        ("stage2.steps=many", "stage2.steps"),
        ("stage2.steps=0", "stage2.steps is 0"),
        ("stage2.steps=", "stage2.steps"),
        ("stage2.learning_rate=0,003", "stage2.learning_rate"),
        ("stage2.learning_rate=.nan", "stage2.learning_rate"),
        ("stage2=3", "must hold"),
        ("stage2.steps", "key=value"),
        ("rig.size=640", "WIDTHxHEIGHT"),
        ("rig.size=9000x9000", "to 4096"),
        ("rig.baseline_m=65", "rig.baseline_m"),
        ("rig.exposure=[0.7,0.3]", "low, high"),
        ("rig.working_distance_m=0.06", "less than half their width"),
        ("model.width=10", "multiple of 4"),
        ("resources.workers=0", "resources.workers"),
        ("stage2.validate_by=glass", "Did you mean 'glass_epe'"),
        ("version=3", "format version 3"),
    ],
)
def test_load_settings_reports_cause_of_invalid_override(override, message):
    with pytest.raises(SettingsError, match=message):
        load_settings("smoke", [override])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"space: {}\nspace: {}", "duplicate key"),
        (b"space:\n\tseed: 1", "line 2"),
        (b"- a", "must hold"),
        (b"", "no settings"),
        (b"# \xe9", "UTF-8"),
    ],
)
def test_load_settings_reports_cause_of_invalid_file(content, message, tmp_path):
    (tmp_path / "a.yaml").write_bytes(content)
    with pytest.raises(SettingsError, match=message):
        load_settings(tmp_path / "a.yaml")


@pytest.mark.parametrize(
    ("text", "expected_metric"),
    [
        ("version: 1", "glass_epe"),
        ("version: 1\nstage2: {validate_by: all_epe}", "all_epe"),
        ("version: 2", "all_epe"),
        ("stage2: {steps: 5}", "all_epe"),
    ],
)
def test_load_settings_defaults_to_glass_epe_only_for_version_1(text, expected_metric, tmp_path):
    (tmp_path / "a.yaml").write_text(text)
    settings = load_settings(tmp_path / "a.yaml")
    assert (settings.version, settings.stage2.validate_by) == (2, expected_metric)


def test_load_settings_suggests_closest_preset():
    with pytest.raises(SettingsError, match="Did you mean 'quick'"):
        load_settings("quik")


@pytest.mark.parametrize("text", ["scenes #2", "2024_01_15", "007", "1e3", "no", "null", "a: b", "[v2]", "*x", "it's"])
def test_text_override_is_literal_and_round_trips(text, tmp_path):
    for value in (text, f'"{text}"'):
        settings = load_settings(None, [f"stage2.data={value}"])
        assert settings.stage2.data == text
    save_settings(tmp_path / "config.yaml", settings)
    assert load_settings(tmp_path / "config.yaml").stage2.data.endswith(text)


@pytest.mark.parametrize("text", ["2024_01_15", "007", "1.10", "no", "12:30"])
def test_text_setting_in_file_is_not_converted(text, tmp_path):
    (tmp_path / "config.yaml").write_text(f"stage2:\n  data: {text}  # a comment\n  steps: 1_000")
    stage2 = load_settings(tmp_path / "config.yaml").stage2
    assert (stage2.data, stage2.steps) == (text, 1000)


def test_null_override_clears_optional_text_setting():
    assert load_settings(None, ["model.factory=a:b", "model.factory=null"]).model.factory is None


def test_laptop_preset_has_controls_three_seeds_and_two_modes():
    keys = load_settings("laptop").space.list_trial_keys()
    curves = {("log_ratio", light, scenes) for light in ("polarized", "unpolarized") for scenes in (1000, 3000, 6000)}
    expected = {(*point, seed) for point in (*curves, ("aligned", "polarized", 3000)) for seed in range(3)}
    assert {(key.injection, key.light, key.scenes, key.seed) for key in keys} == expected
