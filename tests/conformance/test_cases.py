"""The cases themselves: what they cover, what they excuse, and that their inputs never change."""

import functools
import math
import re
from collections import Counter

import pytest
import torch
from wrong_backends import Altered, eager

import portable_sampling as ps
from portable_sampling.ops import FUSED_OPS, OPS
from portable_sampling.ops.stream import ACCEPT_STREAM, gumbel, uniform
from portable_sampling.stages.sample_and_score import from_parts
from portable_sampling_conformance.cases import all_cases, hard_draws, hard_speculation
from portable_sampling_conformance.harness.case import Case, run_case
from portable_sampling_conformance.harness.margins import MASS_MARGIN, SCORE_MARGIN
from portable_sampling_conformance.harness.settings import Settings
from portable_sampling_conformance.harness.small_vocab import arguments
from portable_sampling_conformance.inputs.exact import Random, digest

all_cases()  # They bring each op's rules for matching, which the cases made here need too.


@pytest.mark.parametrize("op", OPS)
def test_every_op_has_cases_at_both_levels(op):
    cases = [case for case in all_cases().values() if case.op == op]
    assert {"differential", "hard", "serving"} <= {case.kind for case in cases}
    assert any(case.quick for case in cases)


def test_the_generator_is_splitmix64_and_never_changes():
    random = Random("")
    random._key = type(random._key)(0x9E3779B97F4A7C15)  # The published sequence for a seed of 0.
    assert [word % 2**64 for word in random.words(2).tolist()] == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4]
    assert digest({"x": Random("pinned").bell(3, 1000).bfloat16()}) == "f3ef67bbc5720673"


def test_the_chosen_seeds_are_as_extreme_as_they_claim():
    for seed, stream, index, word in hard_draws.EXTREME_WORDS:
        assert uniform(seed, 7, stream, torch.tensor(index)) == (1 - 2**-24 if word else 2**-32)
    assert uniform(hard_speculation.SMALLEST_UNIFORM, 7, ACCEPT_STREAM, torch.tensor(0)) == 2**-32
    assert uniform(hard_speculation.LARGEST_UNIFORM, 7, ACCEPT_STREAM, torch.tensor(0)) == 1 - 2**-24


@pytest.mark.slow
def test_the_reference_gives_the_answers_that_the_hard_cases_state():
    ops = ps.select("cpu", backend="reference")
    results = [run_case(case, ops, Settings()) for case in all_cases().values() if case.kind == "hard"]
    assert [(result.id, result.message) for result in results if result.outcome not in ("passed", "skipped")] == []


def test_seeded_cases_are_the_same_at_every_label_and_level():
    interpreted = ps.select("cpu", backend=Altered("entropy", None, "interpreted"), verify=False)
    for case in all_cases().values():
        if case.kind == "seeded":
            one, other = run_case(case, eager(), Settings()), run_case(case, interpreted, Settings(quick=True))
            assert one.tokens and (one.inputs, one.tokens) == (other.inputs, other.tokens)


def test_a_call_that_goes_to_another_backend_is_no_pass():
    class Older(ps.Backend):
        name = "older"

        def implementations(self, device):
            return {"bitmask": lambda logits, mask: eager().bitmask(logits, mask)}

    ops = ps.select("cpu", backend=Older(), verify=False)
    names = "bitmask/differential/no-optional-arguments", "bitmask/differential/v1000", "entropy/differential/v1000"
    assert [run_case(all_cases()[name], ops, Settings()).outcome for name in names] == [
        "passed",
        "fallback",
        "fallback",
    ]


def outcome_of(op, change, **values):
    """The result of one call, on a backend that changes its arguments first."""
    case = Case(op, "hard", "margin", lambda context: context.check(op, **arguments(context, op, values)), False)
    result = run_case(case, ps.select("cpu", backend=Altered(op, change), verify=False), Settings())
    return result.outcome, result.tokens_excused


