"""The options that several commands share."""

import argparse
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeAlias

Commands: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"
Arguments = argparse.Namespace


def command(
    commands: Commands, name: str, function: Callable[[Arguments], str | None]
) -> argparse.ArgumentParser:
    """Add a command. Its ``function`` has its help as docstring, and may return text to print."""
    parser = commands.add_parser(name, help=function.__doc__, description=function.__doc__)
    parser.set_defaults(command=function)
    return parser


def add_config(parser: argparse.ArgumentParser, default: str | None = "default") -> None:
    """``--config``. With no ``default``, a board, a program or a source may bring its own."""
    parser.add_argument(
        "--config",
        default=default,
        metavar="C",
        help="tiny (4x4), small (8x8), default (16x16), fast (32x16), tpu-v1 (256x256), "
        "asic, zynq-7020, ulx3s-85f, ulx3s-25f, block-ram, ROWSxCOLS or a TOML file",
    )


def add_memory(parser: argparse.ArgumentParser, purpose: str = "behind the two ports") -> None:
    """``--memory``."""
    parser.add_argument(
        "--memory",
        default="ideal",
        metavar="M",
        help=f"{purpose}: ideal (the default), shared, ddr, sdram, a ULX3S board or a TOML file",
    )


def add_backend(parser: argparse.ArgumentParser) -> None:
    """``--backend``."""
    parser.add_argument(
        "--backend",
        default="verilator",
        metavar="B",
        help="verilator (the default), amaranth, icarus, golden (values, no cycles), "
        "timing (estimated cycles, no values), or a board's serial port, such as /dev/ttyUSB0 or simulated://ulx3s-25f",
    )


def add_scheduler(parser: argparse.ArgumentParser) -> None:
    """``--scheduler``, for ``executors.cluster``."""
    parser.add_argument(
        "--scheduler",
        metavar="ADDRESS",
        help="of a Dask cluster to work on, such as tcp://HOST:8786 (default: the local cores)",
    )


def add_allow_clipping(parser: argparse.ArgumentParser) -> None:
    """``--allow-clipping``."""
    parser.add_argument(
        "--allow-clipping",
        action="store_true",
        help="accept floats that lie mostly outside the range of their input",
    )


def add_output(parser: argparse.ArgumentParser, metavar: str) -> None:
    """The ``-o`` that a command cannot do without."""
    parser.add_argument(
        "-o", "--output", type=Path, required=True, metavar=metavar, help="where to write"
    )


def add_graph_options(parser: argparse.ArgumentParser) -> None:
    """The options that say which graph a model's file stands for."""
    parser.add_argument(
        "--signature", metavar="NAME", help="of a .tflite with several (default: serving_default)"
    )
    parser.add_argument(
        "--shape",
        type=named_shape,
        action="append",
        default=[],
        metavar="[NAME=]1,H,W,3",
        help="of an input with open sizes (default: that of the calibration samples or the input)",
    )
    parser.add_argument(
        "--allow-host",
        action="store_true",
        help="accept a model that leaves most of its multiply-accumulates to the host",
    )


def add_quantising(parser: argparse.ArgumentParser) -> None:
    """The options that a language model takes too."""
    parser.add_argument(
        "--tolerance",
        type=share,
        metavar="X",
        help="how far the outputs may be from the original model's (default: 0.25, or 25%%; "
        "with 4-bit weights 0.35)",
    )
    parser.add_argument(
        "--weight-bits",
        type=int,
        choices=(8, 4),
        help="with 4, the large layers of a float model get 4-bit weights (default: 8)",
    )
    parser.add_argument(
        "--context",
        type=int,
        metavar="N",
        help="the most tokens in a language model's text (default: 2048, or its limit if less)",
    )


