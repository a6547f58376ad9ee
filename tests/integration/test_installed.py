"""The last commit of the checkout, installed outside it from a wheel and from git."""

import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.support.environments import OFFLINE_PIP, create_venv
from tests.support.studies import ROOT, TINY, read_study_table

GIT_URL = f"git+{ROOT.as_uri()}"


@dataclass(frozen=True)
class Installation:
    directory: Path  # contains the venv, and is the working directory

    def run(self, program, *arguments):
        env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | OFFLINE_PIP
        command = [self.directory / "venv" / "bin" / program, *arguments]
        result = subprocess.run(command, cwd=self.directory, env=env, capture_output=True, text=True, timeout=900)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def read_files(self):
        """Return the content of the installed packages and programs by relative path, without the venv's own path."""
        venv = self.directory / "venv"
        paths = [venv / "bin" / "raystereo", *venv.glob("lib/*/site-packages/raystereo*/**/*")]
        return {
            path.relative_to(venv): path.read_bytes().replace(bytes(venv), b"")
            for path in paths
            if path.is_file() and path.parent.name != "__pycache__" and path.name not in ("RECORD", "direct_url.json")
        }


def install_package(directory, source):
    create_venv(directory / "venv")
    installation, requirement = Installation(directory), GIT_URL
    if source == "wheel":
        installation.run("pip", "wheel", "--no-deps", GIT_URL)
        (requirement,) = directory.glob("*.whl")
    installation.run("pip", "install", "--ignore-installed", "--no-deps", requirement)
    return installation


@pytest.fixture(scope="module")
def installations(tmp_path_factory):
    return {source: install_package(tmp_path_factory.mktemp(source), source) for source in ("wheel", "git")}


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_import_finds_the_installed_package(installations, source):
    installation = installations[source]
    assert str(installation.directory) in installation.run("python", "-c", "import raystereo as r; print(r.__file__)")


def test_git_and_wheel_install_identical_files(installations):
    """So the tests below, which use the wheel, also hold for an installation from git."""
    wheel_files, git_files = (installations[source].read_files() for source in ("wheel", "git"))
    assert any(path.suffix == ".safetensors" for path in wheel_files)
    assert [path for path in wheel_files | git_files if wheel_files.get(path) != git_files.get(path)] == []


def test_installed_ablate_completes_a_study(installations):
    installation = installations["wheel"]
    installation.run("raystereo", "ablate", "smoke", *TINY, "space.scenes=3", "space.light=polarized")
    assert read_study_table(installation.directory / "studies" / "smoke")[0]["status"] == "done"


def test_installed_predict_finds_the_shipped_weights(installations, glass_directory, tmp_path):
    installations["wheel"].run("raystereo", "predict", "polarized", glass_directory, "--out", tmp_path / "result")
    assert len(list(tmp_path.glob("result/*/disparity.pfm"))) == 10


def test_installed_check_accepts_a_valid_dataset(installations, glass_directory):
    assert "Check passed" in installations["wheel"].run("raystereo", "check", glass_directory)