@pytest.mark.parametrize(("gap", "verdict"), [(SCORE_MARGIN / 3, ("passed", 1)), (SCORE_MARGIN * 2, ("failed", 0))])
class TestATokenIsExcusedOnlyWithinTheMargin:
    @pytest.mark.parametrize("op", ["gumbel_sample", "sample", "rejection_sample"])
    @pytest.mark.parametrize(("rival", "stream"), [(1, 1), (128, 0)], ids=["in-one-tile", "between-tiles"])
    def test_draw(self, op, rival, stream, gap, verdict):
        noise = gumbel(5, 7, stream, torch.arange(2))
        logits = torch.full((1, 129), -math.inf)
        logits[0, 0], logits[0, rival] = 0, noise[0] - noise[1] - gap
        nudge = (torch.arange(129) == rival) * 2 * gap
        assert outcome_of(op, lambda right, a: right(logits=a.logits + nudge), logits=logits, seeds=[5]) == verdict

    def test_acceptance(self, gap, verdict):
        p = float(uniform(5, 7, ACCEPT_STREAM, torch.tensor(0))) * (1 + gap)
        values = {"logits": torch.tensor([[p, 1 - p], [1, 0]]).log(), "draft_logits": torch.tensor([[[1.0, 0]]]).log()}
        values |= {"slots": [0, 0], "seeds": [5], "drafts": [[0]], "row_starts": [0, 2]}
        nudge = torch.tensor([0, 2 * gap / (1 - p)])
        assert outcome_of("rejection_sample", lambda right, a: right(logits=a.logits + nudge), **values) == verdict


@pytest.mark.parametrize("op", ["apply_top_k_top_p", "sampling_mask"])
@pytest.mark.parametrize(("gap", "outcome"), [(MASS_MARGIN / 3, "passed"), (MASS_MARGIN * 2, "failed")])
def test_a_cutoff_is_excused_only_within_the_margin(op, gap, outcome):
    values = {"logits": torch.tensor([[0.5, 0.3, 0.2]]).log(), "top_p": [0.5 + gap]}
    assert outcome_of(op, lambda right, a: right(top_p=a.top_p - 2 * gap), **values)[0] == outcome


@pytest.mark.slow
def test_most_cases_of_sample_reach_aligned_logits_and_most_reach_unaligned_ones():
    seen = set()

    def note(right, a):
        seen.add(not (a.logits.data_ptr() % 16 or a.logits.stride(0) % 16 or a.logits.shape[1] % 16))
        return right()

    ops, reached = ps.select("cpu", backend=Altered("sample", note, "simulated"), verify=False), Counter()
    cases = [case for case in all_cases().values() if case.op == "sample" and case.kind != "serving"]
    for case in cases:
        seen.clear()
        outcome = run_case(case, ops, Settings()).outcome
        assert outcome in ("passed", "skipped")
        reached.update([outcome, *seen])
    assert min(reached[True], reached[False]) > 0.75 * reached["passed"], reached


@pytest.mark.parametrize("signature", [None, "int64(int64[:])"], ids=["compiled-on-demand", "declared"])
def test_numba_code_that_warm_up_has_run_passes_the_late_compile_case(signature):
    numba = pytest.importorskip("numba")
    size = numba.njit(signature)(lambda values: values.size)

    def with_numba(right, a):
        size(torch.arange(8).numpy()[:: 2 if signature and len(a.logits) > 100 else 1])
        return right()

    ops = ps.select("cpu", backend=Altered("entropy", with_numba), verify=False)
    assert run_case(all_cases()["entropy/serving/no-late-compile"], ops, Settings()).outcome == "passed"


@pytest.mark.parametrize(
    ("name", "spoiled", "message"),
    [
        ("scores-garbage-int32", None, ""),
        ("scores-garbage-int32", 0, "result.tokens"),
        ("scores-garbage-int32", 3, "that is topk_logprobs"),
        ("scores-garbage-int32", 4, "token_logprobs"),
        ("scores-garbage-int32", 5, "that is entropy"),
        ("side-outputs-v33-int32", None, ""),
        ("side-outputs-v33-int32", 2, "logprobs["),
        ("side-outputs-v33-int32", 3, "ranks["),
        ("side-outputs-v33-int32", 5, "entropies["),
        ("side-outputs-v33-int32", 6, "the mask of row"),
        ("draft-logits-v1000", None, ""),
        ("draft-logits-v1000", 0, "that is rejection_sample"),
    ],
)
def test_each_result_of_a_fused_draw_is_judged(name, spoiled, message):
    class Fused(Altered):
        def implementations(self, device):
            functions = {name: getattr(eager(), name) for name in OPS}

            @functools.wraps(FUSED_OPS["sample_and_score"].reference)
            def sample_and_score(**given):
                return tuple(x + (at == spoiled) for at, x in enumerate(from_parts(functions)(**given)))

            return functions | {"sample_and_score": sample_and_score}

    case = all_cases()[f"sample/differential/with-{name}"]
    result = run_case(case, ps.select("cpu", backend=Fused(None, None, "simulated"), verify=False), Settings())
    assert result.outcome == ("failed" if message else "passed") and message in result.message, result.message
    assert not message or re.search(r"\n  row \d+: logits .*\n  slot ", result.message, re.DOTALL), result.message
    assert run_case(case, eager(), Settings()).outcome == "skipped"
