"""``systolica profile``."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import systolica
from systolica.cli import opening, options
from systolica.cli.options import Arguments, Commands
from systolica.names import short_name

if TYPE_CHECKING:
    from systolica.api.profiling import Profile

USUAL_POSITION = 127


def add_commands(commands: Commands) -> None:
    """``profile``."""
    parser = options.command(commands, "profile", profile)
    add = parser.add_argument
    add("model", type=Path, metavar="MODEL", help="whatever `run` takes; float models too")
    add("-o", "--output", type=Path, metavar="REPORT.html", help="write a page of charts")
    add("--trace", type=Path, metavar="TRACE.json", help="write the timeline for Perfetto")
    add("--position", type=int, metavar="N", help="of a language model's token (default: 127)")
    add("--prefill", action="store_true", help="profile a chunk of a language model's prompt")
    options.add_config(parser, default=None)
    options.add_memory(parser)
    options.add_backend(parser)
    options.add_model_options(parser)


def profile(args: Arguments) -> None:
    """Show where the cycles of a model go, and what holds each layer back."""
    from systolica import output
    from systolica.api import profiling
    from systolica.api.language import HOST_WORK
    from systolica.api.profiling import perfetto
    from systolica.cli import report
    from systolica.extras import needs
    from systolica.progress import stage

    if args.output:
        with needs("plot", "the page of charts"):
            from systolica.api.profiling.page import page
    options.require_outputs(args, [args.output, args.trace], [args.model])
    if opening.is_language_model(args.model):
        model, program = None, _one_step(opening.language_program(args), args)
        config, host_work = program.config, [HOST_WORK]
    elif args.position is not None or args.prefill:
        raise systolica.Error("--position and --prefill are for language models")
    else:
        model, program, config = opening.open_program(args, shapes_only=True)
        host_work = program.host_ops
    with systolica.Device(config, args.backend, memory=args.memory) as device, stage("Profiling"):
        result = profiling.profile(device, program, graph=model.graph() if model else None)
    with stage("Writing the reports"):
        if args.output:
            output.write(args.output, page(result, args.model.name))
        if args.trace:
            output.write(args.trace, perfetto.trace(result))

    _print_layers(result)
    written = [("Page", args.output), ("Trace", args.trace)]
    report.print_facts(
        [
            *_totals(result, program),
            *report.host_and_notes(host_work, program.notes),
            *((name, str(path)) for name, path in written if path),
        ]
    )


def _one_step(program: "systolica.Program", args: Arguments) -> "systolica.Program":
    """An ordinary program for the one token, or the one chunk of a prompt, that is asked for."""
    from systolica.isa.calls import Linker

    language = program.language
    assert language
    position = min(USUAL_POSITION, language.context - 1) if args.position is None else args.position
    if not 0 <= position < language.context:
        raise systolica.Error(f"--position must be from 0 to {language.context - 1:,}")
    entry = language.prefill if args.prefill else language.decode
    work = f"prefill of {entry.tokens} tokens from" if args.prefill else "decoding one token at"
    note = f"this is {work} position {position:,}"
    return replace(Linker(program, language).program_at(entry, position), notes=(note,))


def _print_layers(profile: "Profile") -> None:
    from tabulate import tabulate

    rows = [
        (
            short_name(layer.name),
            layer.operator,
            f"{layer.macs:,}",
            f"{layer.skipped_macs:,}" if layer.skipped_macs else "",
            f"{layer.bits_a_weight:.2f}" if layer.bits_a_weight else "",
            f"{layer.cycles:,}",
            f"{(layer.cycles or 0) / profile.cycles:.1%}",
            layer.bottleneck,
            f"{max(layer.busy.values()):.0%}" if layer.cycles else "",
        )
        for layer in profile.layers
    ]
    cycles = "Cycles*" if profile.result.estimated else "Cycles"
    work = "MACs", "Skipped", "Bits a weight", cycles, "Share"
    headings = "Layer", "Operator", *work, "Bottleneck*", "Busy*"
    sides = "left", "left", *["right"] * len(work), "left", "right"
    print(tabulate(rows, headings, colalign=sides, disable_numparse=True))
    print("* Estimated by the timing model. Busy is how much the busiest unit works.\n")


def _totals(profile: "Profile", program: "systolica.Program") -> list[tuple[str, str]]:
    from systolica.cli.report import host_share

    config = profile.config
    cycles = profile.cycles
    left_out = host_share(program.host_macs, program.macs)
    energy = sum(profile.microjoules.values())
    return [
        ("Machine", f"{config.array_name} on {profile.backend}"),
        ("Memory", profile.memory_name),
        ("Cycles", f"{cycles:,} for one inference, {profile.source}{left_out}"),
        *((f"  {cause}", f"{n / cycles:6.1%}  {n:,}") for cause, n in profile.causes.items()),
        *_traffic(profile),
        ("Energy", f"{energy:,.2f} µJ, estimated from counted events and a table"),
    ]


def _traffic(profile: "Profile") -> list[tuple[str, str]]:
    from systolica.api.profiling.timeline import UNIT_NAMES

    parts = ", ".join(f"{n:,} of {UNIT_NAMES[unit]}" for unit, n in profile.traffic.items())
    facts = [("Bytes", f"{profile.bytes_moved:,}: {parts}")]
    if least := profile.least_bytes:
        times = f"the program moves {profile.bytes_moved / least:.2f} times as many"
        facts.append(("  The least", f"{least:,} of weights, biases, inputs and outputs; {times}"))
    for name, bursts in profile.bursts.items():
        mean = f"{profile.mean_bursts[name]:.1f} beats long on average"
        facts.append((f"  Bursts of {name}", f"{bursts.total():,}, {mean}"))
    if profile.row_hits is not None:
        facts.append(("  Row hits", f"{profile.row_hits:.1%} of the bursts, estimated"))
    return facts
