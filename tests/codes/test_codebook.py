import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from orthokit import InputError, codebook
from orthokit.codes._families import FAMILIES


def largest_cosine(codes, rows=None):
    cosines = codes[:rows].double() @ codes.double().T / codes.shape[1]
    return cosines.fill_diagonal_(-1).max().item()


@given(count=st.integers(2, 300), length=st.integers(9, 200) | st.none(), seed=st.integers(0, 9))
def test_any_request_gets_distinct_codes_of_one_norm(count, length, seed):
    codes = codebook(count, length, seed=seed)
    assert codes.shape == (count, length or codes.shape[1])
    torch.testing.assert_close(codes.square().mean(1), torch.ones(count))
    assert largest_cosine(codes) < (1e-6 if count <= 2 * codes.shape[1] else 0.7)
    assert torch.equal(codes, codebook(count, length, seed=seed))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("count", [2, 10, 100])
def test_each_family_keeps_the_cosine_that_it_is_ranked_by(family, count):
    codes = codebook(count, family=family)
    length = codes.shape[1]
    assert largest_cosine(codes) <= FAMILIES[family].cosine(count, length) + 1e-5 < 1
    assert not FAMILIES[family].is_binary(length) or (codes.abs() == 1).all()


@pytest.mark.parametrize(
    ("count", "length", "limit"),
    [(1000, 512, 1e-6), (100, 192, 1e-6), (1623, None, 0.0625), (100_000, 512, 0.0625), (9000, 600, 0.063)],
)
def test_many_classes_stay_well_separated(count, length, limit):
    assert largest_cosine(codebook(count, length), rows=100) <= limit


def test_an_optimised_frame_finds_the_icosahedron():
    from orthokit.codes._spherical import frame

    assert largest_cosine(frame(12, 3)) == pytest.approx(5**-0.5, abs=0.02)


def test_the_global_random_state_is_left_alone():
    before = torch.get_rng_state()
    codebook(3, 7), codebook(50, 9), codebook(10)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((100, 255, "kasami"), "16 codes of length 255.*length 16383"),
        ((1,), "at least 2"),
        ((100, 3), "at least 7"),
        ((10, None, "golden"), "no code family"),
        ((10**7, 512), "limit"),
    ],
)
def test_impossible_requests_are_explained(arguments, message):
    with pytest.raises(InputError, match=message):
        codebook(*arguments)
