"""A request as plain data: dicts, lists, strings, finite numbers and None, so that it survives strict JSON."""

import math
import re
import reprlib
from array import array
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields
from typing import Any

import torch
from torch import Tensor

from .. import values
from ..ops.rows import BANNED
from ..ops.step import Finish
from ..ops.tensors import words_for
from ..ops.thinking import ends_with
from .config import Config
from .kept_ids import KeptIds, from_masks, to_words
from .params import SamplingParams
from .request import Request
from .request_output import Change, RequestOutput, StopReason, TokenLogprobs, matched_stop, wants_logprobs
from .step_log import StepLog

FORMAT = "portable-sampling-request"
#: The version that is written. Every earlier one can be read.
VERSION = 2

#: Every version writes these settings. It writes any other only if that is not neutral.
_REQUIRED_PARAMS = (
    *("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "frequency_penalty", "presence_penalty"),
    *("seed", "min_tokens", "max_tokens", "stop_token_ids", "stop_sequences", "logit_bias", "allowed_token_ids"),
    *("bad_words", "thinking_budget", "logprobs", "logprob_token_ids", "logprobs_mode", "pooling"),
)

#: What reading damaged data may raise. `RecursionError` is a `RuntimeError`.
_DAMAGE = (TypeError, ValueError, LookupError, AttributeError, RuntimeError, OverflowError)
_LONGEST_MESSAGE = 400
_WHOLE_NUMBERS = re.compile("bool|u?int(8|16|32|64)")


def encode(
    request: Request, output: RequestOutput, stage_state: Mapping[str, list[int]], config: Config
) -> dict[str, Any]:
    """Return the data of a request with this output. A side output that never reached the host is written as None."""
    is_whole = output.first_missing is None
    routing = output.joined_routing() if is_whole else None
    kept_ids = [ids if ids is None else _encode_kept_ids(ids, config) for ids in output.by_token["sampling_ids"]]
    return {
        "format": FORMAT,
        "version": VERSION,
        "model": _model(request.params, config),
        "params": _encode_params(request.params),
        "seed": request.seed,
        "prompt_ids": list(request.prompt_ids),
        "tokens": output.tokens,
        "finish": output.ended.name,
        "logprobs": [entry and _encode_logprobs(entry) for entry in output.by_token["logprobs"]],
        "entropy": output.by_token["entropy"],
        "sampling_mask": [None if mask is None else mask.tolist() for mask in output.by_token["sampling_mask"]],
        **({"sampling_ids": kept_ids} if kept_ids else {}),
        "routing": _encode_tensor(routing),
        "pooled": _encode_tensor(output.pooled),
        "stages": _encode_stages(request.params, stage_state, config),
        "stop_reason": _listed(output.stop_reason),
        # Every step brings routing, so tokens that have arrived without any must all have come from `append`.
        "all_appended": config.routing and routing is None and bool(output.tokens) and is_whole,
        "num_forks": request._num_forks,
    }


def decode(data: Any, config: Config, log: StepLog) -> tuple[Request, dict[str, list[int]]]:
    """Return the request and its stages' state, after checking them against the sampler that is to take them."""
    try:
        return _decode(data, config, log)
    except _DAMAGE as error:
        message = str(error)
    raise ValueError(message if len(message) <= _LONGEST_MESSAGE else f"{message[:_LONGEST_MESSAGE]}...")


def _decode(data: Any, config: Config, log: StepLog) -> tuple[Request, dict[str, list[int]]]:
    if not isinstance(data, Mapping) or data.get("format") != FORMAT:
        raise ValueError(f"data is not an exported request: it must be a dict whose 'format' is {FORMAT!r}")
    if (version := data.get("version", 0)) not in range(1, VERSION + 1):
        raise ValueError(f"the exported request has version {reprlib.repr(version)}; this release reads 1 to {VERSION}")

    def field(name: str, read: Callable[[Any], Any]) -> Any:
        if name not in data:
            raise ValueError(f"the exported request lacks {name!r}")
        try:
            return read(data[name])
        except _DAMAGE as error:
            raise ValueError(f"the exported request has a bad {name!r}: {error}") from None

    params = field("params", _decode_params)
    prompt = field("prompt_ids", lambda ids: values.prompt_ids("it", ids, config.max_len))
    tokens = field("tokens", lambda ids: values.token_ids("it", values.in_order("it", ids, "token ids")))
    finish = field("finish", lambda name: Finish[name])
    config.check_request(prompt, params)
    values.check_vocabulary("tokens", tokens, config.vocab_size)
    if not _same_model(field("model", dict), model := _model(params, config), params):
        raise ValueError(f"the request was exported from a Sampler with {reprlib.repr(data['model'])}, not {model}")
    longest = config.max_len if finish and version > 1 else config.max_length(len(prompt), params)  # After `update`.
    most = 0 if params.pooling else max(longest - len(prompt) - (not finish), 0)
    if len(tokens) > most:
        raise ValueError(f"tokens has {len(tokens)} ids, but max_tokens and max_len = {config.max_len} allow {most}")

    def by_token(name: str, on: bool, read: Callable[[Any], Any]) -> tuple[Any, ...] | None:
        entries = field(name, lambda given: [x if x is None else read(x) for x in values.items("it", given, "entries")])
        if len(entries) > len(tokens):
            raise ValueError(f"the exported request has {len(entries)} entries of {name} for {len(tokens)} tokens")
        return (*entries, *[None] * len(tokens))[: len(tokens)] if on else None

    # A sampler takes the sampling masks in its own form, whichever form they were exported in.
    their_form = "sampling_ids" if "sampling_ids" in data else "sampling_mask"
    our_form = "sampling_ids" if "sampling_ids" in config.token_lists else "sampling_mask"

    def read_kept(entry: Any) -> Tensor | KeptIds:
        mask = _decode_kept_ids(entry, config) if their_form == "sampling_ids" else _decode_mask(entry, config)
        return from_masks(mask[None])[0] if our_form == "sampling_ids" else mask

    request = Request(prompt, params, field("seed", lambda seed: values.seed("it", seed)), config, log)
    if "num_forks" in data:  # Release 0.1 wrote version 2 without it.
        request._num_forks = field("num_forks", lambda count: values.integer("it", count, 0, 2**63))
    pooled, routing = field("pooled", _decode_tensor), field("routing", _decode_tensor)
    rows = 0 if routing is None or routing.dim() == 0 else len(routing)
    if version == 1:
        stop_reason, all_appended = matched_stop(params, tokens) if finish == Finish.STOP else None, False
    else:
        stop_reason = field("stop_reason", lambda given: _decode_stop_reason(given, tokens))
        all_appended = field("all_appended", lambda given: values.flag("it", given))
    if config.routing and rows != len(tokens) and not (all_appended and routing is None):
        raise ValueError(f"the exported request has routing for {rows} of its {len(tokens)} tokens")
    has_logprobs = wants_logprobs(params) or (version > 1 and bool(data.get("logprobs")))
    side_outputs = {
        "logprobs": by_token("logprobs", has_logprobs, _decode_logprobs),
        "entropy": by_token("entropy", config.entropy, lambda entry: values.real("an entry", entry)),
        our_form: by_token(their_form, config.sampling_mask, read_kept),
    }
    kept = {name: entries for name, entries in side_outputs.items() if entries is not None}
    runs = {0: routing} if config.routing and rows else None
    request._output.apply(Change(0, tokens, finish, stop_reason, kept, runs, pooled))
    request._side_outputs |= kept.keys()
    stages = {} if version == 1 else field("stages", lambda given: _decode_stages(given, params, config))
    return request, stages


def _model(params: SamplingParams, config: Config) -> dict[str, Any]:
    """Return the settings that two samplers must share for the request to go on as it would have."""
    model: dict[str, Any] = {"vocab_size": config.vocab_size}
    if params.thinking_budget is not None or not params.stops_while_thinking:
        model |= {"think_start": list(config.think_start), "think_end": list(config.think_end)}
        model |= {"think_close": sorted(map(list, config.think_close))} if config.think_close else {}
    if wants_logprobs(params) or config.entropy:
        model["logprobs_mode"] = params.logprobs_mode or config.logprobs_mode
    return model


def _same_model(theirs: dict[str, Any], ours: dict[str, Any], params: SamplingParams) -> bool:
    """If the request asks for no log-probabilities, their mode matters only when both samplers report entropy."""
    if wants_logprobs(params) or ("logprobs_mode" in theirs and "logprobs_mode" in ours):
        return theirs == ours
    return theirs | {"logprobs_mode": None} == ours | {"logprobs_mode": None}


def _listed(value: Any) -> Any:
    return [_listed(item) for item in value] if isinstance(value, tuple) else value


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None


def _or_banned(value: Any) -> float:
    return BANNED if value is None else values.real("a value", value)


def _pairs(mapping: Mapping[int, float]) -> list[list[Any]]:
    return [[token, _finite(value)] for token, value in mapping.items()]


def _unpair(pairs: Any) -> dict[int, float]:
    return {values.integer("an id", token, 0): _or_banned(value) for token, value in pairs}


def _encode_params(params: SamplingParams) -> dict[str, Any]:
    later = [field.name for field in fields(SamplingParams) if getattr(params, field.name) != field.default]
    encoded = {name: _listed(getattr(params, name)) for name in (*_REQUIRED_PARAMS, *later)}
    if params.logit_bias is not None:
        encoded["logit_bias"] = _pairs(params.logit_bias)
    if params.extra is not None:
        encoded["extra"] = {key: _listed(value) for key, value in params.extra.items()}
    return encoded


def _encode_stages(
    params: SamplingParams, stage_state: Mapping[str, list[int]], config: Config
) -> dict[str, dict[str, Any]]:
    """The users' stages that the request uses, each with its state."""
    stages: dict[str, dict[str, Any]] = {}
    for entry in config.user_stages:
        if entry.is_used(params):
            stages[entry.name], tables = {}, entry.state_tables()
            for key in entry.state:
                name = entry.state_table(key)
                words = torch.tensor(stage_state[name], dtype=torch.int32, device="cpu")
                stages[entry.name][key] = _encode_tensor(words.view(tables[name].dtype))
    return stages


def _decode_stages(given: Any, params: SamplingParams, config: Config) -> dict[str, list[int]]:
    """A stage that only the new sampler has starts afresh."""
    entries = {entry.name: entry for entry in config.user_stages if entry.is_used(params)}
    words = {}
    for stage, state in dict(given).items():
        if stage not in entries:
            raise ValueError(f"it uses the stage {reprlib.repr(stage)}, which this Sampler would not run for it")
        entry, state = entries[stage], dict(state)
        if state.keys() != entry.state.keys():
            raise ValueError(f"{stage} keeps {list(entry.state)} here, not {reprlib.repr(list(state))}")
        for key, encoded in state.items():
            name, tensor = entry.state_table(key), _decode_tensor(encoded)
            dtype, width = entry.state_tables()[name]
            if tensor is None or (tensor.dtype, tensor.shape) != (dtype, (width or 1,)):
                raise ValueError(f"{stage} keeps {key!r} as {width or 1} of {dtype} here")
            words[name] = list(array("i", bytes.fromhex(encoded["hex"])))
    return words


def _decode_params(given: Any) -> SamplingParams:
    params = dict(given)
    if params.get("logit_bias") is not None:
        params["logit_bias"] = _unpair(params["logit_bias"])
    if params.get("seed") == -1:  # It was a seed when this was written, and its unsigned form gives the same tokens.
        params["seed"] = 2**64 - 1
    decoded = SamplingParams(**params)
    for name in _REQUIRED_PARAMS:  # A None here would silently stand for the default.
        if name not in params or (params[name] is None and getattr(decoded, name) is not None):
            raise ValueError(f"it lacks {name!r}")
    return decoded


def _decode_stop_reason(given: Any, tokens: Sequence[int]) -> StopReason:
    if given is None:
        return None
    ids = values.token_ids("it", [given] if isinstance(given, int) else given)
    if not ids or not ends_with(tokens, ids):
        raise ValueError(f"the tokens do not end with {reprlib.repr(given)}")
    return ids[0] if isinstance(given, int) else ids


def _encode_logprobs(entry: TokenLogprobs) -> dict[str, Any]:
    return {
        "logprob": _finite(entry.logprob),
        "rank": entry.rank,
        "top": _pairs(entry.top),
        "named": _pairs(entry.named),
    }


def _decode_logprobs(entry: Any) -> TokenLogprobs:
    rank = values.integer("a rank", entry["rank"], 0)
    return TokenLogprobs(_or_banned(entry["logprob"]), rank, _unpair(entry["top"]), _unpair(entry["named"]))


def _encode_kept_ids(ids: KeptIds, config: Config) -> list[int] | dict[str, list[int]]:
    width = words_for(config.vocab_size)
    return ids.tolist() if len(ids) <= width else {"mask": to_words(ids, width)}


def _decode_kept_ids(entry: Any, config: Config) -> Tensor:
    """Return an entry of `sampling_ids` as a mask."""
    if not isinstance(entry, Mapping):
        values.check_vocabulary("an entry", ids := values.token_ids("an entry", entry), config.vocab_size)
        return _decode_mask(to_words(KeptIds(ids), words_for(config.vocab_size)), config)
    mask = _decode_mask(entry["mask"], config)
    if int(mask[-1]) % 2**32 >> (config.vocab_size % 32 or 32):
        raise ValueError(f"a mask has bits beyond the vocabulary's {config.vocab_size} tokens")
    return mask


def _decode_mask(words: Any, config: Config) -> Tensor:
    return torch.frombuffer(array("i", list(words)), dtype=torch.int32).view(words_for(config.vocab_size))


def _encode_tensor(tensor: Tensor | None) -> dict[str, Any] | None:
    """Write the tensor's bytes, which keeps every dtype and every NaN exact."""
    if tensor is None:
        return None
    if data := bytearray(tensor.numel() * tensor.element_size()):
        torch.frombuffer(data, dtype=tensor.dtype).view(tensor.shape).copy_(tensor)
    return {"dtype": str(tensor.dtype).removeprefix("torch."), "shape": list(tensor.shape), "hex": data.hex()}


def _decode_tensor(given: Any) -> Tensor | None:
    if given is None:
        return None
    if not isinstance(dtype := vars(torch).get(given["dtype"]), torch.dtype):
        raise ValueError(f"torch has no dtype {reprlib.repr(given['dtype'])}")
    if not (dtype.is_floating_point or dtype.is_complex or _WHOLE_NUMBERS.fullmatch(given["dtype"])):
        raise ValueError(f"{dtype} does not hold plain numbers")
    data = bytearray.fromhex(given["hex"])
    flat = torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype, device="cpu")
    return flat.view([values.count("a size", size) for size in given["shape"]])
