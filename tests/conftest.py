import os
from pathlib import Path

import pytest
import torch

import raystereo
from tests.support.aws import start_mock_aws
from tests.support.faults import INTERRUPTIBLE
from tests.support.studies import TINY, copy_study, read_comparable_tables

os.environ["RAY_ADDRESS"] = "local"  # never connect to the user's cluster
# One thread, in child processes too: the thread count changes rounding, and test files run in parallel.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)


def pytest_configure(config):
    if config.option.markexpr != "gpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # the other tests expect CPU rounding, and no GPU in Ray


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and not os.environ.get("RAYSTEREO_SLOW_TESTS"):
        pytest.skip("set RAYSTEREO_SLOW_TESTS=1 to run it")
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("`make test-gpu` runs it, on a machine with a GPU")


@pytest.fixture(scope="session", autouse=True)
def isolated_cache(tmp_path_factory):
    os.environ["RAYSTEREO_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ.pop("RAYSTEREO_STUDIES", None)


@pytest.fixture(scope="session")
def aws(tmp_path_factory):
    """A mock of AWS with the bucket `studies`, used by this process and its children."""
    with start_mock_aws(tmp_path_factory.mktemp("aws")) as mock, pytest.MonkeyPatch.context() as patch:
        for name, value in mock.environment.items():
            patch.setenv(name, value)
        yield mock


@pytest.fixture(scope="session")
def real_data():
    """The directory of public datasets that cannot be distributed with the project."""
    if configured := os.environ.get("RAYSTEREO_TEST_DATA"):
        return Path(configured)
    default = Path(__file__).parents[2] / "shared" / "data"
    return default if default.is_dir() else pytest.skip("set RAYSTEREO_TEST_DATA to run the tests on real data")


@pytest.fixture(scope="session")
def glass_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("glass")
    raystereo.render(directory, 10, glass=True, size="64x32")
    return directory


@pytest.fixture(scope="session")
def opaque_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("opaque")
    raystereo.render(directory, 6, size="64x32")
    return directory


@pytest.fixture(scope="session")
def study(tmp_path_factory):
    """A complete study. Copy it before modifying it."""
    directory = tmp_path_factory.mktemp("study")
    raystereo.train("smoke", TINY, directory)
    return directory


@pytest.fixture(scope="session")
def uninterrupted_tables(study, tmp_path_factory):
    """The tables of the `INTERRUPTIBLE` study, from a run without faults."""
    directory = copy_study(study, tmp_path_factory.mktemp("uninterrupted"))
    raystereo.train("smoke", INTERRUPTIBLE, directory)
    return read_comparable_tables(directory)
