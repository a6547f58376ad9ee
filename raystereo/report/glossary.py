"""Definitions of the report's technical terms, each shown once, where the term first occurs."""

import re

# By term: the pattern that finds it, and its definition.
_TERMS = {
    "mode": (r"\bmodes?\b", "where the polarization signal enters the network"),
    "variant": (r"\bvariants?\b", "one of the compared settings of the rig, the model or its training"),
    "missed glass": ("missed glass", "glass pixels predicted over 10% too far"),
    "false obstacles": ("false obstacles", "non-glass pixels predicted over 10% too near"),
    "missed objects": ("missed objects", "glass objects with over half of their pixels missed"),
    "all-pixel error": ("all-pixel error", "the mean disparity error (EPE) over all pixels"),
    "glass error": ("glass error", "the mean disparity error over glass pixels"),
    "non-glass error": ("non-glass error", "the mean disparity error over the other pixels"),
    "relative depth error": ("relative depth error", "the mean depth error, as a fraction of the true depth"),
    "D1": (r"d1\b", "pixels whose disparity is off by over 3 px and 5%"),
    "bad-1, bad-2": (r"bad-[12]\b", "pixels whose disparity is off by over 1 px or 2 px"),
    "disparity": (r"\bdisparity\b", "a point's shift between the two views, in pixels (px); larger is nearer"),
    "scene": (r"\bscenes?\b", "one labelled stereo pair"),
    "seed": (r"\bseeds?\b", "one repetition of training, with other random numbers"),
    "gain": (r"\bgains?\b", "the fraction by which an error falls; negative if it rises"),
    "control": (r"\bcontrols?\b", "the same network, trained on the same scenes without polarization"),
    "95% interval": (r"\bintervals?\b", "the range of true values that the runs are consistent with"),
    "Stage 1": (r"\bstage 1\b", "the model before it is trained on glass"),
    "curriculum": (r"\bcurriculum\b", "the training path that learns stereo without glass first, then glass"),
    "adapted": (r"\badapted\b", "the training path that learns glass without polarization before it adds it"),
    "scratch": (r"\bscratch\b", "the training path that sees glass from the first step"),
    "diverged": (r"\bdiverg", "ended with over twice the error of the same trial with other seeds"),
    "reliance": (r"\breliance\b", "the rise in glass error when a trained model is given unpolarized input"),
}


class Glossary:
    """Remembers which terms a page has defined so far."""

    def __init__(self) -> None:
        self._undefined_terms = dict(_TERMS)

    def define_new_terms(self, html: str) -> list[tuple[str, str]]:
        """Return each (term, definition) that occurs in `html` or in those definitions, unless returned before."""
        definitions, text = [], re.sub(r"<[^>]*>", " ", html)
        for term, (pattern, definition) in list(self._undefined_terms.items()):
            if re.search(rf"(?<![\w-]){pattern}", text, re.IGNORECASE):
                definitions.append((term, definition))
                text += f" {definition}"
                del self._undefined_terms[term]
        return definitions
