"""Other builds of the Verilated system, and running the tests of the whole core on one."""

import contextlib
import io
import os
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from pathlib import Path
from unittest import mock

import pytest

from systolica.errors import Error
from systolica.isa.config import Config
from systolica.sim.rtl import builds, verilator
from systolica.sim.rtl.process import harness_defines
from systolica.sim.rtl.verilator import VerilatorSimulation
from systolica.sim.settings import Options
from verify import bench
from verify.bench import Design

ROOT = Path(__file__).resolve().parents[1]
LONG_TESTS = "winograd", "packed", "control", "faults", "speed", "limits", "arithmetic", "endurance"
TESTS = [
    *(ROOT / "tests" / "hdl" / f"test_{name}.py" for name in ("corners", "core")),
    *(ROOT / "verify" / "tests" / f"test_{name}.py" for name in LONG_TESTS),
]
"""The tests of the whole core, in the order that finds most for least."""


def build(
    config: Config,
    write: Callable[[Path], None],
    optimise: int,
    flags: Sequence[str] = (),
    more_key: Sequence[str | Path] = (),
    harness: Path = verilator.HARNESS,
) -> Path:
    """A simulator of what ``write`` puts in a folder, at the C++ compiler's level ``optimise``."""
    make = ["-MAKEFLAGS", f"OPT_FAST=-O{optimise}", "-MAKEFLAGS", "VM_PARALLEL_BUILDS=0"]
    key = [*builds.design_key(config), *more_key]
    return verilator.compile_design(write, key, harness, harness_defines(config), [*flags, *make])


def _write_bench(design: Design, folder: Path) -> None:
    parts = ((design.sources() / name).read_text() for name in ("system.v", bench.MODULES))
    (folder / "system.v").write_text("".join(parts))


def build_bench(
    design: Design,
    write: Callable[[Path], None] | None = None,
    flags: Sequence[str] = (),
    *,
    more_key: Sequence[str | Path] = (),
    harness: Path = verilator.HARNESS,
) -> Path:
    """A simulator of ``design``, or of the variant that ``write`` puts in a folder."""
    write = write or partial(_write_bench, design)
    return build(design.config, write, 1, flags, [Path(bench.__file__), *more_key], harness)


@cache
def _quick_build(config: Config) -> Path:
    return build(config, partial(builds.write_system, config, initial_values=False), 0)


_ordinary_build = cache(verilator.build)


class OrdinaryBuild(VerilatorSimulation):
    """The build that users run. It is looked up once, since that takes as long as a short case."""

    def _command(self, config: Config, options: Options) -> list[str]:
        return [str(_ordinary_build(config.hardware))]


class QuickBuild(VerilatorSimulation):
    """Without the C++ compiler's optimiser, which would take longer than a config's cases do."""

    def _command(self, config: Config, options: Options) -> list[str]:
        return [str(_quick_build(config.hardware))]


class Bench(VerilatorSimulation):
    """One process of a bench's simulator, which serves test after test."""

    def __init__(self, design: Design, *command: object, random_state: bool = True) -> None:
        self._words = list(map(str, command))
        super().__init__(design.config, Options(random_state=random_state))

    def _command(self, config: Config, options: Options) -> list[str]:
        return self._words

    def close(self) -> None:
        """Stay up for the next test."""

    def wait_for_exit(self) -> None:
        """End the harness's input, and give it all the time that it then needs."""
        self._commands.close()
        self._answers.read()

    @contextlib.contextmanager
    def in_verilators_place(self) -> Iterator[None]:
        """Be every Verilator simulation for a while, and then end."""
        try:
            with mock.patch.object(verilator, "VerilatorSimulation", lambda *_: self):
                yield
        finally:
            super().close()


class _Loop:
    """A plugin for pytest that hands each test with ``fixture`` to ``use``."""

    def __init__(self, fixture: str, use: Callable[[str, Callable[[], bool]], None]) -> None:
        self._fixture = fixture
        self._use = use
        self._failed = False
        self.error: Error | None = None

    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        if session.testsfailed:
            raise session.Interrupted("a file of tests cannot be imported")
        try:
            for test in session.items:
                if isinstance(test, pytest.Function) and self._fixture in test.fixturenames:
                    self._use(test.nodeid, partial(self._fails, test))
        except Error as error:
            self.error = error
        return True

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._failed |= report.failed

    def _fails(self, test: pytest.Function) -> bool:
        self._failed = False
        test.ihook.pytest_runtest_protocol(item=test, nextitem=None)
        return self._failed


def each_test(
    design: Design, use: Callable[[str, Callable[[], bool]], None], markers: str = ""
) -> None:
    """Give ``use`` each test's name, and a function that runs it and says whether it fails.

    The tests are those with the fixture of ``design``, which need no other simulator than its own.
    ``markers`` selects the tests, as pytest's ``-m`` does.
    """
    options = ["--tb=no", "-p", "no:cacheprovider", "-m", markers]
    loop = _Loop(design.name, use)
    output = io.StringIO()
    with (
        mock.patch.dict(os.environ, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1"),
        contextlib.redirect_stdout(output),
    ):
        status = pytest.main([*map(str, TESTS), *options], [loop])
    if loop.error:
        raise loop.error
    if status not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
        raise Error(f"pytest ended with {status!r}:\n{output.getvalue()}")
