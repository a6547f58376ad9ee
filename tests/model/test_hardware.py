import numpy as np
import pytest
import torch

import raystereo
from raystereo.model.hardware import map_in_threads, use_deterministic_algorithms


@pytest.fixture
def two_threads():
    original_count = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(original_count)


def test_map_in_threads_keeps_the_order_and_raises_the_first_error(two_threads):
    assert map_in_threads(pow, range(50), [2] * 50) == [base**2 for base in range(50)]
    with pytest.raises(ValueError, match="first"):
        map_in_threads(int, ["1", "first", "second"])


@pytest.mark.parametrize(("size", "expected_threads"), [((96, 160), 1), ((192, 256), 2)])
def test_predict_uses_one_thread_for_small_images_and_restores_thread_count(two_threads, size, expected_threads):
    predictor, thread_counts = raystereo.load("stereo"), set()
    predictor.model.net.register_forward_pre_hook(lambda *_: thread_counts.add(torch.get_num_threads()))
    predictor.predict(*np.random.default_rng(0).random((2, *size), np.float32))
    assert (thread_counts, torch.get_num_threads()) == ({expected_threads}, 2)


def test_use_deterministic_algorithms_restores_flags_after_each_call():
    def get_flags():
        return torch.are_deterministic_algorithms_enabled(), torch.utils.deterministic.fill_uninitialized_memory

    get_flags_in_context = use_deterministic_algorithms()(get_flags)
    assert [get_flags_in_context(), get_flags(), get_flags_in_context(), get_flags()] == [
        (True, False),
        (False, True),
    ] * 2
