"""The commands that make programs and show them."""

from pathlib import Path

from systolica.cli import opening, options
from systolica.cli.options import Arguments, Commands
from systolica.errors import Error


def add_commands(commands: Commands) -> None:
    """``compile``, ``asm`` and ``disasm``."""
    parser = options.command(commands, "compile", compile_model)
    parser.add_argument(
        "model",
        type=Path,
        metavar="MODEL",
        help="a .tflite or .onnx file, or a language model; for C arrays, also a program",
    )
    options.add_output(parser, "PROGRAM")
    parser.add_argument(
        "--weights-file",
        type=Path,
        metavar="FILE",
        help="write the weights to this binary file, and leave them out of the C arrays",
    )
    options.add_config(parser, default=None)
    options.add_memory(parser, "to fine-tune for")
    options.add_model_options(parser)

    parser = options.command(commands, "asm", assemble)
    parser.add_argument("source", type=Path, metavar="SOURCE", help="a file of assembly")
    options.add_output(parser, "PROGRAM")
    options.add_config(parser, default=None)

    parser = options.command(commands, "disasm", disassemble)
    parser.add_argument("program", type=Path, metavar="PROGRAM", help="from compile or asm")


def compile_model(args: Arguments) -> None:
    """Compile a model into a program for one config; into C arrays, if PROGRAM is .c or .h."""
    from systolica import output
    from systolica.api.language import is_checkpoint
    from systolica.api.programs import is_loadable
    from systolica.api.result import NO_VALUES
    from systolica.cli import report
    from systolica.gen.c import program as c_program
    from systolica.isa import program_file
    from systolica.isa.config import Config

    suffix = args.output.suffix.lower()
    if args.weights_file and suffix not in c_program.SUFFIXES:
        raise Error(f"--weights-file goes with a PROGRAM that is .c or .h, not with {args.output}")
    options.require_outputs(args, [args.output, args.weights_file], [args.model])
    if is_checkpoint(args.model):
        program = opening.language_program(args)
    elif suffix in c_program.SUFFIXES and is_loadable(args.model):
        _, program, _ = opening.open_program(args, shapes_only=False)
    else:
        config = Config.parse("default" if args.config is None else args.config)
        _, program = opening.compile_model(args, config, memory=args.memory)
    if suffix in c_program.SUFFIXES:
        if program.shapes_only:
            raise Error(NO_VALUES)
        text = c_program.c_source(
            program, args.output.stem, header=suffix == ".h", with_weights=not args.weights_file
        )
        with output.writing(args.output) as draft:
            draft.write_text(text, "ascii")
            if args.weights_file:
                output.write(args.weights_file, program.weights)
    else:
        program_file.save(program, args.output)
    report.print_program(args.output, program)


def assemble(args: Arguments) -> None:
    """Assemble a source into a program."""
    from systolica.api.programs import assemble_file
    from systolica.cli import report
    from systolica.isa import program_file

    options.require_outputs(args, [args.output], [args.source])
    program = assemble_file(args.source, args.config)
    program_file.save(program, args.output)
    report.print_program(args.output, program)


def disassemble(args: Arguments) -> str:
    """Print a program as assembly."""
    from systolica.api.programs import load
    from systolica.isa import assembly

    return assembly.disassemble(load(args.program))
