"""``systolica generate``, and what the other commands need for a language model."""

import json
import math
import sys
import unicodedata
from pathlib import Path
from typing import TYPE_CHECKING

import systolica
from systolica.cli import opening, options
from systolica.cli.options import Arguments, Commands

if TYPE_CHECKING:
    from systolica.api.language.model import Generation, LanguageModel

USUAL_CLOCK_MHZ = 100
CONTROL = "Cc"
"""Unicode's category of control characters."""


def add_commands(commands: Commands) -> None:
    """``generate``."""
    parser = options.command(commands, "generate", generate)
    add = parser.add_argument
    add(
        "model",
        type=Path,
        metavar="MODEL",
        help="a Hugging Face folder, OWNER/NAME on the hub, or a compiled program",
    )
    add("--prompt", required=True, metavar="TEXT", help="the text to continue")
    add("--tokens", type=int, default=20, metavar="N", help="the most to write (default: 20)")
    add("--chat", action="store_true", help="put the prompt into the model's chat template")
    add("--system", metavar="TEXT", help="a system message before the prompt; implies --chat")
    add("--temperature", type=float, default=0, metavar="T", help="default: 0, which is greedy")
    add("--seed", type=int, metavar="N", help="for sampling with a temperature")
    add(
        "--clock",
        type=float,
        metavar="MHZ",
        help=f"for the report's tokens a second (default: a board's own, or {USUAL_CLOCK_MHZ})",
    )
    options.add_quantising(parser)
    options.add_config(parser, default=None)
    options.add_memory(parser)
    options.add_backend(parser)
    add("--json", action="store_true", help="print the report as one JSON object")


def open_language_model(args: Arguments) -> "LanguageModel":
    """The model of the options, on their device. A program brings its own config."""
    from systolica.api import programs

    opening.refuse_for_language(args)
    model = args.model
    if programs.is_loadable(model):
        model = programs.load_for(args.backend, model, args.config)
        config = model.config
    else:
        config = opening.config_for_model(args)
    device = systolica.Device(config, args.backend, memory=vars(args).get("memory"))
    return systolica.LanguageModel(
        model, device, weight_bits=args.weight_bits, context=args.context, tolerance=args.tolerance
    )


def generate(args: Arguments) -> None:
    """Let a language model continue a prompt, and report its cycles a token."""
    from systolica.sim.backends import board_clock_mhz, is_port

    if args.clock is None:
        args.clock = board_clock_mhz(args.backend) if is_port(args.backend) else USUAL_CLOCK_MHZ
    if not 0 < args.clock < math.inf:
        raise systolica.Error(f"--clock must be above 0, got {args.clock}")
    model = open_language_model(args)
    prompt = args.prompt
    if args.system is not None:
        chat = {"system": args.system, "user": args.prompt}
        prompt = [{"role": role, "content": content} for role, content in chat.items()]
    is_chat = args.chat or args.system is not None
    lead = "" if is_chat else args.prompt

    def show(piece: str) -> None:
        nonlocal lead
        print(_printable(lead + piece), end="", flush=True)
        lead = ""

    with model.device:
        written = model.generate(
            prompt,
            args.tokens,
            chat=args.chat,
            temperature=args.temperature,
            seed=args.seed,
            on_text=None if args.json else show,
        )
    if args.json:
        _print_json(written, model, args.clock)
    else:
        show("\n\n")
        _print_text(written, model, args, is_chat)


def _printable(text: str) -> str:
    """A model's text is not ours, so on a terminal it must not move the cursor or set colours."""
    if not sys.stdout.isatty():
        return text
    return "".join(c for c in text if c in "\n\t" or unicodedata.category(c) != CONTROL)


def _tokens_a_second(written: "Generation", clock: float) -> float | None:
    return written.cycles_per_token and clock * 1e6 / written.cycles_per_token


def _print_json(written: "Generation", model: "LanguageModel", clock: float) -> None:
    from systolica.api.language import HOST_WORK
    from systolica.cli import report

    record = {
        "text": written.text,
        "tokens": written.tokens,
        "prompt_tokens": written.prompt_tokens,
        "prefill_cycles": written.prefill_cycles,
        "cycles_per_token": written.cycles_per_token,
        "cycles": written.cycles,
        "bytes_per_token": written.bytes_per_token,
        "bandwidth_share": written.bandwidth_share,
        "clock_mhz": clock,
        "tokens_per_second": _tokens_a_second(written, clock),
        "backend": model.device.backend,
        "accuracy": report.accuracy_records(model.program.accuracy),
        "host_work": HOST_WORK,
    }
    print(json.dumps(record, indent=2))


def _print_text(
    written: "Generation", model: "LanguageModel", args: Arguments, is_chat: bool
) -> None:
    from systolica.cli import report
    from systolica.sim.backends import is_port

    device = model.device
    given = len(written.prompt_tokens)
    facts = [
        ("Machine", f"{device.config.array_name} on {device.backend}"),
        ("Tokens", f"{given:,} in the prompt, {len(written.tokens):,} written"),
    ]
    if written.cycles_per_token:
        rate = _tokens_a_second(written, args.clock)
        speed = f"{rate:,.1f} tokens a second, if the clock were {args.clock:g} MHz"
        traffic = f"{written.bytes_per_token:,} bytes a token"
        if is_port(device.backend):
            speed = f"{rate:,.1f} tokens a second at {args.clock:g} MHz, the link not counted"
        else:
            share = f"{written.bandwidth_share:.1%}"
            traffic += f"; {share} of the bandwidth of {device.memory.describe()}"
        facts += [
            ("Prefill", f"{written.prefill_cycles:,} cycles, for the prompt but its last token"),
            ("Decoding", f"{written.cycles_per_token:,} cycles a token"),
            ("Speed", speed),
            ("Memory", traffic),
        ]
    facts += report.language_facts(model.program)
    if given + len(written.tokens) > model.context and len(written.tokens) < args.tokens:
        facts.append(("Note", "the context is full; --context compiles for a longer one"))
    if model.can_chat and not is_chat:
        facts.append(("Note", "this model has a chat template, which --chat applies"))
    report.print_facts(facts)
