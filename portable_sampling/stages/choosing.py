"""One sampler's stages: those that it names, in the table's order."""

import difflib
import reprlib
from typing import Any

from .. import values
from .base import PHASES, Limits, Stages
from .table import STAGES, STAGES_BY_NAME
from .user import Stage
from .user_entry import UserEntry


def chosen_stages(given: Any) -> Stages:
    """For `Sampler(stages=)`. A user's stages of one phase run in the order given."""
    wanted = (given,) if isinstance(given, str | Stage) else values.in_order("stages", given or (), "stages")
    for each in wanted:
        if isinstance(each, str) and each not in STAGES_BY_NAME:
            known = [stage.name for stage in STAGES if stage.is_opt_in]
            raise ValueError(f"stages names {each!r:.80}, but the built-in ones are: {_listed(each, known)}")
        if not isinstance(each, str | Stage):
            raise TypeError(
                f"stages must hold names and instances of portable_sampling.Stage, not {reprlib.repr(each)}"
            )
    own = [UserEntry(each) for each in wanted if isinstance(each, Stage)]
    _check_distinct("name", [*STAGES_BY_NAME, *(entry.name for entry in own)])
    _check_distinct("parameter", [key for entry in own for key in entry.params])
    built_in = [stage for stage in STAGES if not stage.is_opt_in or stage.name in wanted]
    return tuple(sorted([*built_in, *own], key=lambda stage: PHASES.index(stage.phase)))


def user_entries(stages: Stages) -> tuple[UserEntry, ...]:
    return tuple(stage for stage in stages if isinstance(stage, UserEntry))


def check_params(stages: Stages, params: Any, limits: Limits) -> None:
    """Refuse, by name, whatever a request asks for that these stages would not give it."""
    for stage in STAGES:
        if stage.is_opt_in and stage not in stages and stage.is_used(params):
            raise stage.refusal(params, f"stages=[{stage.name!r}]")
    if params.extra:
        known = [key for entry in user_entries(stages) for key in entry.params]
        if unknown := [key for key in params.extra if key not in known]:
            others = f"; they take {_listed(unknown[0], known)}" if known else ""
            raise ValueError(f"extra has {unknown[0]!r:.80}, which none of the Sampler's own stages takes{others}")
    for stage in stages:
        if stage.is_used(params):
            stage.check(params, limits)


def _listed(given: str, known: list[str]) -> str:
    guesses = difflib.get_close_matches(given[:80].lower(), known, n=1)
    return ", ".join(known) + "".join(f". Did you mean {guess!r}?" for guess in guesses)


def _check_distinct(what: str, names: list[str]) -> None:
    if twice := [name for place, name in enumerate(names) if name in names[:place]]:
        raise ValueError(f"two stages have the {what} {twice[0]!r}")
