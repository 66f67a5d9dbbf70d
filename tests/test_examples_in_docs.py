"""The examples in the README and the reference pages work as written."""

import re
import runpy
import shlex
from pathlib import Path

import pytest

from systolica.cli import main, parser

ROOT = Path(__file__).resolve().parents[1]


def blocks(page, language):
    text = (ROOT / "docs" / page).read_text("utf-8")
    found = re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
    assert found
    return found


def test_python_api():
    names = {}
    exec("".join(blocks("python-api.md", "python")), names)
    names["test_product"](names["device"])


def test_winograd(clone):
    exec(blocks("winograd.md", "python")[0], {})
    run_commands(blocks("winograd.md", "sh")[0])


def test_readme(capsys):
    exec("".join(blocks("../README.md", "python")), {})
    cycles, utilization = capsys.readouterr().out.split()
    assert float(utilization) == 64**3 / (int(cycles) * 16 * 16)


def test_the_readmes_commands_for_a_board_are_understood():
    for line in blocks("../README.md", "sh")[2].splitlines():
        parser().parse_args(shlex.split(line)[1:])


def test_boards(capsys):
    for line in blocks("boards.md", "sh")[0].splitlines()[1:]:
        parser().parse_args(shlex.split(line)[1:])
    exec(blocks("boards.md", "python")[0], {})
    assert capsys.readouterr().out == "4×4 array [[23]]\n"


def run_commands(block):
    for line in block.splitlines():
        if line.startswith("#"):
            continue
        command, *arguments = shlex.split(line, comments=True)
        assert (command, main(arguments)) == ("systolica", 0), line


@pytest.fixture
def clone(tmp_path, monkeypatch):
    """A folder to work in, with the checkout's models and programs."""
    for folder in ("systolica", "examples"):
        (tmp_path / folder).symlink_to(ROOT / folder)
    monkeypatch.chdir(tmp_path)


def test_command_line(clone):
    run_commands("".join(blocks("command-line.md", "sh")))
    assert "module systolica" in Path("ip/systolica.v").read_text()


@pytest.mark.parametrize(
    ("page", "written"), [("assembly.md", "dense.vcd"), ("profiling.md", "report.html")]
)
def test_commands(clone, page, written):
    run_commands(blocks(page, "sh")[0])
    assert Path(written).stat().st_size


def test_the_animation_shows_the_array_as_it_is():
    script = runpy.run_path(str(ROOT / "examples" / "animate_array.py"))
    assert script["svg"]() == (ROOT / "docs" / "array.svg").read_text("utf-8")


def test_accuracy(clone):
    exec("".join(blocks("accuracy.md", "python")), {})
    run_commands("".join(blocks("accuracy.md", "sh")))


def test_exploring(clone):
    run_commands("".join(blocks("exploring.md", "sh")))
    assert Path("designs.png").read_bytes().startswith(b"\x89PNG")
    assert len(Path("designs.csv").read_text().splitlines()) == 1 + 2 * 2 * 3
    exec("".join(blocks("exploring.md", "python")), {})


def test_memory(clone):
    run_commands("".join(blocks("memory.md", "sh")))
    exec("".join(blocks("memory.md", "python")), {})
    Path("own.toml").write_text(blocks("memory.md", "toml")[0])
    run_commands("systolica run digits.program --memory own.toml")


def test_packed_weights():
    exec("".join(blocks("weights.md", "python")), {})
