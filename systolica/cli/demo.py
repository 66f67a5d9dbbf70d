"""``systolica demo``."""

import sys
from typing import Any

import systolica
from systolica import demo as bundled
from systolica.cli import options
from systolica.cli.options import Arguments, Commands

BAR_WIDTH = 24


def add_commands(commands: Commands) -> None:
    """``demo``."""
    parser = options.command(commands, "demo", demo)
    parser.add_argument(
        "--digit",
        type=int,
        choices=range(10),
        default=3,
        metavar="N",
        help="which to show (0 to 9)",
    )
    options.add_config(parser, default=None)
    options.add_backend(parser)


def demo(args: Arguments) -> None:
    """Recognise a handwritten digit with a small CNN on the RTL."""
    import numpy as np

    from systolica.api.check import check
    from systolica.api.models import open_model
    from systolica.cli import run_report

    model = open_model(bundled.MODEL)
    image = np.load(bundled.DIGITS)[args.digit]
    with systolica.Device(args.config, args.backend) as device:
        if device.backend == "timing":
            raise systolica.Error("timing gives no values, and the demo shows a prediction")
        program = model.compile(device.config)
        result = device.run(program, image)
        equal_to = check(model, device, program, [image], result)
    summary = run_report.Run(
        device.backend, program, result, list("0123456789"), equal_to=equal_to, model=model
    )
    (top,) = summary.top_classes()
    print("A handwritten digit, and what a small int8 CNN makes of it:\n")
    _draw(image[0, ..., 0].tolist(), top)
    print(f"\nPrediction: {top[0]['label']} (its writer meant {args.digit})\n")
    summary.print_layers()
    summary.print_totals()
    print("\nNext, your own model: systolica run MODEL.tflite --check")


def _draw(pixels: list[list[int]], top: list[dict[str, Any]]) -> None:
    """The int8 image, and beside it a bar for each of the best classes."""
    shades = " ░▒▓█" if str(sys.stdout.encoding).lower().startswith("utf") else " .+*#"
    bars = [
        f"{each['label']} {each['score']:6.1%} {shades[-1] * round(each['score'] * BAR_WIDTH)}"
        for each in top
    ]
    for row, bar in zip(pixels, ["", *bars, *[""] * len(pixels)], strict=False):
        line = "".join(2 * shades[(pixel + 128) * len(shades) // 256] for pixel in row)
        print(f"  {line}    {bar}".rstrip())
