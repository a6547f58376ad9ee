"""Assembles the content of answer.json from the analyses of the study questions."""

from collections import defaultdict
from dataclasses import asdict
from typing import Any

from raystereo.analysis.curriculum import answer_curriculum
from raystereo.analysis.error_metrics import ERROR_METRICS
from raystereo.analysis.finetuning import answer_finetuning
from raystereo.analysis.learning_curves import select_curve_trials
from raystereo.analysis.polarization import HELPS, NO_GAIN, UNDERTRAINED
from raystereo.analysis.ranking import answer_injection
from raystereo.analysis.scene_count import answer_scenes
from raystereo.analysis.settings import AnswerSettings
from raystereo.analysis.training_check import check_training
from raystereo.analysis.trial_results import TrialResults
from raystereo.analysis.variant_ranking import answer_variant, format_variants
from raystereo.analysis.variant_selection import answer_polarization_by_variant, select_lead_variant, select_path_trials
from raystereo.formatting import format_count, format_list

FORMAT_VERSION = 3
_OPTIONAL_QUESTIONS = {"finetuning": "What did fine-tuning change?", "variant": "Which variant is best?"}
QUESTIONS = {
    "polarization": "Does polarization help?",
    "injection": "Where should it enter?",
    "curriculum": "Does the curriculum matter?",
    "scenes": "How many scenes are worth collecting?",
}

_MAX_HEADLINE_REVERSALS = 3
_MAX_HEADLINE_TIE_LENGTH = 70  # in characters; the labels of grid points are long


def _is_finetuning_report(answer: dict[str, Any]) -> bool:
    return bool(section := answer["finetuning"]) and answer.get("lead_variant") in (None, section["variant"])


def list_questions(answer: dict[str, Any]) -> dict[str, str]:
    """Return the questions that apply to `answer` or to an entry of its `by_variant`, in display order."""
    omitted_keys = []
    if _is_finetuning_report(answer):  # the checkpoint has fixed the mode, the light and the path
        omitted_keys = ["polarization", "injection", "curriculum", *([] if answer["scenes"]["mode"] else ["scenes"])]
    questions = _OPTIONAL_QUESTIONS | QUESTIONS
    return {key: question for key, question in questions.items() if answer.get(key) and key not in omitted_keys}


def _format_verdict(answer: dict[str, Any]) -> str:
    polarization, scenes, variant = answer["polarization"], answer["scenes"], answer["lead_variant"]
    finding = polarization["sentence"].partition(": ")[2]
    if polarization["verdict"] == HELPS:
        text = f"Use polarization ({f'variant {variant}, ' if variant else ''}mode {polarization['mode']})"
        if scenes["recommended"]:
            text += f" and collect {scenes['recommended']} scenes"
        text += ": it" + finding.partition(f"with {polarization['mode']}, polarization")[2]
        if scenes["recommended"] == 0:
            text += " But Stage 1 already meets your target without it."
        return text
    if polarization["verdict"] == NO_GAIN:
        return f"Do not buy polarization for this task: {finding}"
    return f"Do not decide {'on polarization ' if variant else ''}yet: {finding} {polarization['advice']}."


def _list_caveats(answer: dict[str, Any]) -> list[str]:
    polarization, curriculum = answer["polarization"], answer["curriculum"]
    caveats = list(polarization["caveats"])
    if polarization["reason"] not in ("reversal", UNDERTRAINED):
        caveats += [
            f"the gain of {mode['injection']} reverses at {format_list(list(map(str, mode['reversed_at'])))} scenes"
            for mode in polarization["modes"]
            if mode["reversed_at"] and (mode["injection"] != polarization["mode"] or polarization["verdict"] != HELPS)
        ][:_MAX_HEADLINE_REVERSALS]
    if polarization["verdict"] == NO_GAIN and answer["scenes"]["limited_by_training"]:
        caveats.append("training had not converged (stage2.steps)")
    if curriculum["verdict"] == "worse":
        caveats.append(f"the {curriculum['best_path']} training path beats the curriculum")
    return caveats


def _format_recommendation(answer: dict[str, Any]) -> str:
    """Format the headline: what to do, followed by each clear result that contradicts it."""
    if _is_finetuning_report(answer):
        text, caveats = answer["finetuning"]["sentence"], []
    else:
        text, caveats = _format_verdict(answer), _list_caveats(answer)
    if answer["diverged"]:
        caveats.append(f"{format_count(len(answer['diverged']), 'run')} diverged")
    if caveats:
        text += f" Note that {format_list(caveats)}."
    if (ranking := answer["variant"]) and ranking["best"]:
        winner = ranking["sentence"]
        if len(ranking["best"]) > 1 and len(winner) > _MAX_HEADLINE_TIE_LENGTH:
            winner = f"{len(ranking['best'])} variants tie for best."
        # A sweep without controls asks only for the best variant.
        has_controls = answer["polarization"]["baseline"] == "control"
        return f"{text} {winner}" if has_controls else f"{winner} {text}"
    return text


