"""The network's input: a batch of views. It has no field for ground truth, so labels cannot leak into a prediction."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from raystereo.scene import Views


class Pair(NamedTuple):
    """Each view is (B, 3, H, W), linear intensity at any scale. Only a dual rig has the last two views."""

    left: Tensor
    right: Tensor
    left_cross: Tensor | None = None
    right_parallel: Tensor | None = None

    @classmethod
    def stack(
        cls, scenes: Sequence[Views], device: torch.device | str = "cpu", dtype: torch.dtype = torch.float32
    ) -> "Pair":
        def stack_view(view_index: int) -> Tensor:
            images = torch.empty(len(scenes), *scenes[0].left.shape[:2], 3, device=device, dtype=dtype)
            for image, views in zip(images, scenes, strict=True):
                # PyTorch accepts neither a read-only array nor negative strides.
                image.copy_(torch.from_numpy(np.require(np.asarray(views[view_index]), requirements=["C", "W"])))
            return images.permute(0, 3, 1, 2)

        is_dual = all(views.left_cross is not None for views in scenes)
        return cls(*map(stack_view, range(4 if is_dual else 2)))

    def map(self, transform: Callable[[Tensor], Tensor]) -> "Pair":
        return Pair(*(transform(view) for view in self if view is not None))

    def normalize_brightness(self) -> "Pair":
        """Divide all views of a sample by one mean brightness. Normalizing each view separately would erase I∥ − I⊥."""
        brightness = (self.left + self.right).mean(dim=(1, 2, 3), keepdim=True) / 2
        return self.map(lambda view: view.clamp(min=0) / brightness.clamp(min=1e-12))

    def get_analyzer_views(self) -> tuple[Tensor, Tensor]:
        """Return I∥ and I⊥, without warping. On a dual rig, both come from the left camera."""
        return self.left, self.right if self.left_cross is None else self.left_cross
