"""Programs from files that need no compiler: saved ones, and assembly."""

from pathlib import Path

from systolica.api.device import require_config
from systolica.api.files import as_path, read_text, reading
from systolica.errors import Error
from systolica.isa import assembly, program_file
from systolica.isa.config import Config
from systolica.isa.program import Program
from systolica.progress import stage
from systolica.sim.backends import config_for

ASSEMBLY_SUFFIXES = (".s", ".asm")
MODEL_SUFFIXES = (".tflite", ".onnx")


def is_loadable(path: Path) -> bool:
    """Whether ``path`` is for :func:`load`, and not a model."""
    return program_file.is_program(path) or path.suffix.lower() in ASSEMBLY_SUFFIXES


def load(path: str | Path, config: Config | str | Path | None = None) -> Program:
    """Read a program from a file.

    Args:
        path: A program that ``save`` or ``systolica compile`` wrote, in this release or an earlier
            one; or an assembly source (``.s``, ``.asm``).
        config: The config that the program must be for. By default the file brings its own.

    Returns:
        The program, for ``Device.run``.

    Raises:
        Error: The file cannot be read, is damaged, or is for other hardware than ``config``.

    Example:
        ``program = systolica.load("digits.program")``
    """
    path = as_path(path)
    if path.suffix.lower() in ASSEMBLY_SUFFIXES and not program_file.is_program(path):
        return assemble_file(path, config)
    if path.suffix.lower() in MODEL_SUFFIXES and not program_file.is_program(path):
        raise Error(f"{path}: a model, not a program: compile it first")
    with stage("Loading the program"):
        program = program_file.load(path)
    if config is not None:
        wanted = Config.parse(config)
        with reading(path):
            require_config(program, wanted)
    return program


def load_for(backend: str, path: Path, config: Config | str | Path | None) -> Program:
    """As :func:`load`. On a board, assembly takes its config, and a program must have that."""
    if not program_file.is_program(path):
        return load(path, config_for(backend, config))
    program = load(path, config)
    config_for(backend, program.config)
    return program


def assemble_file(path: Path, config: Config | str | Path | None) -> Program:
    """The program of the source in ``path``."""
    with reading(path):
        text = read_text(path)
    return assembly.assemble(text, None if config is None else Config.parse(config), str(path))
