"""``systolica run``."""

from pathlib import Path
from typing import TYPE_CHECKING

import systolica
from systolica.cli import opening, options
from systolica.cli.options import Arguments, Commands

if TYPE_CHECKING:
    from systolica.api.formats.model import Model
    from systolica.api.samples import Arrays
    from systolica.cli.run_report import Run


def add_commands(commands: Commands) -> None:
    """``run``."""
    parser = options.command(commands, "run", run)
    add = parser.add_argument
    add(
        "model",
        type=Path,
        metavar="MODEL",
        help=".tflite, .onnx, a topology (.csv), a program, or assembly (.s)",
    )
    add(
        "-i",
        "--input",
        type=Path,
        action="append",
        default=[],
        metavar="X",
        help="a .npy file or an image for each input in turn, or a .npz file with inputs by name; "
        "one more leading axis stacks samples, as does a folder (default: seeded random input)",
    )
    add("-o", "--output", type=Path, metavar="Y", help=".npy for the first output, .npz for all")
    options.add_config(parser, default=None)
    options.add_memory(parser)
    options.add_backend(parser)
    add(
        "--check",
        action="store_true",
        help="compare with the golden model, the reference runtime and the original model",
    )
    add("--json", action="store_true", help="print the report as one JSON object")
    add("--vcd", type=Path, metavar="FILE", help="write the waveform")
    add("--labels", type=Path, metavar="FILE", help="class names, one to a line: show the top five")
    add(
        "--state",
        choices=("carry", "reset"),
        type=str.lower,
        help="for a model with state: whether a stack is one stream (carry) or separate samples",
    )
    options.add_allow_clipping(parser)
    options.add_model_options(parser)


def run(args: Arguments) -> None:
    """Run a model or a program, and report its outputs and cycles."""
    from systolica.api import files, images, samples
    from systolica.api.result import NO_VALUES
    from systolica.cli import run_report
    from systolica.sim.backends import canonical, is_port

    estimating = canonical(args.backend) == "timing"
    if estimating and (args.output or args.labels or args.check):
        raise systolica.Error("timing gives no values, for --output, --labels or --check")
    _refuse_misfits(args)
    options.require_outputs(args, [args.output, args.vcd], [args.model, args.labels, *args.input])
    model, program, config = opening.open_program(args, shapes_only=estimating, inputs=args.input)
    if program.shapes_only and (args.output or args.labels or args.check):
        raise systolica.Error(NO_VALUES)
    settings = images.override(program.images, opening.preprocessing(args))
    if args.input:
        inputs = files.read_inputs(args.input, program.inputs, settings)
        if not estimating:
            _refuse_doubtful_stack(args, model, program, inputs)
    else:
        inputs = [] if estimating else samples.random(program.inputs)
    if (args.output or args.labels) and not program.outputs:
        raise systolica.Error(f"{args.model} has no output for --output or --labels")
    labels = files.read_labels(args.labels, program.outputs[0]) if args.labels else None
    device = systolica.Device(config, args.backend, memory=args.memory, vcd=args.vcd)
    if args.check and model is None and device.backend == "golden":
        raise systolica.Error(
            "a program on the golden model has nothing to be checked against: "
            "run it on another back end, or give the model that it came from"
        )

    state = args.state or "carry"
    with device:
        result = device.run(program, *inputs, state=state, allow_clipping=args.allow_clipping)
    if args.output:
        files.write_arrays(args.output, samples.by_name(program.outputs, result.outputs))

    summary = run_report.Run(args.backend, program, result, labels)
    if result.cycles is not None and not is_port(device.backend):
        summary.memory = device.memory
    summary.random_input = bool(inputs) and not args.input
    if folder := next((path for path in args.input if path.is_dir()), None):
        summary.files = [str(path.relative_to(folder)) for path in files.samples_below(folder)]
    if any(path.suffix.lower() not in files.ARRAY_SUFFIXES for path in args.input):
        summary.images = settings
    show = summary.print_json if args.json else summary.print_text
    if args.check:
        try:
            _check(args, model, device, inputs, summary)
        except systolica.Error:
            show()
            raise
    show()


def _check(
    args: Arguments,
    model: "Model | None",
    device: "systolica.Device",
    inputs: "Arrays",
    summary: "Run",
) -> None:
    """Carry out ``--check``, and note in ``summary`` each comparison that was made."""
    from systolica.api import judge
    from systolica.api.check import check, distances
    from systolica.progress import stage

    program = summary.program
    result = summary.result
    state = args.state or "carry"
    summary.equal_to = []
    summary.model = model
    summary.quantised_inputs = [
        slot.name
        for slot, values in zip(program.inputs, inputs, strict=True)
        if values.dtype.kind == "f" and "int" in slot.dtype
    ]
    with stage("Checking") as progress:
        summary.equal_to = check(model, device, program, inputs, result, progress, state)
    if model is None or (model.rounds_as_runtime(program) and model.kernels is None):
        return  # There is no original, or the outputs equal it.
    with stage("Comparing with the original"):
        found = distances(model, program, inputs, result, state)
    summary.from_original = found
    problem = judge.too_far(found, judge.checked_tolerance(args.tolerance, args.weight_bits))
    # Noise is nothing like the calibration samples, so its result may well be far off.
    if problem and args.input:
        raise systolica.MachineError(
            f"the result is far from that of {model.path}: {problem}. Check that the input is "
            f"prepared as the model expects; {judge.override(found)}"
        )


def _refuse_doubtful_stack(
    args: Arguments, model: "Model | None", program: "systolica.Program", inputs: "Arrays"
) -> None:
    """Refuse to guess what several samples mean, where the guess would change the outputs."""
    from systolica.api import batching, samples

    calls, _ = samples.split(program.inputs, inputs)
    if len(calls) == 1:
        return
    if program.states and not args.state:
        raise systolica.Error(
            f"the model keeps state from one call to the next, and the input stacks {len(calls):,} "
            "samples. Pass --state carry if they are one stream, or --state reset if they are "
            "separate"
        )
    has_own_axis = inputs[0].ndim > len(program.inputs[0].shape)
    if model and not has_own_axis and not program.states:
        batching.require_separate_rows(model, calls)


def _refuse_misfits(args: Arguments) -> None:
    """Refuse options that would not do what they seem to."""
    from systolica.api.files import ARRAY_SUFFIXES

    if args.output and args.output.suffix.lower() not in ("", *ARRAY_SUFFIXES):
        raise systolica.Error(f"cannot write {args.output}: the formats are .npy and .npz")
    opening.require_images(args, args.input)
