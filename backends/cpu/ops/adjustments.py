"""Logit bias and penalties, in place."""

from portable_sampling.ops.catalog import Arguments
from portable_sampling.ops.tensors import words_for

from ..native.entry import Jobs
from ..native.kernels import LaunchSpec, kernel
from ..native.views import FloatMatrix, Floats, IndexMatrix, Indices, IntMatrix, Ints, Logits
from ..rows.bitsets import ban_unset, fill, set_listed
from ..rows.penalties import PENDING, are_neutral, new_penalties, penalize
from ..rows.requests import NONE, PATH, earlier_drafts, find_owners, slot_of
from ..rows.values import clean


def _bias_spec(given: Arguments) -> LaunchSpec:
    return LaunchSpec(scratch=0 if given["allowed_ids"] is None else words_for(given["logits"].shape[1]))


@kernel(_bias_spec)
def apply_logit_bias(
    logits: Logits,
    slots: Indices,
    bias_ids: IntMatrix,
    bias_values: FloatMatrix,
    num_bias: Ints,
    allowed_ids: IntMatrix,
    num_allowed: Ints,
    scratch: Ints,
) -> None:
    for at in range(len(logits)):
        row = logits[at]
        slot = slot_of(slots, at, len(num_bias))
        if slot != NONE:
            ids, values = bias_ids[slot][: num_bias[slot]], bias_values[slot]
            for entry in range(len(ids)):
                token = ids[entry]
                if 0 <= token < len(row):
                    row[token] = clean(clean(row[token]) + values[entry])
        slot = slot_of(slots, at, len(num_allowed))
        if slot != NONE:
            ids = allowed_ids[slot][: num_allowed[slot]]
            if len(ids):
                fill(scratch, 0)
                set_listed(scratch, ids, len(row))
                ban_unset(row, scratch)


def _penalties_spec(given: Arguments) -> LaunchSpec:
    rows, vocab_size = given["logits"].shape
    return LaunchSpec(scratch=PENDING + PATH + rows, jobs=rows, work=vocab_size)


@kernel(_penalties_spec)
def apply_penalties(
    jobs: Jobs,
    logits: Logits,
    slots: Indices,
    repetition: Floats,
    frequency: Floats,
    presence: Floats,
    seen: IntMatrix,
    counts: IntMatrix,
    drafts: IndexMatrix,
    row_starts: Indices,
    parents: IndexMatrix,
    scratch: Ints,
) -> None:
    penalties = new_penalties()
    path, scratch = scratch[:PATH], scratch[PATH:]
    penalties.pending, owners = scratch[:PENDING], scratch[PENDING : PENDING + len(logits)]
    find_owners(owners, row_starts)
    for at in jobs:
        slot = slot_of(slots, at, len(repetition))
        if slot != NONE:
            penalties.repetition = repetition[slot]
            penalties.frequency, penalties.presence = frequency[slot], presence[slot]
            penalties.seen, penalties.counts = seen[slot], counts[slot]
            penalties.drafts = earlier_drafts(drafts, row_starts, parents, owners, at, logits.width, path)
            if not are_neutral(penalties):
                penalize(penalties, logits[at], 0)
