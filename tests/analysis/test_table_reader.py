import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from raystereo.analysis.table_reader import read_table
from raystereo.errors import DataError
from raystereo.trial_key import TrialKey

VALID_CSV = "injection,light,scenes,seed,glass_epe\naligned,polarized,1000,0,1.25\naligned,unpolarized,1000,0,2.125\n"
EXPECTED_ERRORS = {
    TrialKey("curriculum", "aligned", light, 1000, 0): error
    for light, error in (("polarized", 1.25), ("unpolarized", 2.125))
}
SEMICOLON_CSV = VALID_CSV.replace(",", ";").replace(".", ",")


def read_csv_content(tmp_path, text):
    (tmp_path / "t.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_table(tmp_path / "t.csv")


def get_glass_errors(trials):
    return {trial_key: row["glass_epe"] for trial_key, row in trials.runs.items()}


@pytest.mark.parametrize(
    "text",
    [
        VALID_CSV,
        SEMICOLON_CSV,
        SEMICOLON_CSV.replace("1000", "1.000"),
        SEMICOLON_CSV.replace("1000", "1\u202f000"),
        VALID_CSV.replace("1000", '"1,000"'),
        VALID_CSV.replace("1000,0", "1000.0,0.0"),
        VALID_CSV.replace("1.25", '"1,25"').replace("2.125", '"2,125"'),
        VALID_CSV.replace(",", "\t"),
        VALID_CSV.replace(",", " , "),
        VALID_CSV.upper().replace("_", " "),
        VALID_CSV.replace("polarized", "polarised"),
        VALID_CSV.replace("a", "\uff41", 2).replace("gl\uff41ss", "glass"),
        "\ufeffsep=;\r\nMy results\r\n\r\n" + SEMICOLON_CSV.replace("\n", ";;\r\n;;;;;;\r\n"),
        "".join(f"{index or ''},{line}\n" for index, line in enumerate(VALID_CSV.splitlines())),
        VALID_CSV + VALID_CSV.splitlines()[0],
        VALID_CSV + "#a comment, with a comma\n# aligned,polarized,1000,1,9.0\n",
    ],
)
def test_read_table_accepts_spreadsheet_dialects(tmp_path, text):
    assert get_glass_errors(read_csv_content(tmp_path, text)) == EXPECTED_ERRORS


def test_read_table_accepts_parquet(tmp_path):
    rows = [trial_key._asdict() | {"Glass EPE": error} for trial_key, error in EXPECTED_ERRORS.items()]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "t.parquet")
    assert get_glass_errors(read_table(tmp_path / "t.parquet")) == EXPECTED_ERRORS


def test_read_table_keeps_mode_that_starts_with_comment_mark(tmp_path):
    trials = read_csv_content(tmp_path, VALID_CSV.replace("aligned", "#1 fused"))
    assert [trial_key.injection for trial_key in trials.runs] == ["#1 fused"] * 2


@pytest.mark.parametrize("metric", ["all_epe", "other_epe", "glass_d1"])
def test_read_table_needs_only_one_error_column(tmp_path, metric):
    trials = read_csv_content(tmp_path, VALID_CSV.replace("glass_epe", metric))
    assert (trials.metric, len(trials.runs)) == (metric, 2)


def test_read_table_reads_stage1_error(tmp_path):
    text = VALID_CSV.replace("epe\n", "epe,stage1_glass_epe\n").replace("1.25\n", "1.25,5.5\n")
    assert read_csv_content(tmp_path, text).get_stage1_error("glass_epe") == 5.5


def test_read_table_lists_failed_and_missing_trials(tmp_path):
    trials = read_csv_content(tmp_path, VALID_CSV + "aligned,polarized,1000,1,NaN\n")
    assert {trial_key.name: reason for trial_key, reason in trials.excluded.items()} == {
        "aligned-1000-seed1": "failed",
        "aligned-unpolarized-1000-seed1": "missing",
    }


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("", "is empty"),
        (VALID_CSV.splitlines()[0], "0 rows"),
        (VALID_CSV.replace("seed", "run"), "no column seed"),
        (VALID_CSV.replace("seed,", "seed,Seed,"), "seed twice"),
        (VALID_CSV.replace("1.25", "1,25"), "row 2: more cells"),
        (SEMICOLON_CSV.replace("1,25", "1.25"), "mixes decimal marks"),
        (VALID_CSV.replace("1.25", "1.25 px"), "row 2: glass_epe is '1.25 px'"),
        (VALID_CSV.replace("1.25", "-1"), "above 0"),
        (VALID_CSV.replace("glass_epe", "loss"), "or other error column"),
        (VALID_CSV.replace("glass_epe", "glass_miss_rate"), "at most 1"),
        (VALID_CSV.replace("glass_epe", "all_d1").replace("1.25", "-1"), "not be negative"),
        (VALID_CSV.replace("1000", "1.000"), "scenes is '1.000'"),
        (VALID_CSV.replace(",polarized", ",on"), "light is 'on'"),
        (VALID_CSV.replace("unpolarized", "polarized"), "rows 2 and 3 are both aligned-1000-seed0"),
        (VALID_CSV.replace("aligned", "aligned.", 1), "the modes 'aligned.' and 'aligned'"),
        (VALID_CSV.replace("aligned", "\x1b[2J"), "control character"),
        (VALID_CSV + "Mean,,,,1.7\n", "row 4"),
        (VALID_CSV.encode("utf-16"), "UTF-8"),
        (VALID_CSV + "a,polarized,1,1,1\n" * 10_000, "to 10000 trials"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_read_table_rejects_invalid_or_ambiguous_input(tmp_path, text, expected_message):
    with pytest.raises(DataError, match=expected_message):
        read_csv_content(tmp_path, text)
