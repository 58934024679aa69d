"""Seeded, unruly arguments for any op, and the comparison of `eager` with the reference on them."""

import contextlib
import math

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import portable_sampling as ps
from portable_sampling.ops import OPS
from portable_sampling.ops.examples import rare_arguments
from portable_sampling.ops.nested import map_tensors, named_tensors
from portable_sampling.ops.state import STATE_FIELDS

aten = torch.ops.aten


class AsOnAccelerator(TorchDispatchMode):
    """Sends `eager` down its accelerator path, and fails on whatever an accelerator could not do or would wait for."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket in (aten.index, aten.index_put, aten.index_put_):
            assert all(index is None or index.dtype != torch.bool for index in args[1]), "boolean index"
        else:
            assert not {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output} & set(func.tags), func
        assert func.overloadpacket is not aten.lift_fresh, "a tensor made on the host"
        result = func(*args, **(kwargs or {}))
        assert all(getattr(leaf, "dtype", None) != torch.float64 for leaf in tree_leaves(result)), func
        return result


PATHS = {"host": contextlib.nullcontext, "accelerator": AsOnAccelerator}


def batch(seed, vocab, rows=12, dtype=torch.float32, num_slots=7, requests=5, most_drafts=3):
    """Arguments by name, with padding, ids and counts out of range, ties, NaN and -inf."""
    generator = torch.Generator().manual_seed(seed)
    index = (torch.int32, torch.int64)[seed % 2]

    def ints(low, high, *shape, dtype=torch.int32):
        return torch.randint(low, high, shape, generator=generator).to(dtype)

    def among(options, *shape, dtype=torch.float32):
        return torch.tensor(options, dtype=dtype)[ints(0, len(options), *shape)]

    def noise(*shape):
        return torch.randn(shape, generator=generator)

    common = ints(0, vocab, 4).tolist()

    def ids(*shape, dtype=torch.int32):
        return among([*common * 4, vocab - 1, -1, vocab, 2**31 - 1], *shape, dtype=dtype)

    def logits(count, width):
        values = noise(count, width + 3) * among([0.0, 0.01, 2.0, 2.0, 6.0], count, 1)
        values = torch.where(among([0, 0, 1], count, 1) > 0, values.round(), values)
        values[:, [token for token in common if token < width]] += among([0.0, 9.0, 14.0], count, 1)
        banned = torch.rand(values.shape, generator=generator) < among([0, 0, 0, 0, 0.01, 0.5, 0.999, 1], count, 1)
        values = torch.where(banned, among([-math.inf, math.nan], count, 1), values)
        return values.to(dtype)[:, 1 : width + 1]

    words, draft_width = -(-vocab // 32), max(vocab - seed % 3 * 5, 1)
    mask_rows = (torch.randperm(rows + 2, generator=generator) - 1)[: rows // 2].to(index)
    seen = ints(-(2**31), 2**31, num_slots, words) * among([0, 0, 0, 1], num_slots, words, dtype=torch.int32)
    width = min(vocab, 4)
    values = {
        "logits": logits(rows, vocab),
        "slots": among([*range(num_slots)] * 3 + [-1, num_slots], rows, dtype=index),
        "slots [B]": (torch.randperm(max(num_slots + 2, requests), generator=generator) - 1)[:requests].to(index),
        "positions": ints(0, 9, rows, dtype=index),
        "drafts": ids(requests, most_drafts, dtype=index),
        "row_starts": ints(-1, rows + 3, requests + 1, dtype=index).sort().values,
        "draft_logits": logits(num_slots * most_drafts, draft_width).unflatten(0, (num_slots, most_drafts)),
        "mask": ints(-(2**31), 2**31, len(mask_rows), max(words + seed % 3 - 1, 0)),
        "rows": mask_rows,
        "mask_rows": mask_rows,
        "forced": among([-1] * 8 + [vocab, vocab - 1], rows, dtype=index),
        "sampled": ids(rows, dtype=index),
        "tokens": ids(rows, dtype=index),
        "tokens [B, n]": ids(requests, 4, dtype=index),
        "num_tokens": ints(-1, 6, requests, dtype=index),
        "token_ids": ids(rows, 3, dtype=index),
        "k": min(vocab, (0, 1, 5, 40)[seed % 4]),
        "scaled": seed % 3 == 0,
        "drafting": seed % 5 == 0,
        "temperature": among([0.0, math.nan, 1e-5, 0.3, 0.7, 0.7, 1.0, 1.0, 1.5, 40.0], num_slots),
        "seeds": ints(-(2**63), 2**63 - 1, num_slots, dtype=torch.int64),
        "top_k": among([0, 0, 0, -1, 1, 2, 50, vocab // 2, vocab, 2**31 - 1], num_slots, dtype=index),
        "top_p": among([1.0, math.nan, 0.0, -1.0, 0.31, 0.77, 0.93, 0.93], num_slots),
        "min_p": among([0.0, 0.0, 0.0, math.nan, 1e-4, 0.07, 2.0], num_slots),
        "repetition": among([1.0, 1.3, 0.7], num_slots),
        "frequency": among([0.0, 0.3, -0.1], num_slots),
        "presence": among([0.0, 0.7], num_slots),
        "seen": seen,
        "counts": ints(0, 3, num_slots, vocab),
        "bias_ids": (torch.arange(-1, width, dtype=torch.int32) * max(vocab // 3, 1)).repeat(num_slots, 1),
        "bias_values": among([-math.inf, -1.5, 0.1, 7.0], num_slots, width + 1),
        "num_bias": ints(-3, 7, num_slots),
        "allowed_ids": ids(num_slots, 3),
        "num_allowed": among([0] * 6 + [-1, 1, 5], num_slots, dtype=torch.int32),
        "min_lengths": ints(0, 9, num_slots),
        "stop_ids": ids(num_slots, 3),
        "num_stop_ids": ints(-1, 5, num_slots),
        "bad_word_ids": ids(num_slots, 9),
        "bad_word_offsets": ints(-1, 4, num_slots, 7).cumsum(1, dtype=torch.int32),
        "num_bad_words": ints(-1, 9, num_slots),
        "history": ids(num_slots, 8),
        "prompt_lengths": ints(-1, 5, num_slots),
        "lengths": ints(-1, 11, num_slots),
    }
    values["parents"] = (torch.arange(most_drafts) - ints(0, 4, requests, most_drafts)).to(index)
    values |= {"draft_columns": ints(-2, draft_width + 2, vocab), "rare": seed % 4 == 1}
    values["top_p_over"] = ints(-1, 4, num_slots)
    return values | {"state": ps.SlotState(**{name: values[name] for name in STATE_FIELDS if name in values})}


def arguments(name, values):
    """Copies of an op's arguments, with their strides."""
    kinds = OPS[name].kinds
    given = {key: values.get(f"{key} {getattr(kind, 'shape', '')}", values.get(key)) for key, kind in kinds.items()}
    given = {key: value for key, value in given.items() if value is not None}
    if not values.get("rare"):
        given = {key: value for key, value in given.items() if key not in rare_arguments(OPS[name])}
    return map_tensors(given, lambda x: torch.empty_strided(x.shape, x.stride(), dtype=x.dtype).copy_(x))


def outputs(result, given):
    return dict(pair for name, value in {"result": result, **given}.items() for pair in named_tensors(value, name))


def assert_matches_reference(function, name, values, path=contextlib.nullcontext):
    """Everything ends up exactly as the reference leaves it, but for log-probabilities and their gradient."""
    wanted, given = arguments(name, values), arguments(name, values)
    expected = outputs(OPS[name].reference(**wanted), wanted)
    with path():
        result = function(**given)
    actual = outputs(result, given)
    assert actual.keys() == expected.keys()
    for key, tensor in expected.items():
        tolerance = 4e-6 if key.startswith(("result", "gradient")) and tensor.is_floating_point() else 0
        torch.testing.assert_close(
            actual[key], tensor, rtol=tolerance, atol=tolerance, equal_nan=True, msg=lambda m, key=key: f"{key}: {m}"
        )


# The ops whose arguments `batch` has.
COVERED = sorted(name for name, op in OPS.items() if op.example is None)
