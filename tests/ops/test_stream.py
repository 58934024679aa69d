"""The random stream is an interface. If a frozen value here changes, the code is wrong, not the test."""

import pytest
import torch

import portable_sampling as ps
from portable_sampling.ops.stream import gumbel, philox, uniform

# Random123's known answers for Philox4x32-10: counter, key, output.
KNOWN_ANSWERS = [
    ((0, 0, 0, 0), (0, 0), (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)),
    ((0xFFFFFFFF,) * 4, (0xFFFFFFFF,) * 2, (0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD)),
    (
        (0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344),
        (0xA4093822, 0x299F31D0),
        (0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1),
    ),
]
SEEDS = torch.tensor([0, 1, 42, -1, 2**63 - 1, -(2**63), 0x0123456789ABCDEF, 2**32])
POSITIONS = torch.tensor([0, 1, 7, 100, 4096, 65_536, 2**31 - 1, 12])
BACKENDS = pytest.mark.parametrize("backend", ["reference", "eager", "cpu"])


@pytest.mark.parametrize(("counter", "key", "expected"), KNOWN_ANSWERS)
def test_philox_gives_the_published_answers(counter, key, expected):
    assert tuple(philox(tuple(map(torch.tensor, counter)), key).tolist()) == expected


def test_uniforms_and_noise_come_from_those_words():
    expected = ((torch.tensor(KNOWN_ANSWERS[0][2]) % 2**31).double() + 0.5) / 2**31
    assert torch.equal(uniform(0, 0, 0, torch.arange(4)), expected)
    torch.testing.assert_close(gumbel(0, 0, 0, torch.arange(4)), -(-(1 - expected).log()).log())


def logits_for(vocab, multiplier=7919):
    """The same on every machine and torch version: whole-number arithmetic, divided by a power of two."""
    ids = torch.arange(vocab)
    return ((ids * ids + multiplier * ids) % 1021 / 128).expand(len(SEEDS), -1)


FROZEN_DRAWS = [
    (100, {"temperature": 2.0}, [39, 49, 19, 80, 91, 97, 46, 71]),
    (1_000, {"temperature": 1.0}, [956, 68, 482, 260, 319, 290, 319, 856]),
    (50_257, {"temperature": 0.75, "top_p": 0.875}, [19152, 35924, 17481, 10330, 25168, 4107, 17468, 37518]),
    (151_936, {"temperature": 1.0}, [19112, 35924, 106373, 71696, 101001, 94129, 73354, 37518]),
    (
        32_000,
        {"temperature": 1.5, "top_k": 500, "top_p": 0.75, "min_p": 0.0625},
        [19152, 25538, 17495, 10321, 20784, 4222, 17468, 21937],
    ),
]


@BACKENDS
@pytest.mark.parametrize(("vocab", "settings", "expected"), FROZEN_DRAWS)
def test_frozen_draws(backend, vocab, settings, expected):
    state = ps.SlotState(seeds=SEEDS, **{name: torch.full((8,), value) for name, value in settings.items()})
    result = ps.select("cpu", backend=backend).sample(logits_for(vocab), torch.arange(8), POSITIONS, state)
    assert result.tokens.tolist() == expected


@BACKENDS
def test_frozen_drafts_and_verdicts(backend):
    ops, slots, temperature = ps.select("cpu", backend=backend), torch.arange(8), torch.full((8,), 3.0)
    draft_logits = logits_for(1000, multiplier=31)
    drafts = ops.gumbel_sample(draft_logits, slots, temperature, SEEDS, POSITIONS, drafting=True)
    assert drafts.tolist() == [863, 5, 836, 868, 798, 524, 709, 243]
    tokens, _ = ops.rejection_sample(
        logits_for(1000).repeat(2, 1),
        slots.repeat_interleave(2),
        temperature,
        SEEDS,
        torch.stack((POSITIONS, POSITIONS + 1), dim=1).flatten(),
        drafts[:, None],
        torch.arange(0, 17, 2),
        draft_logits[:, None],
    )
    assert tokens.tolist() == [[863, 405], [5, 308], [592, -1], [868, 836], [798, 13], [220, -1], [512, -1], [243, 970]]
