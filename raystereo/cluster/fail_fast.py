"""Ends a Train run whose error would recur. The run's controller imports this module, so it must not import PyTorch."""

from typing import Any

from ray.train import UserCallback

from raystereo.errors import RaystereoError


class FailFastCallback(UserCallback):
    """Fails the run without a restart after divergence or invalid input, since training is deterministic.

    Ray Train restarts the workers after any error of theirs, but not after an error in the controller.
    """

    def after_exception(self, run_context: Any, worker_exceptions: dict[int, Exception]) -> None:
        for error in worker_exceptions.values():
            if isinstance(error, RaystereoError):
                raise error
