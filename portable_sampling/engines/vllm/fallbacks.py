"""What each hook replaced: a platform's function, or vLLM's own. Calls that we cannot serve go there."""

import collections
from typing import Any

#: By the hook's name, the newest last.
replaced: dict[str, list[Any]] = collections.defaultdict(list)
_depth = collections.Counter[str]()


def fall_back(name: str, /, *args: Any, **kwargs: Any) -> Any:
    """A later plugin's function may call the one that it replaced, which is ours. That call goes one further back."""
    _depth[name] += 1
    try:
        return replaced[name][-_depth[name]](*args, **kwargs)
    finally:
        _depth[name] -= 1
