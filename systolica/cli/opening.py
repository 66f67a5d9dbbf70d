"""Opens the model or the program that a command's options describe."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import systolica
from systolica.cli.options import Arguments

if TYPE_CHECKING:
    from systolica.api.formats.model import Model
    from systolica.api.shapes import GivenShapes
    from systolica.isa.program import Preprocessing

NOT_FOR_LANGUAGE = (
    *("calibration", "match", "signature", "shape", "precision", "size", "mean", "deviation"),
    *("labels", "label_offset", "scheduler"),
)


def given_shapes(args: Arguments) -> "GivenShapes | None":
    """What ``--shape`` says, as ``systolica.compile`` takes it."""
    shapes: dict[str, list[int]] = dict(args.shape)
    if len(shapes) < len(args.shape) or ("" in shapes and len(shapes) > 1):
        raise systolica.Error("--shape is given several times: name another input each time")
    return shapes.get("", shapes) or None


def require_images(args: Arguments, inputs: Sequence[Path]) -> None:
    """Refuse the options for images, if neither ``inputs`` nor the calibration has any."""
    from systolica.api import files

    def holds_images(path: Path) -> bool:
        if path.is_dir():
            return bool(files.images_below(path))
        return path.suffix.lower() not in files.ARRAY_SUFFIXES

    given = filter(None, [*inputs, args.calibration])
    if (args.size or args.mean or args.deviation) and not any(map(holds_images, given)):
        raise systolica.Error(
            "--size, --mean and --deviation prepare images, and no image is given: "
            "an array goes to the model as it is"
        )


def preprocessing(args: Arguments) -> "Preprocessing":
    """What the options say about images."""
    from systolica.isa.program import Preprocessing

    return Preprocessing(args.size, args.mean, args.deviation)


def compile_model(
    args: Arguments,
    config: "systolica.Config",
    *,
    memory: str = "ideal",
    shapes_only: bool = False,
    inputs: Sequence[Path] = (),
) -> "tuple[Model, systolica.Program]":
    """The model that the options describe, and its program. ``inputs`` may decide open sizes."""
    from systolica.api import models

    if args.context is not None:
        raise systolica.Error("--context is for language models")
    model = models.open_model(
        args.model,
        match=args.match,
        calibration=args.calibration,
        images=preprocessing(args),
        shapes_only=shapes_only,
        signature=args.signature,
        shape=given_shapes(args),
        inputs=inputs,
        precision=dict(args.precision),
        weight_bits=args.weight_bits or 8,
    )
    program = model.compile(
        config,
        memory=memory,
        allow_host=args.allow_host,
        dump_ir=args.dump_ir,
        tolerance=args.tolerance,
    )
    return model, program


def open_program(
    args: Arguments, *, shapes_only: bool, inputs: Sequence[Path] = ()
) -> "tuple[Model | None, systolica.Program, systolica.Config]":
    """The model, unless the file is a program; its program; and the config to run that on."""
    from systolica.api import programs

    if not programs.is_loadable(args.model):
        config = config_for_model(args)
        model, program = compile_model(args, config, shapes_only=shapes_only, inputs=inputs)
        return model, program, config
    for_models = {
        "--calibration": args.calibration,
        "--match": args.match != "litert",
        "--signature": args.signature,
        "--shape": args.shape,
        "--dump-ir": args.dump_ir,
        "--tolerance": args.tolerance is not None,
        "--precision": args.precision,
        "--weight-bits": args.weight_bits,
        "--context": args.context,
    }
    for option, given in for_models.items():
        if given:
            raise systolica.Error(f"{option} is for models: this is a program")
    program = programs.load_for(_backend(args), args.model, args.config)
    return None, program, systolica.Config.parse(args.config or program.config)


def config_for_model(args: Arguments) -> "systolica.Config":
    """The config to compile for: that of ``--config``, or the board's own, or the default."""
    from systolica.sim.backends import config_for

    return config_for(_backend(args), args.config) or systolica.Config.parse("default")


def _backend(args: Arguments) -> str:
    """That of ``--backend``, which a command that runs nothing does not have."""
    return str(vars(args).get("backend", ""))


def is_language_model(path: Path) -> bool:
    """Whether ``path`` is a language model's checkpoint, or its program."""
    from systolica.api.language import is_checkpoint
    from systolica.isa import program_file

    return is_checkpoint(path) or program_file.is_language_model(path)


def refuse_for_language(args: Arguments) -> None:
    """Refuse the options that mean nothing for a language model."""
    given = vars(args) | {"match": vars(args).get("match", "litert") != "litert"}
    for name in NOT_FOR_LANGUAGE:
        if given.get(name):
            raise systolica.Error(f"--{name.replace('_', '-')} is not for language models")


def language_program(args: Arguments) -> "systolica.Program":
    """The program of the language model that the options describe."""
    from systolica.api.language import is_checkpoint

    refuse_for_language(args)
    if not is_checkpoint(args.model):
        return open_program(args, shapes_only=False)[1]
    return systolica.compile(
        args.model,
        config_for_model(args),
        memory=args.memory,
        weight_bits=args.weight_bits or 8,
        context=args.context,
        tolerance=args.tolerance,
        dump_ir=args.dump_ir,
    )
