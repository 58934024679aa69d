"""The functions that our hooks replaced, which are vLLM's own or a platform's. They serve the calls that we cannot."""

import collections
from typing import Any

#: Maps a hook's name to the functions that it replaced, with the newest last.
replaced: dict[str, list[Any]] = collections.defaultdict(list)
_depth = collections.Counter[str]()


def fall_back(name: str, /, *args: Any, **kwargs: Any) -> Any:
    """Call the newest function that this hook replaced.

    That function may belong to a later plugin and call our hook in turn. The nested call goes to the next older one.
    """
    _depth[name] += 1
    try:
        return replaced[name][-_depth[name]](*args, **kwargs)
    finally:
        _depth[name] -= 1
