"""The `tracking` section of a study's config. It is stored in the study, so it takes no credentials."""

import re
from dataclasses import dataclass, field

from raystereo.errors import require, require_choice

# User information before the host, or a secret in the query.
_CREDENTIALS_PATTERN = re.compile(r"://[^/]*@|://[^/]+:[^@]*@|\?.*(pass|pwd|token|secret|key)", re.IGNORECASE)


@dataclass
class MlflowSettings:
    """Setting `tracking_uri` or `experiment_name` enables MLflow."""

    tracking_uri: str | None = None  # None: MLFLOW_TRACKING_URI, or MLflow's default
    experiment_name: str | None = None  # None: the name of the study directory
    tags: dict[str, str] = field(default_factory=dict)

    @property
    def is_enabled(self) -> bool:
        return bool(self.tracking_uri or self.experiment_name)

    def __post_init__(self) -> None:
        require(
            not _CREDENTIALS_PATTERN.search(self.tracking_uri or ""),
            "tracking.mlflow.tracking_uri is stored in the study, so it must hold no credentials. Put the URI in "
            "MLFLOW_TRACKING_URI, and set tracking.mlflow.experiment_name instead",
        )
        require(self.is_enabled or not self.tags, "tracking.mlflow needs a tracking_uri or an experiment_name")


@dataclass
class WandbSettings:
    """Setting `project` enables Weights & Biases."""

    project: str | None = None
    entity: str | None = None
    group: str | None = None  # None: the name of the study directory
    tags: list[str] = field(default_factory=list)
    mode: str | None = None  # None: WANDB_MODE, or online

    @property
    def is_enabled(self) -> bool:
        return bool(self.project)

    def __post_init__(self) -> None:
        require_choice("tracking.wandb.mode", self.mode or "online", ("online", "offline"))
        require(
            self.is_enabled or not (self.entity or self.group or self.tags or self.mode),
            "tracking.wandb needs a project",
        )


@dataclass
class TrackingSettings:
    """The experiment trackers that receive each trial. These settings are not hashed into job keys."""

    mlflow: MlflowSettings = field(default_factory=MlflowSettings)
    wandb: WandbSettings = field(default_factory=WandbSettings)

    @property
    def is_enabled(self) -> bool:
        return self.mlflow.is_enabled or self.wandb.is_enabled
