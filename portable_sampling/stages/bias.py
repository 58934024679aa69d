"""The stage of logit bias and allowed ids."""

import re
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from .. import values
from ..ops.bias import apply_logit_bias
from ..ops.rows import BANNED
from ..ops.state import ALLOWED_FIELDS, BIAS_FIELDS
from .base import BaseStage, Limits, check_ids, setting

_DIGITS = re.compile("[0-9]{1,18}")  # The keys of a JSON object are strings.


def _pairs(name: str, given: Any) -> Iterable[Sequence[Any]]:
    if isinstance(given, Mapping):
        return given.items()
    if isinstance(given, list | tuple) and all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in given):
        return given
    raise TypeError(f"{name} must map token ids to numbers, not {reprlib.repr(given)}")


def _bias(name: str, given: Any) -> Mapping[int, float]:
    entries: dict[int, float] = {}
    for key, value in _pairs(name, given):
        token = values.count(f"each id in {name}", int(key) if isinstance(key, str) and _DIGITS.fullmatch(key) else key)
        where = f"{name}[{token}]"
        bias = BANNED if values.is_one_of(where, value, BANNED) else values.real(where, value)
        if entries.setdefault(token, bias) != bias:
            raise ValueError(f"{name} names the id {token} twice, with {entries[token]} and with {bias}")
    return values.FrozenMapping(entries)


def _allowed(name: str, given: Any) -> tuple[int, ...]:
    if not (ids := values.token_set(name, given)):
        raise ValueError(f"{name} must hold at least one id, or be None, not []")
    return ids


@dataclass(frozen=True, kw_only=True)
class LogitBiasParams:
    #: Maps token ids to numbers that are added to their logits. -inf bans a token.
    logit_bias: Mapping[int, float] | None = setting(None, _bias)
    #: All other tokens are banned.
    allowed_token_ids: Sequence[int] | None = setting(None, _allowed)


class LogitBias(BaseStage[LogitBiasParams]):
    name = "logit_bias"
    reference = apply_logit_bias
    settings = LogitBiasParams

    def tables_used(self, params: LogitBiasParams) -> tuple[str, ...]:
        return (BIAS_FIELDS if params.logit_bias else ()) + (ALLOWED_FIELDS if params.allowed_token_ids else ())

    def check(self, params: LogitBiasParams, limits: Limits) -> None:
        check_ids("logit_bias", params.logit_bias or (), limits, "max_logit_bias")
        check_ids("allowed_token_ids", params.allowed_token_ids or (), limits, "max_allowed_token_ids")

    def widths(self, limits: Limits) -> Mapping[str, int | None]:
        widths: dict[str, int | None] = {}
        if biased := limits.max_logit_bias:
            widths |= {"num_bias": None, "bias_ids": biased, "bias_values": biased}
        if allowed := limits.max_allowed_token_ids:
            widths |= {"num_allowed": None, "allowed_ids": allowed}
        return widths

    def entries(self, params: LogitBiasParams, prompt_length: int, limits: Limits) -> Mapping[str, Any]:
        bias, allowed = params.logit_bias or {}, params.allowed_token_ids or ()
        return {
            "num_bias": len(bias),
            "bias_ids": list(bias),
            "bias_values": list(bias.values()),
            "num_allowed": len(allowed),
            "allowed_ids": allowed,
        }
