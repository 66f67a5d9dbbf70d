"""No tool outlives the process that ran it."""

import os
import select
import signal
import subprocess
import sys

import pytest

from systolica import processes
from systolica.errors import Error

PATIENCE = 60
# Like make, the tool starts a compiler. Both hold the named pipe open for as long as they live.
TOOL = 'exec 3>"$0"; sleep 600 & echo started >&3; wait'
RUN = "import sys; from systolica.processes import run; run(sys.argv[1:])"
BUSY_BOARD = """
import sys
from systolica.sim.board.protocol_simulated import Serial
Serial.simulator = lambda self: sys.argv[1]
Serial("simulated://ecpix5-85f")
"""


def kill_and_await_silence(command, folder, number):
    os.mkfifo(folder / "pipe")
    with subprocess.Popen(
        command,
        stderr=subprocess.DEVNULL,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        pipe = os.open(folder / "pipe", os.O_RDONLY | os.O_NONBLOCK)
        try:
            assert select.select([pipe], [], [], PATIENCE)[0]
            assert os.read(pipe, 99) == b"started\n"
            process.send_signal(number)
            assert select.select([pipe], [], [], PATIENCE)[0]
            assert os.read(pipe, 99) == b""
        finally:
            process.kill()
            os.close(pipe)


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_compiler_outlives_a_killed_build(tmp_path, number, nested):
    command = [sys.executable, "-c", RUN] * (1 + nested) + ["sh", "-c", TOOL, tmp_path / "pipe"]
    kill_and_await_silence(command, tmp_path, number)


def test_no_busy_board_outlives_a_killed_process(tmp_path):
    harness = tmp_path / "harness"
    harness.write_text('#!/bin/sh\nexec 3>"${0%/*}/pipe"; echo started >&3; sleep 600\n')
    harness.chmod(0o700)
    kill_and_await_silence([sys.executable, "-c", BUSY_BOARD, harness], tmp_path, signal.SIGKILL)


@pytest.mark.parametrize(
    ("script", "message"), [("exit('went wrong')", "went wrong"), ("exit(3)", "status 3")]
)
def test_a_failed_command_says_why(script, message):
    with pytest.raises(Error, match=message):
        processes.run([sys.executable, "-c", script])
