"""The order in which the variants of a comparison take their turns."""

import random
from collections.abc import Iterable
from typing import TypeVar

_Variant = TypeVar("_Variant")


def shuffle_turns(variants: Iterable[_Variant], rounds: int) -> list[_Variant]:
    """Each variant once in each round. The order is the same in every run.

    A turn inherits the clock of the one before it, which is worth up to 2% on a card at its power
    limit. So each round has an order of its own.
    """
    listed, choose = list(variants), random.Random(0)
    return [each for _ in range(rounds) for each in choose.sample(listed, len(listed))]
