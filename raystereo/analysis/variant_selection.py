"""The verdict on polarization for a study with variants, and the variant that its four answers describe."""

from typing import Any

from raystereo.analysis import effect_text
from raystereo.analysis.contrasts import ALPHA, compute_paired_contrast, estimate_effects
from raystereo.analysis.mode_effects import estimate_mode_effects
from raystereo.analysis.pairwise import select_best_arm
from raystereo.analysis.polarization import HELPS, NO_GAIN, UNDECIDED, answer_polarization
from raystereo.analysis.trial_results import TrialResults
from raystereo.analysis.variant_ranking import format_variants, select_comparable_metric
from raystereo.scene import POLARIZED, UNPOLARIZED
from raystereo.trial_key import CURRICULUM, Arm


def answer_polarization_by_variant(study: TrialResults, min_gain: float) -> dict[str, dict[str, Any]]:
    """Compare each variant with its own controls. The intervals hold for all modes of all variants at once."""
    arms = [arm for part in study.by_variant.values() for arm in part.list_arms(POLARIZED)]
    family = estimate_mode_effects(study, arms)
    return {name: answer_polarization(part, min_gain, family) for name, part in study.by_variant.items()}


def _compare_with_other_controls(study: TrialResults, arm: Arm, other_names: list[str]) -> dict[str, Any]:
    """Return the fields of a `helps` answer that change if one of `other_names` does as well unpolarized."""
    if not (trials := select_comparable_metric(study)):
        return {}
    controls = [
        select_best_arm(part, arms)
        for part in map(study.by_variant.__getitem__, other_names)
        if (arms := [other for other in part.arms if other.light == UNPOLARIZED])
    ]
    effects = estimate_effects({control.variant: compute_paired_contrast(trials, control, arm) for control in controls})
    for name, effect in sorted(effects.items(), key=lambda item: (item[1].sign >= 0, item[1].gain)):
        figure = f"Gain over variant {name} without polarization: {effect_text.format_gain(effect.to_dict())}."
        if effect.sign < 0:
            return {
                "verdict": UNDECIDED,
                "sentence": f"Undecided: polarization helps in variant {arm.variant}, but variant {name} does better "
                "without it.",
                "reason": "better_variant",
                "advice": f"Use it only if you cannot choose variant {name}",
                "caveats": [],
                "notes": [figure],
            }
        if effect.compute_interval(ALPHA)[0] <= 0:
            return {"caveats": [f"variant {name} may do as well without it"], "notes": [figure]}
    return {}


def select_lead_variant(
    study: TrialResults, answers: dict[str, dict[str, Any]], ranked_names: list[str]
) -> tuple[str, dict[str, Any]]:
    """Return the variant that decides the verdict, and the study's `polarization` section.

    Polarization helps if it does in one variant, and has no gain only if it has none in any. So the lead is the
    first of `ranked_names` where it helps, failing that the first that is undecided, and failing that the first.
    """
    polarized_names = {key.variant for key in (*study.runs, *study.excluded) if key.light == POLARIZED}
    names = [name for name in ranked_names if name in polarized_names] or ranked_names
    priorities = {HELPS: 0, UNDECIDED: 1, NO_GAIN: 2}
    lead = min(names, key=lambda name: (priorities[answers[name]["verdict"]], answers[name]["baseline"] != "control"))
    answer = answers[lead]
    prefix, _, finding = answer["sentence"].partition(": ")
    is_unanimous = all(answers[name]["sentence"] == answer["sentence"] for name in names)
    scope = "every variant" if is_unanimous and answer["verdict"] != HELPS else f"variant {lead}"
    changes: dict[str, Any] = {}
    if answer["verdict"] == HELPS:
        arm = Arm(study.by_variant[lead].main_path, answer["mode"], POLARIZED, lead)
        other_names = [name for name in ranked_names if answers[name]["verdict"] != HELPS]
        changes = _compare_with_other_controls(study, arm, other_names)
    caveats = changes.get("caveats", []) + answer["caveats"]
    if answer["verdict"] != NO_GAIN and (ruled_out := [name for name in names if answers[name]["verdict"] == NO_GAIN]):
        caveats.append(f"a gain is ruled out in {format_variants(ruled_out)}")
    lists = {"caveats": caveats, "notes": changes.get("notes", []) + answer["notes"]}
    return lead, answer | {"sentence": f"{prefix}: in {scope}, {finding}"} | changes | lists


def select_path_trials(study: TrialResults, ranked_names: list[str]) -> TrialResults | None:
    """Select the first variant with a curriculum and the other paths of its foils, or return None without a foil.

    A variant that trains its own Stage 1 comes first. A foil has no curriculum, or starts from another checkpoint.
    """
    starts = study.variants
    names = [name for name in ranked_names if study.by_variant[name].runs and not starts[name].finetunes]
    curriculum_names = [name for name in names if study.by_variant[name].main_path == CURRICULUM]
    if not curriculum_names:
        return None
    first = min(curriculum_names, key=lambda name: (starts[name].may_have_seen_glass, bool(starts[name].note)))
    foils = [
        name for name in names if name not in curriculum_names or starts[name].note not in (None, starts[first].note)
    ]
    trial_keys = [key for name in foils for key in study.by_variant[name].runs if key.path != CURRICULUM]
    if not trial_keys:
        return None
    return select_comparable_metric(study.select_trials([*study.by_variant[first].runs, *trial_keys]))
