"""Muon's update direction: the momentum of each weight matrix, orthogonalized."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)  # Jordan et al. 2024, "Muon"
_UPDATE_RMS = 0.2  # matches the RMS of an Adam update, so that both can use one learning rate
_MAX_PADDED_SIDE = 128  # padding a larger matrix would cost more arithmetic and memory than its kernel launches


def _orthogonalize_matrices(matrices: Tensor) -> Tensor:
    """Move the singular values of (N, rows, columns) wide `matrices` close to 1, by Newton–Schulz iteration."""
    a, b, c = _NEWTON_SCHULZ_COEFFICIENTS
    matrices = matrices / (torch.linalg.matrix_norm(matrices, keepdim=True) + 1e-12)
    for _ in range(5):
        gram = matrices @ matrices.mT
        matrices = torch.baddbmm(matrices, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), matrices, beta=a)
    return matrices


def _get_padded_shape(side: int, length: int) -> tuple[int, int]:
    """Round a matrix's shorter `side` up to a power of 2, and its `length` up to 16 times that, or a multiple."""
    if side > _MAX_PADDED_SIDE:
        return side, length
    padded_side = 1 << (side - 1).bit_length()
    return padded_side, -(-length // (16 * padded_side)) * 16 * padded_side


class Orthogonalizer:
    """Transforms groups of matrices with the given `shapes`, each (N, rows, columns).

    A GPU's time depends on the number of kernels, so similar shapes are padded with zeros and share a batch there.
    Zero rows and columns stay zero, and do not affect the others.
    """

    def __init__(
        self, shapes: Sequence[tuple[int, int, int]], device: torch.device, use_padding: bool, dtype: torch.dtype
    ) -> None:
        indices_by_batch = defaultdict(list)
        for index, (_, *sides) in enumerate(shapes):
            side, length = sorted(sides)
            indices_by_batch[_get_padded_shape(side, length) if use_padding else (side, length)].append(index)
        self._batches: list[Tensor] = []
        self._views: dict[int, Tensor] = {}
        for batch_shape, indices in indices_by_batch.items():
            counts = [shapes[index][0] for index in indices]
            self._batches.append(torch.zeros(sum(counts), *batch_shape, dtype=dtype, device=device))
            for index, matrices in zip(indices, self._batches[-1].split(counts), strict=True):
                _, rows, columns = shapes[index]
                self._views[index] = (matrices.mT if rows > columns else matrices)[:, :rows, :columns]

    def transform_groups(self, groups: Sequence[Tensor]) -> None:
        """Replace each flat group of momenta with its update direction."""
        for index, view in self._views.items():
            view.copy_(groups[index].view_as(view))
        for batch in self._batches:
            batch.copy_(_orthogonalize_matrices(batch))
        for index, view in self._views.items():
            torch.mul(view, _UPDATE_RMS * max(view.shape[1:]) ** 0.5, out=groups[index].view_as(view))
