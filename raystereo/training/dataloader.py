"""Converts sampled batches to tensors, and prefetches them while the previous step trains."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from raystereo.data.sampler import BatchSampler
from raystereo.model.network import stack_matches
from raystereo.model.pair import Pair

# The disparity and glass labels, each (B, 1, H, W); the flags `Sample.mirror`; the views of a Pair; and, if it is
# stored, the fields of a Match.
Batch = tuple[Tensor, ...]


@dataclass(frozen=True)
class StepDataset(Dataset[Batch]):
    """Maps a step to one rank's part of that step's global batch."""

    sampler: BatchSampler
    get_light: Callable[[int], str]
    rank: int
    world_size: int

    def __getitem__(self, step: int) -> Batch:
        samples = self.sampler.sample_batch(step, self.get_light(step), self.rank, self.world_size)
        views, *labels, matches, mirror = zip(*samples, strict=True)
        disparity, glass = (torch.from_numpy(np.stack(label))[:, None] for label in labels)
        # Float16, as in the shards, nearly halves the bytes that are copied between processes and to a GPU.
        pair = Pair.stack(views, dtype=torch.float16).map(lambda view: view.clamp_(max=torch.finfo(torch.float16).max))
        match = stack_matches(matches) if all(matches) else []
        return disparity, glass.half(), torch.tensor(mirror), *(view for view in pair if view is not None), *match


def iterate_batches(dataset: StepDataset, steps: range, device: torch.device, cpu_count: int) -> Iterator[Batch]:
    """Prefetch with `cpu_count - 1` processes to saturate a GPU. On a CPU, one thread is enough to hide disk I/O."""
    if device.type == "cuda" and cpu_count > 1:
        yield from DataLoader(dataset, batch_size=None, sampler=steps, num_workers=cpu_count - 1, pin_memory=True)
        return
    with ThreadPoolExecutor(1) as executor:
        next_batch = executor.submit(dataset.__getitem__, steps.start)
        for step in steps:
            current_batch, next_batch = next_batch, executor.submit(dataset.__getitem__, step + 1)
            yield current_batch.result()
