"""The command as a process: its files, its progress and its end."""

import os
import resource
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from PIL import Image

from systolica.cli import display
from systolica.progress import stage


@pytest.mark.parametrize(
    "line",
    [
        "run digits.tflite -i digits.npy -o digits.npy",
        "run digits.tflite -i digits.npy -o hard.npy",
        "run digits.tflite -i digits.npy --vcd soft.npy",
        "run digits.tflite --labels labels.txt --vcd ip/../labels.txt",
        "run digits.tflite -o y.npy --vcd y.npy",
        "compile digits.tflite --calibration digits.npy -o digits.npy",
        "compile digits.tflite --calibration ip -o ip/a.png",
        "compile digits.tflite --config ip/systolica.toml -o ip/systolica.toml",
        "profile digits.tflite --trace digits.tflite",
        "explore digits.tflite --csv a.png --plot a.png",
        "verilog --config ip/systolica.toml -o ip",
    ],
)
def test_no_output_overwrites_an_input_or_another_output(systolica, line):
    os.link("digits.npy", "hard.npy")
    os.symlink("digits.npy", "soft.npy")
    Path("ip").mkdir()
    Path("ip/systolica.toml").write_text("rows = 4")
    Path("labels.txt").write_text("\n".join("0123456789"))
    Image.new("L", (8, 8)).save("ip/a.png")
    before = {path: path.read_bytes() for path in Path().rglob("*.*")}
    assert "it would overwrite" in systolica(line, 2).err
    assert {path: path.read_bytes() for path in Path().rglob("*.*")} == before


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("run digits.tflite -i digits.npy --backend golden -o", "y.npy"),
        ("run digits.tflite -i digits.npy --backend golden -o", "y.npz"),
        ("compile digits.tflite -o", "p.program"),
        ("compile digits.tflite -o", "p.c"),
        ("profile digits.tflite --backend timing --trace", "t.json"),
        ("explore digits.tflite --arrays 8x8 --buffers 64 --bandwidths 8 --csv", "d.csv"),
    ],
)
def test_a_full_disk_leaves_the_old_file(systolica, line, name):
    Path(name).write_text("old")
    before = set(Path().iterdir())
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    # Room for the header of a .npy file, but not for its values.
    resource.setrlimit(resource.RLIMIT_FSIZE, (150, limits[1]))
    try:
        error = systolica(f"{line} {name}", 2).err
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert f"cannot write {name}: File too large" in error
    assert Path(name).read_text() == "old"
    assert set(Path().iterdir()) == before


def test_a_private_file_stays_private_when_it_is_replaced(systolica):
    Path("y.npy").touch(0o600)
    systolica("run digits.tflite --backend golden -o y.npy")
    status = Path("y.npy").stat()
    assert status.st_size
    assert status.st_mode & 0o777 == 0o600


class Screen:
    """Stands in for stderr, and lets a test wait for some text."""

    def __init__(self, terminal):
        self.isatty = lambda: terminal
        self.text = ""
        self.changed = threading.Condition()

    def write(self, text):
        with self.changed:
            self.text += text
            self.changed.notify()

    def flush(self):
        pass

    def shows(self, text):
        with self.changed:
            return self.changed.wait_for(lambda: text in self.text, timeout=30)


@pytest.mark.parametrize("terminal", [False, True])
def test_slow_steps_are_announced(monkeypatch, terminal):
    for name in ("SECONDS_BETWEEN_LINES", "SECONDS_BEFORE_BAR", "SECONDS_BETWEEN_LOOKS"):
        monkeypatch.setattr(display, name, 0.01)
    screen = Screen(terminal)
    monkeypatch.setattr(sys, "stderr", screen)
    with display.showing_progress():
        assert screen.shows("Working")
        with stage("Calibrating") as progress:
            assert screen.shows("Calibrating")
            progress(0.4)
            assert screen.shows("40%")
    assert ("\r" in screen.text) == terminal


def test_sigterm_ends_a_command_that_is_deep_in_a_library():
    source = (
        "import hashlib, sys\n"
        "from systolica.cli.termination import exit_on_sigterm\n"
        "exit_on_sigterm()\n"
        "try:\n"
        "    print(flush=True)\n"
        "    hashlib.pbkdf2_hmac('sha512', b'', b'', 2**31 - 1)\n"
        "finally:\n"
        "    hashlib.pbkdf2_hmac('sha512', b'', b'', 2**31 - 1)\n"
    )
    with subprocess.Popen([sys.executable, "-c", source], stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            process.terminate()
            assert process.wait(timeout=30) == 128 + signal.SIGTERM
        finally:
            process.kill()


def test_windows_is_sent_to_wsl(systolica, monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    assert "WSL" in systolica("demo", 2).err
