"""What a wheel holds, and what is said of the extras. ``make test-install`` installs for real."""

import ast
import importlib.metadata
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile

import pytest

from systolica import Error, extras
from tests.test_examples_in_docs import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
LINKED = "gen", "hdl", "sim", "tb"


def sources():
    """Each file of the package, by its name in an installation."""
    folders = {"systolica": "systolica"} | {name: f"systolica/{name}" for name in LINKED}
    return {
        f"{installed}/{path.relative_to(ROOT / folder).as_posix()}": path
        for folder, installed in folders.items()
        for path in (ROOT / folder).rglob("*")
        if path.is_file() and "__pycache__" not in path.parts
    }


def test_a_wheel_holds_every_file_of_the_package_and_no_other(tmp_path):
    for name in "systolica", *LINKED, "tests":
        shutil.copytree(ROOT / name, tmp_path / name, True, shutil.ignore_patterns("__pycache__"))
    for name in "pyproject.toml", "README.md", "LICENSE":
        shutil.copy(ROOT / name, tmp_path)
    build = "from setuptools import build_meta; build_meta.build_wheel('.')"
    subprocess.run([sys.executable, "-c", build], cwd=tmp_path, check=True, timeout=300)
    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == set(sources())


def test_every_import_is_a_declared_dependency():
    def plain(name):
        return re.split(r"[^\w.-]", name)[0].lower().replace("_", "-")

    declared = [PROJECT["dependencies"], *PROJECT["optional-dependencies"].values()]
    declared = {plain(requirement) for group in declared for requirement in group}
    imported = set()
    for path in (path for path in sources().values() if path.suffix == ".py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                imported.add(getattr(node, "module", node.names[0].name).partition(".")[0])
    providers = importlib.metadata.packages_distributions()
    for module in imported - sys.stdlib_module_names - {"systolica", "google"}:  # onnx's protobuf.
        assert declared & set(map(plain, providers.get(module, [module]))), module


def test_nothing_asks_for_the_project_from_an_index():
    for path in [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*.py")]:
        assert not re.search(r"pip install\s+['\"]?systolica", path.read_text("utf-8")), path


@pytest.mark.parametrize(("pip", "command"), [(True, "-m pip install"), (None, "uv pip install")])
def test_a_missing_extra_comes_with_its_command(pip, command, monkeypatch):
    monkeypatch.setattr(extras, "find_spec", lambda name: pip)
    with pytest.raises(Error) as caught, extras.needs("onnx", "reading a model"):
        raise ModuleNotFoundError("No module named 'onnx'")
    line = str(caught.value).splitlines()[-1]
    assert command in line and sys.executable in line
    assert all(repr(each) in line for each in PROJECT["optional-dependencies"]["onnx"])
