"""What the `bench` and `tune` commands share. Nothing here imports torch until it is called."""

import argparse
from collections.abc import Callable
from typing import TYPE_CHECKING

from ..errors import require
from ..execution.selecting import select

if TYPE_CHECKING:
    from torch import Tensor

    from portable_sampling import Ops

MOST_REQUESTS = 2048
VOCAB_RANGE = (1024, 2**20)


def whole_number(lowest: int, highest: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        digits = text.replace(",", "").replace("_", "")
        if not digits.isdecimal() or not lowest <= int(digits) <= highest:
            raise argparse.ArgumentTypeError(f"must be a whole number from {lowest:,} to {highest:,}, not {text!r}")
        return int(digits)

    return parse


def add_inputs(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--logits", metavar="FILE", help="a model's logits, [rows, tokens], from torch.save; default: normal ones")
    add(
        "--batch",
        action="append",
        default=[],
        type=whole_number(1, MOST_REQUESTS),
        metavar="N",
        help="this batch size; may be repeated",
    )
    add(
        "--vocab",
        action="append",
        default=[],
        type=whole_number(*VOCAB_RANGE),
        metavar="V",
        help="this vocabulary; may be repeated",
    )


def selected(options: argparse.Namespace) -> "tuple[Ops, Tensor | None]":
    """The backend, unverified so that a wrong op is reported and not replaced; and the model's logits, if given."""
    require("numpy")
    ops = select(options.device, options.backend, verify=False)
    from .logits import read_model_logits

    return ops, read_model_logits(options.logits) if options.logits else None
