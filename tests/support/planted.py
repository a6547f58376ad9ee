"""Synthetic tables of trials with a known (planted) effect."""

import csv
import math
from collections import defaultdict
from functools import cache
from itertools import product
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

from raystereo.analysis.polarization import answer_polarization
from raystereo.analysis.scene_count import answer_scenes
from raystereo.analysis.settings import AnswerSettings
from raystereo.analysis.trial_results import collect_trial_results, get_trial_key
from raystereo.analysis.variant_ranking import answer_variant
from raystereo.analysis.variant_selection import answer_polarization_by_variant, select_lead_variant

MODES = ("implicit", "input", "refinement", "aligned")
SCENE_COUNTS = (1000, 3000, 6000)
NOISE_STD = 0.05
GLASS_FRACTION = 0.23  # of the pixels, as in REFERENCE_RESULTS
REFERENCE_RESULTS = Path(__file__).parents[1] / "stored" / "reference-0.3.2" / "results.parquet"


def make_power_law(floor=1.0, excess=2.0, exponent=0.5):
    return lambda scene_count: floor + excess * (scene_count / 100) ** -exponent


def make_planted_rows(
    rng,
    seed_count,
    gains=None,
    scene_counts=SCENE_COUNTS,
    curve=None,
    shared_fraction=0.5,
    noise_std=NOISE_STD,
    modes=MODES,
    path="curriculum",
):
    """Generate result rows with log-normal noise, in which polarization reduces each mode's error by `gains[mode]`.

    `shared_fraction` of the noise variance is common to the runs of one mode, light and seed at all scene counts.
    Each seed also adds an offset to all of its runs, which pairing must remove.
    """
    curve, rows = curve or make_power_law(), []
    seed_offsets = rng.normal(0, noise_std, seed_count)
    for mode, light, seed in product(modes, ("polarized", "unpolarized"), range(seed_count)):
        shared_noise = rng.normal(0, noise_std * math.sqrt(shared_fraction)) + seed_offsets[seed]
        error_ratio = 1 - (gains or {}).get(mode, 0) * (light == "polarized")
        for scene_count in scene_counts:
            error = (
                curve(scene_count)
                * error_ratio
                * math.exp(shared_noise + rng.normal(0, noise_std * math.sqrt(1 - shared_fraction)))
            )
            key_columns = {"path": path, "injection": mode, "light": light, "scenes": scene_count, "seed": seed}
            rows.append(key_columns | {"status": "done", "glass_epe": error})
    return rows


@cache
def measure_reference_noise():
    """Return the (2, 2) covariance of log glass EPE and log other EPE between the seeds of `REFERENCE_RESULTS`."""
    groups = defaultdict(list)
    for row in pq.read_table(REFERENCE_RESULTS).to_pylist():
        groups[get_trial_key(row).arm, row["scenes"]].append(np.log([row["glass_epe"], row["other_epe"]]))
    return np.mean([np.cov(np.transpose(log_errors)) for log_errors in groups.values()], axis=0)


def make_two_sided_rows(
    rng,
    glass_gain=0.0,
    all_gain=None,
    glass_fraction=GLASS_FRACTION,
    is_correlated=True,
    seed_count=3,
    scene_counts=SCENE_COUNTS,
    modes=MODES,
):
    """Generate rows with glass, other and all-pixel EPE, and the noise of `REFERENCE_RESULTS`.

    Polarization lowers the glass EPE of `aligned` by `glass_gain`, and changes its other EPE so that the all-pixel EPE
    falls by `all_gain` (None: the other EPE is unchanged). Half of the noise variance is common to the runs of one
    mode, light and seed. Without `is_correlated`, the noise on glass is independent of the noise off it.
    """
    covariance = measure_reference_noise() if is_correlated else np.diag(np.diag(measure_reference_noise()))
    noise_factor, curve = np.linalg.cholesky(covariance / 2), make_power_law()
    weights, control_errors = np.array([glass_fraction, 1 - glass_fraction]), np.array([1.0, 0.6])
    treated_errors = control_errors * [1 - glass_gain, 1]
    if all_gain is not None:
        treated_errors[1] = ((1 - all_gain) * weights @ control_errors - weights[0] * treated_errors[0]) / weights[1]
    rows = []
    for mode, light, seed in product(modes, ("polarized", "unpolarized"), range(seed_count)):
        shared_noise = noise_factor @ rng.standard_normal(2)
        for scene_count in scene_counts:
            errors = treated_errors if (mode, light) == ("aligned", "polarized") else control_errors
            errors = errors * curve(scene_count) * np.exp(shared_noise + noise_factor @ rng.standard_normal(2))
            rows.append(
                {"path": "curriculum", "injection": mode, "light": light, "scenes": scene_count, "seed": seed}
                | {"status": "done", "glass_epe": errors[0], "other_epe": errors[1], "all_epe": weights @ errors}
            )
    return rows