def _list_variant_notes(study: TrialResults) -> list[str]:
    names_by_note = defaultdict(list)
    for name, start in study.variants.items():
        for note in filter(None, (start.note, *start.limitations)):
            names_by_note[note].append(name)
    return [
        note if len(names) == len(study.variants) else f"In {format_variants(names)}: {note}"
        for note, names in names_by_note.items()
    ]


def _list_limitations(trials: TrialResults, settings: AnswerSettings, is_training_checked: bool) -> list[str]:
    """List what the answer cannot see, given the columns of the table."""
    if not trials.runs:
        return []
    limitations, metric = [], ERROR_METRICS[trials.metric]
    if trials.metric != settings.metric:
        limitations.append(f"The results have no {settings.metric}, so the answers rest on {trials.metric}.")
    if metric.region == "glass":
        limitations.append(
            f"{metric.label.capitalize()} cannot see invented glass: it rewards a model that predicts glass where "
            "there is none."
        )
    elif metric.region == "other":
        limitations.append(f"The endpoint, {metric.label}, cannot see missed glass.")
    if not is_training_checked:
        limitations.append("Stage 1's glass error is unknown, so it was not checked that the models have learnt glass.")
    return limitations


def _list_diverged_runs(trials: TrialResults) -> list[dict[str, Any]]:
    entries = []
    for trial_key, divergence in sorted(trials.diverged.items()):
        metric, is_excluded = ERROR_METRICS[divergence.metric], trial_key not in trials.runs
        reason = (
            f"{metric.label} {metric.format_value(divergence.error)}, against "
            f"{metric.format_value(divergence.typical_error)} for its other seeds; "
            + ("excluded" if is_excluded else "kept, since its mode diverges often")
        )
        entries.append({"trial": trial_key.name, **divergence._asdict(), "excluded": is_excluded, "reason": reason})
    return entries


def _answer_for_variant(trials: TrialResults, polarization: dict[str, Any], settings: AnswerSettings) -> dict[str, Any]:
    has_gain = polarization["verdict"] == HELPS or (polarization["interval"] or [0])[0] > 0
    return {
        "training": check_training(trials).to_dict(),
        "polarization": polarization,
        "injection": answer_injection(trials, has_gain),
        "curriculum": answer_curriculum(trials),
        "scenes": answer_scenes(trials, polarization, settings),
        "finetuning": answer_finetuning(trials),
    }


def _answer_sections(study: TrialResults, settings: AnswerSettings) -> dict[str, Any]:
    """Answer the questions for each variant alone. The top-level sections are those of the lead variant."""
    polarizations = answer_polarization_by_variant(study, settings.min_gain)
    by_variant = {
        name: _answer_for_variant(trials, polarizations[name], settings) for name, trials in study.by_variant.items()
    }
    if len(by_variant) == 1:
        ((name, sections),) = by_variant.items()
        return sections | {"variant": None, "lead_variant": name or None, "by_variant": {}}
    ranking = answer_variant(study)
    ranked_names = list(dict.fromkeys([*(row["variant"] for row in ranking["ranking"]), *by_variant]))
    lead, polarization = select_lead_variant(study, polarizations, ranked_names)
    sections = _answer_for_variant(study.by_variant[lead], polarization, settings)
    if (path_trials := select_path_trials(study, ranked_names)) and (paths := answer_curriculum(path_trials))["paths"]:
        sections["curriculum"] = paths
    finetunings = (by_variant[name]["finetuning"] for name in (lead, *ranked_names))
    sections["finetuning"] = next(filter(None, finetunings), None)
    return sections | {"variant": ranking, "lead_variant": lead, "by_variant": by_variant}


def answer_questions(trials: TrialResults, settings: AnswerSettings) -> dict[str, Any]:
    sections = _answer_sections(trials, settings)
    is_training_checked = sections["training"]["learnt_glass"] is not None or trials.finetunes
    answer = {
        "version": FORMAT_VERSION,
        "recommendation": None,
        "metric": trials.metric,
        "settings": asdict(settings),
        "intervals_cover": "seeds and test scenes" if trials.scene_errors.get(trials.metric) else "seeds",
        "limitations": _list_variant_notes(trials) + _list_limitations(trials, settings, is_training_checked),
        **sections,
        "diverged": _list_diverged_runs(trials),
        "left_out": [
            {"trial": trial_key.name, "reason": reason} for trial_key, reason in sorted(trials.excluded.items())
        ],
        "off_the_curves": [
            trial_key.name for trial_key in sorted(trials.runs.keys() - select_curve_trials(trials).runs.keys())
        ],
    }
    return answer | {"recommendation": _format_recommendation(answer)}