def add_model_options(parser: argparse.ArgumentParser) -> None:
    """The options that ``opening.compile_model`` reads."""
    add_graph_options(parser)
    parser.add_argument(
        "--dump-ir", type=Path, metavar="DIR", help="write the model after each compiler stage"
    )
    parser.add_argument(
        "--match",
        default="litert",
        type=str.lower,
        metavar="RUNTIME",
        help="whose rounding a .tflite model gets: litert (the default) or tflite-micro",
    )
    parser.add_argument(
        "--calibration",
        type=Path,
        metavar="X",
        help="samples with which to quantise a float model: .npy, .npz or a folder of images",
    )
    add_quantising(parser)
    parser.add_argument(
        "--precision",
        type=pinned_precision,
        action="append",
        default=[],
        metavar="PATTERN=BITS",
        help="give 8 or 16 bits to the layers of a float model whose name or operator matches; "
        "32 leaves them to the host, in float",
    )
    images = parser.add_argument_group(
        "images",
        "Pixels span the input's range. With --mean or --deviation, the input is (pixel - mean) / "
        "deviation, for pixels from 0 to 255. A program keeps those that it was compiled with.",
    )
    images.add_argument(
        "--size",
        type=int,
        metavar="N",
        help="scale the shorter side to N and crop the centre (default: stretch to fit)",
    )
    each = "one number, or one for each channel"
    images.add_argument("--mean", type=numbers, metavar="R,G,B", help=each)
    images.add_argument("--deviation", "--std", type=numbers, metavar="R,G,B", help=each)


def numbers(text: str) -> list[float]:
    """Numbers with commas between them."""
    return [float(part) for part in text.split(",")]


def share(text: str) -> float:
    """A share that is not negative, as ``0.3`` or ``30%``."""
    value = float(text[:-1]) / 100 if text.endswith("%") else float(text)
    if not value >= 0:
        raise argparse.ArgumentTypeError(f"expected the like of 0.3 or 30%, got {text!r}")
    return value


def pinned_precision(text: str) -> tuple[str, int]:
    """The pattern and the bits in ``Softmax=16``."""
    pattern, _, bits = text.rpartition("=")
    if not pattern or bits.strip() not in ("8", "16", "32"):
        raise argparse.ArgumentTypeError(f"expected PATTERN=8, =16 or =32, got {text!r}")
    return pattern, int(bits)


def named_shape(text: str) -> tuple[str, list[int]]:
    """The name and the sizes in ``image=1,224,224,3``. The name may be left out."""
    name, _, sizes = text.rpartition("=")
    try:
        return name, [int(size) for size in re.split("[,x×]", sizes.strip("[]() ").lower())]
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"expected the like of 1,224,224,3 or image=1,224,224,3, got {text!r}"
        ) from None


def require_outputs(
    args: Arguments, outputs: Sequence[Path | None], inputs: Sequence[Path | None]
) -> None:
    """Refuse, before any work, outputs that cannot be written or that would overwrite an input.

    The files of ``--config``, ``--memory`` and ``--calibration`` count as inputs too. So do the
    samples in a folder, the files of a checkpoint, and those with an ONNX model's weights.
    """
    from systolica import output
    from systolica.api import files
    from systolica.api.formats.external_data import external_data
    from systolica.api.language import checkpoint_files

    read = [path for path in [*inputs, vars(args).get("calibration")] if path]
    for spec in args.config, vars(args).get("memory"):
        if spec and Path(spec).is_file():
            read.append(Path(spec))
    if any(path and path.exists() for path in outputs):  # A new file overwrites nothing.
        for path in list(read):
            read += files.samples_below(path) if path.is_dir() else external_data(path)
            read += checkpoint_files(path)
    output.require_distinct([*outputs, vars(args).get("dump_ir")], read)
    for path in filter(None, outputs):
        output.require_writable(path)


def require_config_kept(args: Arguments) -> None:
    """Refuse an output folder whose ``systolica.toml`` is the file that ``--config`` names."""
    from systolica import output

    if args.config:
        output.require_distinct([args.output / "systolica.toml"], [Path(args.config)])
