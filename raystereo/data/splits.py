"""Group-wise held-out splits. Related scenes stay in one split, and the assignment depends only on file content."""

from collections.abc import Iterable, Sequence


def group_by_capture(
    captures: Sequence[str], left_digests: Sequence[str], linked_pairs: Iterable[tuple[int, int]] = ()
) -> list[list[int]]:
    """Return the connected groups of scene indices, linked by a common capture or left view, or by `linked_pairs`.

    Each group is ascending. Groups are ordered by their smallest digest, which is a deterministic shuffle.
    """
    # Imported here, because SciPy is slow to import and simulated studies never call this function.
    from scipy.cluster.hierarchy import DisjointSet

    components = DisjointSet(range(len(captures)))
    for keys in (captures, left_digests):
        first_index_by_key: dict[str, int] = {}
        for index, key in enumerate(keys):
            components.merge(first_index_by_key.setdefault(key, index), index)
    for pair in linked_pairs:
        components.merge(*pair)
    groups = [sorted(subset) for subset in components.subsets()]
    return sorted(groups, key=lambda group: min(left_digests[index] for index in group))


def hold_out_groups(
    groups: list[list[int]], target_count: int, max_count: int, min_remaining_groups: int
) -> tuple[list[int], list[list[int]]]:
    """Hold out the first groups that reach `target_count` scenes without exceeding `max_count`.

    At least `min_remaining_groups` groups remain. If no group qualifies, the smallest is held out.

    Returns:
        The held-out scene indices, and the remaining groups.
    """
    held_out: list[int] = []
    remaining: list[list[int]] = []
    for visited_count, group in enumerate(groups, 1):
        leaves_enough = len(remaining) + len(groups) - visited_count >= min_remaining_groups
        if len(held_out) < target_count and len(held_out) + len(group) <= max_count and leaves_enough:
            held_out += group
        else:
            remaining.append(group)
    if not held_out and remaining:
        held_out = min(remaining, key=len)
        remaining.remove(held_out)
    return held_out, remaining


def subsample_evenly(indices: list[int], max_count: int) -> list[int]:
    """Return at most `max_count` evenly spaced elements of `indices`."""
    count = min(max_count, len(indices))
    return [indices[position * len(indices) // count] for position in range(count)]
