"""The training hyperparameters of one stage."""

import math
from dataclasses import dataclass

from raystereo.errors import require, require_choice
from raystereo.simulator.settings import parse_size

# Glass EPE ignores false-positive glass, so it favours an early checkpoint that predicts a pane in every frame.
ALL_EPE, GLASS_EPE = VALIDATION_ERRORS = ("all_epe", "glass_epe")
MUON, ADAMW = OPTIMIZERS = ("muon", "adamw")
CHECKPOINT_SECONDS = 20.0  # less than a minute of training is lost even if the latest checkpoint is corrupt


@dataclass
class TrainingSettings:
    steps: int = 1000
    batch: int = 4  # global batch size, over all workers
    learning_rate: float = 6e-3
    weight_decay: float = 0.15
    crop: str = "160x96"
    validations: int = 4  # evenly spaced over the steps; the weights with the lowest validation error are kept
    optimizer: str = MUON

    def check(self, stage: str) -> None:
        for name in ("steps", "batch", "validations"):
            require(getattr(self, name) >= 1, f"{stage}.{name} is {getattr(self, name)}; it must be at least 1")
        require(0 < self.learning_rate < math.inf, f"{stage}.learning_rate is {self.learning_rate}; it must be above 0")
        require(0 <= self.weight_decay <= 1, f"{stage}.weight_decay is {self.weight_decay}; it must be from 0 to 1")
        require_choice(f"{stage}.optimizer", self.optimizer, OPTIMIZERS)
        self.crop = "{}x{}".format(*parse_size(f"{stage}.crop", self.crop))
