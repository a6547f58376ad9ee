"""The `resources` section of a study's config."""

from dataclasses import dataclass, field

from raystereo.errors import require
from raystereo.training.settings import CHECKPOINT_SECONDS


@dataclass
class NodeType:
    cpus: float = 0
    gpus: float = 0
    count: int = 1


@dataclass
class ResourceSettings:
    """Resource allocation. These settings are not hashed into job keys."""

    workers: int = 1  # data-parallel workers per trial; each batch is split between them
    cpus_per_worker: int = 1
    gpus_per_worker: float | None = None  # a fraction lets trials share a GPU; None: chosen by the size of a trial
    concurrent_trials: int | None = None  # None: as many as the resources allow
    compile: bool = False
    checkpoint_seconds: float = CHECKPOINT_SECONDS
    node_types: list[NodeType] = field(default_factory=list)  # the cluster at its maximum size; empty: read from it
    worker_timeout_minutes: float = 20  # a cloud node takes several to boot and install PyTorch

    def __post_init__(self) -> None:
        for name in ("workers", "cpus_per_worker", "concurrent_trials"):
            value = getattr(self, name)
            require(value is None or value >= 1, f"resources.{name} is {value}; it must be at least 1")
        require(self.checkpoint_seconds >= 0, "resources.checkpoint_seconds must be at least 0")
        require(self.worker_timeout_minutes > 0, "resources.worker_timeout_minutes must be above 0")
        for node in self.node_types:
            require(
                node.cpus >= 1 and node.gpus >= 0 and node.count >= 0,
                f"resources.node_types has {node}; cpus must be at least 1, and gpus and count at least 0",
            )
        require(0 <= (self.gpus_per_worker or 0) <= 1, "resources.gpus_per_worker must be from 0 to 1")
        require(
            self.workers == 1 or self.gpus_per_worker in (None, 0, 1),
            "one trial's workers cannot share a GPU; set resources.workers=1 or resources.gpus_per_worker=1",
        )
