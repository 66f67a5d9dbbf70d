"""Fixtures for the whole suite."""

import gc
import os
from pathlib import Path

import pytest

from systolica.sim.rtl.toolchain import cache_folder
from tests import real_models

BESIDE_THE_CLONE = Path(__file__).resolve().parents[2] / "shared" / "models"


def pytest_collection_finish():
    """Spare the garbage collector its many walks through all tests and the modules they import."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(scope="session")
def shared_models():
    """A folder with the published models of ``real_models.tsv``. Offline, tests of them skip."""
    if BESIDE_THE_CLONE.is_dir() and not os.environ.get(real_models.FOLDER_VARIABLE):
        return BESIDE_THE_CLONE
    try:
        return real_models.find_folder(real_models.MODELS, cache_folder() / "test-models")
    except real_models.Unavailable as reason:
        give_up = pytest.fail if os.environ.get(real_models.REQUIRED_VARIABLE) else pytest.skip
        give_up(str(reason))


@pytest.fixture
def scheduler():
    """The address of a Dask cluster of one worker process, on this machine's loopback."""
    distributed = pytest.importorskip("distributed")
    with distributed.LocalCluster(
        n_workers=1,
        threads_per_worker=2,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        worker_dashboard_address="127.0.0.1:0",
    ) as cluster:
        yield cluster.scheduler_address
