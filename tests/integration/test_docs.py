"""The manual's `sh`, `python` and `yaml` examples run, and its links resolve."""

import re
import shlex
import shutil

import pytest

from raystereo.data.encoding import to_srgb
from raystereo.data.reader.images import write_image
from raystereo.simulator.scenes import render_opaque_scene
from raystereo.study.config import load_settings
from tests.support.forked_cli import run_forked_cli
from tests.support.studies import ROOT

pytestmark = pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda p: p.name
)


def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "examples", tmp_path, dirs_exist_ok=True))
    views = render_opaque_scene("96x64", 0, 0).views["unpolarized"]
    for name, view in zip(("left.png", "right.png"), views, strict=False):
        write_image(tmp_path / name, to_srgb(view))
    for language, code in re.findall(r"^```(sh|python|yaml)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL):
        if language == "python":
            exec(code, {})
        elif language == "yaml":
            (tmp_path / "example.yaml").write_text(code)
            assert load_settings("example.yaml").space.list_trial_keys()
        else:
            for line in code.splitlines():
                program, *arguments = shlex.split(line, comments=True)
                assert (program, run_forked_cli(arguments)) == ("raystereo", 0), line


def test_lists_in_commands_are_quoted(page):
    """zsh, the default shell of macOS, treats unquoted brackets as a glob pattern and does not run the command."""
    commands = re.findall(r"^(?:python|raystereo) .*", page.read_text(), re.MULTILINE)
    assert [command for command in commands if re.search(r" [\w.]+=\[", command)] == []


def test_links_resolve(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.is_file()
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
