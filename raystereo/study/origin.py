"""Where the model that a variant's trials start from comes from, for plan.json and the report."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Origin:
    """The defaults describe a Stage 1 that the study trains itself. The field names are keys of plan.json."""

    trained_here: bool = True
    may_have_seen_glass: bool = False
    checkpoint: str | None = None  # as given in the settings
    finetunes: bool = False  # the model is a complete Stage 2 model, so its scores are those before fine-tuning
    sentence: str | None = None
