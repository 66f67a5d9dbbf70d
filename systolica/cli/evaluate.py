"""``systolica eval``."""

import dataclasses
import json
from pathlib import Path
from typing import TYPE_CHECKING

import systolica
from systolica.cli import generate, opening, options
from systolica.cli.options import Arguments, Commands

if TYPE_CHECKING:
    from systolica.api.evaluation import Evaluation


def add_commands(commands: Commands) -> None:
    """``eval``."""
    parser = options.command(commands, "eval", evaluate)
    add = parser.add_argument
    add("model", type=Path, metavar="MODEL", help=".tflite, .onnx, a language model or a program")
    add(
        "--data",
        type=Path,
        required=True,
        metavar="D",
        help=".npz with inputs and labels; or a folder of images, with a labels.csv (file,label) "
        "or a subfolder for each class; or for a language model a text file",
    )
    add("--labels", type=Path, metavar="FILE", help="the model's class names, one to a line")
    add(
        "--label-offset",
        type=int,
        metavar="N",
        help="is added to each label: 1 for a model whose first class is a background",
    )
    options.add_config(parser, default=None)
    add("--backend", default="golden", metavar="B", help="as for run (default: golden)")
    options.add_scheduler(parser)
    options.add_allow_clipping(parser)
    add("--json", action="store_true", help="print the report as one JSON object")
    options.add_model_options(parser)


def evaluate(args: Arguments) -> None:
    """Measure a classifier's accuracy or a language model's perplexity, beside the original's."""
    from systolica.api import evaluation, executors
    from systolica.api.datasets import open_dataset

    evaluation.require_values(args.backend)
    if opening.is_language_model(args.model):
        _perplexity(args)
        return
    opening.require_images(args, [args.data])
    dataset = open_dataset(args.data)
    with executors.cluster(args.scheduler) as executor:
        model, program, _ = opening.open_program(args, shapes_only=False)
        found = evaluation.classify(
            model,
            program,
            dataset,
            images=opening.preprocessing(args),
            backend=args.backend,
            labels=args.labels,
            label_offset=args.label_offset,
            allow_clipping=args.allow_clipping,
            executor=executor,
        )
    (_print_json if args.json else _print_text)(found, program, args.backend)


def _perplexity(args: Arguments) -> None:
    from systolica.api import files
    from systolica.api.language import HOST_WORK
    from systolica.cli import report

    if args.dump_ir:
        raise systolica.Error("with a language model, --dump-ir is for `compile` and `profile`")
    with files.reading(args.data):
        text = files.read_text(args.data)
    model = generate.open_language_model(args)
    with model.device, files.reading(args.data):
        found = model.perplexity(text)
    if args.json:
        accuracy = report.accuracy_records(model.program.accuracy)
        extra = {"backend": args.backend, "accuracy": accuracy, "host_work": HOST_WORK}
        print(json.dumps(dataclasses.asdict(found) | extra, indent=2))
        return
    facts = [
        ("Tokens", f"{found.tokens:,}"),
        ("Perplexity", f"{found.perplexity:,.3f}, the program on {args.backend}"),
    ]
    if reference := found.reference_perplexity:
        facts.append(("Reference", f"{reference:,.3f}, the checkpoint in float"))
        facts.append(("Difference", f"{found.perplexity / reference - 1:+.2%}"))
    report.print_facts(facts + report.language_facts(model.program))


def _print_json(found: "Evaluation", program: "systolica.Program", backend: str) -> None:
    from systolica.cli import report

    record = {
        "samples": found.samples,
        "top1": found.top1,
        "reference_top1": found.reference_top1,
        "agreement": found.agreement,
        "backend": backend,
        "accuracy": report.accuracy_records(program.accuracy),
        "host_macs": program.host_macs,
        "notes": [*found.notes, *program.notes],
    }
    print(json.dumps(record, indent=2))


def _print_text(found: "Evaluation", program: "systolica.Program", backend: str) -> None:
    from systolica.cli import report

    facts = [
        ("Samples", f"{found.samples:,}"),
        ("Top-1", f"{found.top1:.2%}, the program on {backend}"),
    ]
    if found.reference_top1 is not None:
        facts.append(
            ("Reference", f"{found.reference_top1:.2%}, the model's file as it is written")
        )
        facts.append(("Agreement", f"{found.agreement:.2%} of the samples get the same class"))
    facts += report.accuracy_facts(program)
    report.print_facts(facts + report.host_and_notes(program.host_ops, found.notes + program.notes))
