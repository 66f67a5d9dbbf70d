"""The ``systolica_device`` fixture, which pytest finds wherever the package is installed."""

import pytest

import systolica


def pytest_addoption(parser: pytest.Parser) -> None:
    """Let pytest's command line choose the device."""
    group = parser.getgroup("systolica")
    group.addoption(
        "--systolica-backend",
        default="verilator",
        metavar="BACKEND",
        help="back end of the systolica_device fixture (default: verilator)",
    )
    group.addoption(
        "--systolica-config",
        metavar="CONFIG",
        help="its config: a preset, ROWSxCOLS or a TOML file (default: a board's own, or default)",
    )


@pytest.fixture(scope="session")
def _systolica_session_device(pytestconfig: pytest.Config) -> "systolica.Device":
    option = pytestconfig.option
    return systolica.Device(option.systolica_config, option.systolica_backend)


@pytest.fixture
def systolica_device(_systolica_session_device: "systolica.Device") -> "systolica.Device":
    """A freshly reset device, as ``--systolica-config`` and ``--systolica-backend`` say."""
    _systolica_session_device.reset()
    return _systolica_session_device
