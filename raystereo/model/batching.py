"""Divides the inputs of inference into batches of bounded memory."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import torch

_Item = TypeVar("_Item")


def get_batch_pixels(device: torch.device) -> int:
    """Return the pixels of an inference batch: what fits a CPU's cache, or less than the largest single image."""
    return 2**16 if device.type == "cpu" else 2**20


def split_into_batches(
    items: Iterable[_Item], count_pixels: Callable[[_Item], int], max_pixels: int
) -> Iterator[list[_Item]]:
    """Yield consecutive items with at most `max_pixels` in total. A larger item is yielded alone."""
    batch: list[_Item] = []
    pixel_count = 0
    for item in items:
        if batch and pixel_count + count_pixels(item) > max_pixels:
            yield batch
            batch, pixel_count = [], 0
        batch.append(item)
        pixel_count += count_pixels(item)
    if batch:
        yield batch
