"""One seed that serves several sequences."""

import pytest

import portable_sampling as ps


def test_derived_seeds_are_the_same_in_every_release():
    assert [ps.derive_seed(7, index) for index in range(3)] == [7, 4612647665665803000, 8497075821577438062]
    assert ps.derive_seed(-2, 0) == -2
    assert ps.derive_seed(-2, 1) == ps.derive_seed(2**64 - 2, 1)


def test_neighbouring_seeds_share_no_derived_seed():
    assert len({ps.derive_seed(seed, index) for seed in range(50) for index in range(50)}) == 2500


@pytest.mark.parametrize(("seed", "index"), [(2**64, 1), (None, 1), (7, -1), (7, 0.5)])
def test_bad_arguments_are_refused(seed, index):
    with pytest.raises((TypeError, ValueError), match=r"seed|index"):
        ps.derive_seed(seed, index)
