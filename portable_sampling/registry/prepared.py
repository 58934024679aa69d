"""How the project's own backends save host time. None of this is public: other backends' functions are plain ones."""

import inspect
from collections.abc import Callable, Hashable, Mapping
from typing import Any


class Preparable:
    """An op's implementation that can do, once for each kind of call, the work that depends only on the kind.

    Two calls are of one *kind* if their plain values are equal, the same arguments and `SlotState` fields are None, and
    their tensors agree in dtype, shape and strides. Addresses, alignment and overlaps between tensors may differ.

    `prepare` is given a checked call, by keyword and with its defaults filled in, and does not run it. It returns a
    function that runs any call of that kind, given all the op's arguments by position. That function must keep no
    tensor of a call, must read every address afresh, since storage can move, and may be called from several threads.

    `compilations`, given a call by keyword, returns the jobs that would compile what it needs, by keys that are equal
    for equal jobs. `warm_up` runs them in several threads before it makes the calls.

    It is a class so that a wrapper around an implementation, which `functools.wraps` would give its attributes, is
    never bypassed.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        prepare: Callable[..., Callable[..., Any]],
        compilations: Callable[..., Mapping[Hashable, Callable[[], object]]] = lambda **given: {},
    ) -> None:
        self.function, self.prepare, self.compilations = function, prepare, compilations
        self.__signature__ = inspect.signature(function)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)
