"""python -m benchmarks.answers [SECTION]...: measures the figures in docs/answer.md and docs/search.md.

The sections are verdicts, glass, variants, scenes, scaling and search; the default is all of them.
"""

import math
import sys
import time
from collections import Counter
from pathlib import Path
from statistics import fmean, median
from tempfile import TemporaryDirectory

import numpy as np

from raystereo import answer_from
from raystereo.analysis.learning_curves import fit_learning_curve
from raystereo.analysis.polarization import answer_polarization
from raystereo.trial_key import Arm
from tests.support import planted

TABLE_COUNT = 500
GAINS = (0, 0.05, 0.1)
# By name: the true all-pixel gain of `aligned`, and the options of `generate_two_sided_answers`.
SCENARIOS = {
    "no effect": (0, {}),
    "30% better on glass, 5% worse overall": (-0.05, {"glass_gain": 0.3, "all_gain": -0.05, "modes": ["aligned"]}),
    "equal on glass, 15% better overall": (0.15, {"all_gain": 0.15}),
    "glass error halved, 1% glass": (0.005 / 0.604, {"glass_gain": 0.5, "glass_fraction": 0.01}),
    "15% better overall, fivefold outlier in another mode": (
        0.15,
        {"glass_gain": 0.3, "all_gain": 0.15, "outlier": {"injection": "input", "light": "polarized", "seed": 0}},
    ),
}


def format_verdict_rates(answers):
    counts = Counter(answer["verdict"] for answer in answers)
    return ", ".join(f"{verdict} {counts[verdict] / len(answers):.1%}" for verdict in ("helps", "no_gain"))


def measure_verdicts():
    for is_correlated in (True, False):
        print(f"the reference study's noise, {'with' if is_correlated else 'without'} its correlation")
        for name, (gain, options) in SCENARIOS.items():
            answers = planted.generate_two_sided_answers(TABLE_COUNT, is_correlated=is_correlated, **options)
            modes = [mode for answer in answers for mode in answer["modes"] if mode["injection"] == "aligned"]
            coverage = fmean(mode["interval"][0] <= gain <= mode["interval"][1] for mode in modes)
            print(f"  {name}: {format_verdict_rates(answers)}; coverage {coverage:.1%}")
    for noise_std in (0.05, 0.15, 0.3):
        rate = fmean(bool(trials.diverged) for trials in planted.generate_tables(TABLE_COUNT, 3, noise_std=noise_std))
        print(f"clean tables with a run called diverged, at {noise_std:.0%} noise: {rate:.1%}")


def measure_glass_only_verdicts():
    for gain, seed_count in ((0, 3), (0, 5), (0.3, 3)):
        tables = planted.generate_tables(TABLE_COUNT, seed_count, gains={"aligned": gain})
        answers = [answer_polarization(trials, 0.1) for trials in tables]
        intervals = [answer["interval"] for answer in answers]
        coverage = fmean(lower <= gain <= upper for lower, upper in intervals)
        width_ratio = fmean(math.log((1 - lower) / (1 - upper)) for lower, upper in intervals) / (
            3.92 * planted.compute_paired_error(seed_count, 0.5)
        )
        print(
            f"gain {gain:.0%}, {seed_count} seeds: {format_verdict_rates(answers)}; "
            f"coverage {coverage:.1%}, {width_ratio:.2f}× the oracle interval width"
        )
    for seed_count in (1, 3):
        success_rates = {
            gain: f"{planted.measure_advice_success_rate(TABLE_COUNT // 2, seed_count, gains={'aligned': gain}):.0%}"
            for gain in GAINS
        }
        print(f"from {seed_count} seeds, verdict rate after adding more_seeds, by gain: {success_rates}")


def measure_variants():
    glass_only = {"make_rows": planted.make_planted_rows, "seed_count": 3}
    for name, options in {
        "4 modes": {},
        "1 mode": {"modes": ["aligned"]},
        "1 mode, 5% noise and 5% per seed": glass_only | {"modes": ["aligned"]},
    }.items():
        best_rate, _, helps_rate = planted.measure_variant_rates(TABLE_COUNT, **options)
        print(f"four equal variants, {name}: one is called best {best_rate:.1%}; helps {helps_rate:.1%}")
        for gain in (0.1, 0.2):
            _, power, _ = planted.measure_variant_rates(TABLE_COUNT // 5, gain, **options)
            print(f"  one is {gain:.0%} better: it is called best {power:.0%}")


def measure_scene_counts():
    curve = planted.make_power_law(0, 2, 0.106)  # the last step gains 11%
    for noise_std in (0.05, 0.1, 0.15):
        rate = planted.measure_too_few_scenes_rate(TABLE_COUNT, noise_std, curve)
        print(f"too few scenes recommended, at {noise_std:.0%} noise: {rate:.1%}")
    tables = planted.generate_tables(TABLE_COUNT, 3, scene_counts=(100, 300, 1000, 3000), modes=["aligned"])
    bands = [
        fit_learning_curve(trials, Arm("curriculum", "aligned", "polarized")).predict_errors([6000])[:, 0]
        for trials in tables
    ]
    coverage = fmean(lower <= planted.make_power_law()(6000) <= upper for lower, _, upper in bands)
    print(f"band at 6000 scenes, fitted to 100 to 3000: coverage {coverage:.1%}")


def measure_report_seconds(mode_count):
    """Return the CPU time of `answer_from` on a table of `mode_count` modes, 2 lights, 3 counts and 3 seeds."""
    rows = planted.make_two_sided_rows(np.random.default_rng(0), modes=[f"mode{index}" for index in range(mode_count)])
    with TemporaryDirectory() as directory:
        table = planted.write_csv_table(Path(directory, "trials.csv"), rows)
        start_time = time.process_time()
        answer_from(table)
        return time.process_time() - start_time


def measure_scaling():
    measure_report_seconds(1)  # imports and font caches
    small, large = measure_report_seconds(40), measure_report_seconds(400)
    print(f"report: {small:.1f} s for 40 modes, {large:.1f} s for 400: {large / small:.1f} times as long")


def measure_search():
    from tests.support.replay import RECORDED_TRIALS, count_steps_to_near_optimum  # imports Ray

    errors = [min(curve) for curve in RECORDED_TRIALS.values()]
    step_fractions = [count_steps_to_near_optimum(seed) for seed in range(20)]
    print(f"{sum(error <= 1.05 * min(errors) for error in errors)} of {len(errors)} trials are within 5% of the best")
    failure_count = step_fractions.count(math.inf)
    print(f"search: a median of {median(step_fractions):.0%} of the grid's steps; not found in {failure_count} of 20")


SECTIONS = {
    "verdicts": measure_verdicts,
    "glass": measure_glass_only_verdicts,
    "variants": measure_variants,
    "scenes": measure_scene_counts,
    "scaling": measure_scaling,
    "search": measure_search,
}

if __name__ == "__main__":
    for section in sys.argv[1:] or SECTIONS:
        SECTIONS[section]()
