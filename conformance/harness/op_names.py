"""Tables that are keyed by op name go through here, so that a renamed op is an error and not a silent gap."""

from collections.abc import Collection
from typing import TypeVar

from portable_sampling.ops import OPS

Names = TypeVar("Names", bound=Collection[str])


def known_ops(names: Names, also: Collection[str] = ()) -> Names:
    """`names` itself, if each is an op or is in `also`."""
    for name in names:
        if name not in OPS and name not in also:
            raise ValueError(f"there is no op {name!r}; the ops are {', '.join(sorted(OPS))}")
    return names
