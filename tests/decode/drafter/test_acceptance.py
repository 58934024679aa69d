"""On SmolLM2's edits of code, the bounded drafter keeps up with exact suffix trees."""

import pytest
from drafter.plain_tree import TreeDrafter
from drafter.replay import SCENARIOS, compare, replay

import portable_sampling as ps


@pytest.mark.parametrize("scenario", SCENARIOS)
@pytest.mark.slow
def test_it_accepts_as_many_tokens_as_a_plain_suffix_tree(scenario):
    (drafted, accepted, _), (tree_drafted, tree_accepted, _) = compare(
        ps.select("cpu", backend="eager"), **SCENARIOS[scenario]
    )
    assert tree_accepted > 900  # About half of all tokens: the tree is a real rival.
    assert accepted >= 0.95 * tree_accepted
    assert drafted <= 1.05 * tree_drafted  # Nor does it get there by drafting more.


def test_the_tree_follows_the_most_frequent_continuation():
    tree = TreeDrafter(store_tokens=1, max_spec_factor=2.0, min_token_prob=0.5)
    for output in ([1, 2, 3, 4], [1, 2, 5], [1, 2, 3, 4], [1, 6]):
        tree.finish(output)
    assert tree.propose([9, 1]) == [2, 3]
    assert tree.propose([9, 1, 2]) == [3, 4]


def test_a_replay_counts_drafts_up_to_the_first_wrong_one():
    # The prefill makes 1. Then the drafts are [2], all right, and [4, 5, 6], wrong from the second on.
    assert replay(TreeDrafter(store_tokens=0), [([1, 2, 3, 4, 5, 6], [1, 2, 3, 4, 9])]) == (4, 2, 3)
