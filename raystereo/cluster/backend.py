"""A Ray Train backend that does not import PyTorch.

Each run has its own controller process, which unpickles the backend config. With Ray's `TorchConfig` the controller
would import PyTorch before any worker could start. The workers create their process group in `worker.py` instead.
"""

import gc
from typing import Any

from ray.train.backend import Backend, BackendConfig

from raystereo.cpu import GC_THRESHOLD


class _NoSetupBackend(Backend):
    share_cuda_visible_devices = True  # NCCL needs to see the GPUs of the other workers on the node

    def on_start(self, worker_group: Any, backend_config: BackendConfig) -> None:
        worker_group.execute(gc.set_threshold, GC_THRESHOLD)  # before the workers unpickle the training function


class NoSetupBackendConfig(BackendConfig):
    backend: str | None = None  # set by TorchTrainer

    @property
    def backend_cls(self) -> type[Backend]:
        return _NoSetupBackend
