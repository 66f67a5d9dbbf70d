"""Models that claim huge tensors. The tests of each importer damage its files in other ways."""

import os
import re
import subprocess
import sys

import pytest

from tests.test_examples_in_docs import ROOT


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap")
def test_huge_numbers_in_a_model_are_refused_under_a_memory_cap(tmp_path):
    command = [sys.executable, "-m", "tests.huge_models", tmp_path, "1"]
    environment = {**os.environ, "OPENBLAS_NUM_THREADS": "1"}  # Each thread has buffers.
    run = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    found = re.fullmatch(r"(\d+) of (\d+) refused\n", run.stdout)
    assert found, run.stdout + run.stderr
    assert int(found[1]) > int(found[2]) / 2
