"""``systolica verilog``."""

import systolica
from systolica.cli import options
from systolica.cli.options import Arguments, Commands


def add_commands(commands: Commands) -> None:
    """``verilog``."""
    parser = options.command(commands, "verilog", verilog)
    options.add_output(parser, "DIR")
    options.add_config(parser)


def verilog(args: Arguments) -> None:
    """Write the core as Verilog, with its config, a C driver and files for FPGA tools."""
    config = systolica.Config.parse(args.config)
    from systolica.gen.verilog.package import write_verilog
    from systolica.progress import stage

    options.require_config_kept(args)
    with stage("Writing the Verilog"):
        written = write_verilog(config, args.output)
    print(*written, sep="\n")