def make_variant_rows(rng, gains, make_rows=make_two_sided_rows, **row_options):
    """Generate one independent table per variant, with its errors under both lights lowered by `gains[variant]`."""
    return [
        row | {"variant": variant}
        for variant, gain in gains.items()
        for row in scale_errors(make_rows(rng, **row_options), 1 - gain)
    ]


def measure_variant_rates(table_count, first_gain=0.0, variant_count=4, **row_options):
    """Return the fractions of seeded tables in which any variant is called best, the first is, and polarization helps.

    The first variant's errors are lower than the others' by `first_gain`.
    """
    rng, outcomes = np.random.default_rng(1), []
    gains = {f"rig{index}": 0.0 if index else first_gain for index in range(variant_count)}
    for _ in range(table_count):
        study = collect_trial_results(make_variant_rows(rng, gains, **row_options), [])
        best = answer_variant(study)["best"]
        _, polarization = select_lead_variant(study, answer_polarization_by_variant(study, 0.1), list(gains))
        outcomes.append((len(best) == 1, best == ["rig0"], polarization["verdict"] == "helps"))
    return np.mean(outcomes, axis=0)


def scale_errors(rows, factor, **filters):
    """Multiply each EPE by `factor` in the rows that match all `filters`."""
    return [
        row | {column: row[column] * factor for column in row if column.endswith("_epe")}
        if filters.items() <= row.items()
        else row
        for row in rows
    ]


def generate_two_sided_answers(table_count, outlier=None, **row_options):
    """Return the `polarization` answers of seeded tables. The runs that match `outlier` have five times the error."""
    rng = np.random.default_rng(1)
    tables = (make_two_sided_rows(rng, **row_options) for _ in range(table_count))
    if outlier:
        tables = (scale_errors(rows, 5, **outlier) for rows in tables)
    return [answer_polarization(collect_trial_results(rows, []), 0.1) for rows in tables]


def measure_too_few_scenes_rate(table_count, noise_std, curve, scene_counts=(100, 300, 1000, 3000)):
    """Return the fraction of three-seed tables whose recommended count a larger one truly beats by 10%."""
    polarization, outcomes = {"verdict": "helps", "reason": None, "mode": "aligned", "baseline": "control"}, []
    options = {"noise_std": noise_std, "curve": curve, "scene_counts": scene_counts, "modes": ["aligned"]}
    for trials in generate_tables(table_count, 3, **options):
        trials = trials.select_trials(key for key in trials.runs if key.light == "polarized")
        recommended = answer_scenes(trials, polarization, AnswerSettings())["recommended"]
        outcomes.append(recommended is not None and curve(scene_counts[-1]) <= 0.9 * curve(recommended))
    return np.mean(outcomes)


def write_csv_table(path, rows):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    return path


def generate_tables(table_count, seed_count, **row_options):
    rng = np.random.default_rng(1)
    return (collect_trial_results(make_planted_rows(rng, seed_count, **row_options), []) for _ in range(table_count))


def measure_advice_success_rate(table_count, seed_count, **row_options):
    """Return the fraction of undecided tables that get a verdict after `more_seeds` seeds are added."""
    rng, has_verdict = np.random.default_rng(1), []
    for _ in range(table_count):
        rows = make_planted_rows(rng, seed_count, **row_options)
        if additional_seeds := answer_polarization(collect_trial_results(rows, []), 0.1)["more_seeds"]:
            rows += [
                row | {"seed": seed_count + row["seed"]}
                for row in make_planted_rows(rng, additional_seeds, **row_options)
            ]
            has_verdict.append(answer_polarization(collect_trial_results(rows, []), 0.1)["verdict"] != "undecided")
    return np.mean(has_verdict)


def compute_paired_error(seed_count, shared_fraction, runs_per_seed=3):
    """Return the oracle standard error of a mode's paired log ratio, computed from the true noise parameters."""
    return NOISE_STD * math.sqrt(2 * (shared_fraction + (1 - shared_fraction) / runs_per_seed) / seed_count)
