import subprocess
import sys


def test_worker_imports_neither_scipy_nor_numba():
    """Every trial starts a new worker, and these imports take a second."""
    script = "import sys, raystereo.cluster.worker; print(*sorted({'numba', 'scipy', 'torch'} & sys.modules.keys()))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["torch"]
