"""``systolica explore``."""

import argparse
import re
from pathlib import Path

import systolica
from systolica.cli import opening, options
from systolica.cli.options import Arguments, Commands

SIDES = (8, 16, 32)


def add_commands(commands: Commands) -> None:
    """``explore``."""
    parser = options.command(commands, "explore", explore)
    add = parser.add_argument
    add("model", type=Path, metavar="MODEL", help=".tflite or .onnx, float too, or a topology .csv")
    sweep = parser.add_argument_group(
        "sweep", "Every combination is tried. All other settings are those of --config."
    ).add_argument
    sweep(
        "--arrays",
        type=shapes,
        default=[(rows, cols) for rows in SIDES for cols in SIDES],
        metavar="RxC,...",
        help="shapes of the array (default: 8, 16 and 32 rows by as many columns)",
    )
    sweep(
        "--buffers",
        type=counts,
        default="64,128,256,512",
        metavar="KIB,...",
        help="sizes of the Unified Buffer (default: %(default)s)",
    )
    sweep("--accumulators", type=counts, metavar="ROWS,...", help="rows (default: the config's)")
    sweep(
        "--bandwidths",
        type=counts,
        default="8,16,32",
        metavar="BYTES,...",
        help="widths of the two memory ports, in bytes (default: %(default)s)",
    )
    options.add_config(parser)
    options.add_memory(parser)
    options.add_scheduler(parser)
    options.add_graph_options(parser)
    add("--json", action="store_true", help="print every design, as one JSON object")
    add("--csv", type=Path, metavar="FILE", help="write every design")
    add("--plot", type=Path, metavar="FILE", help="draw every design: .png, .svg or .pdf")


def counts(text: str) -> list[int]:
    """Whole numbers with commas between them."""
    try:
        return [int(part) for part in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected the like of 16,32, got {text!r}") from None


def shapes(text: str) -> list[tuple[int, int]]:
    """``ROWSxCOLS`` with commas between them."""
    try:
        pairs = [re.split("[x×]", part.lower()) for part in text.split(",")]
        return [(int(rows), int(cols)) for rows, cols in pairs]
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected the like of 8x8,16x32, got {text!r}") from None


def explore(args: Arguments) -> None:
    """Estimate a model's cycles, area and energy on many configs, and show the best."""
    from systolica import output
    from systolica.api import executors, explore, files, models
    from systolica.cli import designs
    from systolica.compiler import dataflows
    from systolica.progress import stage

    base = systolica.Config.parse(args.config)
    memory = systolica.MemorySystem.parse(args.memory, base)
    accumulators = args.accumulators or [base.accumulator_rows]
    configs = explore.sweep(base, args.arrays, args.buffers, accumulators, args.bandwidths)
    if args.plot:
        designs.require_plot(args.plot)
    options.require_outputs(args, [args.csv, args.plot], [args.model])
    model = models.open_model(
        args.model, shapes_only=True, signature=args.signature, shape=opening.given_shapes(args)
    )
    graph = model.checked_graph(allow_host=args.allow_host)
    with (
        executors.cluster(args.scheduler) as executor,
        files.reading(args.model),
        stage("Exploring") as progress,
    ):
        found = explore.explore(
            graph, configs, memory=args.memory, executor=executor, progress=progress
        )
    summary = designs.Exploration(graph, *found, base, memory, dataflows.compare(graph, base))
    if args.csv:
        with output.writing(args.csv) as draft:
            summary.write_csv(draft)
    if args.plot:
        with output.writing(args.plot) as draft, stage("Drawing"):
            summary.draw(draft, args.model.name)
    (summary.print_json if args.json else summary.print_text)()
