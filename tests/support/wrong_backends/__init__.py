"""Backends with one realistic fault each. Every module here is imported; add one with `@wrong`."""

import functools
import importlib
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace

import portable_sampling as ps
from portable_sampling.ops import OPS
from portable_sampling.stages.table import STAGES_BY_NAME


@functools.cache
def eager():
    return ps.select("cpu", backend="eager", verify=False)


class Altered(ps.Backend):
    """`eager`, with one op's calls going through `change(right, arguments)`. `right()` makes the unchanged call."""

    name = "altered"
    fuses = tuple(STAGES_BY_NAME)

    def __init__(self, op, change, evidence="device"):
        self.op, self.change, self.label = op, change, evidence

    def evidence(self, device):
        return self.label

    def implementations(self, device):
        functions = {name: getattr(eager(), name) for name in OPS}
        original = functions[self.op]

        @functools.wraps(original)
        def changed(**given):
            arguments = SimpleNamespace(**OPS[self.op].defaults | given)
            return self.change(lambda **changes: original(**given | changes), arguments)

        return functions | {self.op: changed}


@dataclass(frozen=True)
class Wrong:
    case: str
    #: What the message must say.
    message: str
    change: Callable
    evidence: str

    @property
    def op(self):
        return self.case.partition("/")[0]

    def backend(self):
        return Altered(self.op, self.change, self.evidence)


WRONG = {}


def wrong(case, message, evidence="device"):
    """A fault in the case's op, which that case must catch."""

    def add(change):
        assert change.__name__ not in WRONG
        WRONG[change.__name__] = Wrong(case, message, change, evidence)
        return change

    return add


for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
