"""The ``systolica`` command: parse, call, print.

A command imports what it needs when it runs, so that ``--help`` is instant.
"""

import argparse
import os
import signal
import sys
from collections.abc import Sequence

import systolica
from systolica.cli import (
    area,
    build,
    demo,
    doctor,
    evaluate,
    explore,
    generate,
    hardware,
    profile,
    programs,
    run,
)
from systolica.cli.display import showing_progress
from systolica.cli.termination import SIGNALLED, exit_on_sigterm
from systolica.errors import require_posix

GROUPS = demo, run, generate, evaluate, profile, explore, programs, hardware, area, build, doctor
"""The modules with the commands, in the order of the help."""
FAILED = 1
BAD_INPUT = 2


def parser() -> argparse.ArgumentParser:
    """The parser of all commands. Each sets ``command`` to the function that carries it out."""
    top = argparse.ArgumentParser(
        prog="systolica",
        description="TPU v1 in Amaranth HDL. Start with `systolica demo`.",
        epilog="Exit status: 0 done, 1 a check failed or the hardware faulted, 2 bad input.",
    )
    top.add_argument("--version", action="version", version=f"systolica {systolica.__version__}")
    commands = top.add_subparsers(title="commands", metavar="COMMAND")
    for group in GROUPS:
        group.add_commands(commands)
    return top


def main(arguments: Sequence[str] | None = None) -> int:
    """Carry out a command, and return the exit status."""
    try:
        require_posix()
        top = parser()
        args = top.parse_args(arguments)
        if "command" not in args:
            top.print_help(sys.stderr)
            return BAD_INPUT
        with showing_progress():
            long_text = args.command(args)
        # A pager may hold the text up for long, and that is no work to report.
        print(long_text or "", end="")
        sys.stdout.flush()
    except systolica.MachineError as error:
        return _fail(str(error), FAILED)
    except BrokenPipeError:
        # The reader has left, as `head` does. Python must not try to flush at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return SIGNALLED + signal.SIGPIPE
    except (systolica.Error, OSError) as error:
        return _fail(str(error), BAD_INPUT)
    except MemoryError:
        return _fail("not enough memory", BAD_INPUT)
    except KeyboardInterrupt:
        return _fail("interrupted", SIGNALLED + signal.SIGINT)
    return 0


def script() -> None:
    """The command as a process of its own. ``kill`` cleans up as Ctrl-C does."""
    if os.name == "posix":
        exit_on_sigterm()
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    sys.exit(main())


def _fail(message: str, status: int) -> int:
    print(f"systolica: {message}", file=sys.stderr)
    return status
