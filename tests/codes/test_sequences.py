import math

import numpy as np
import pytest
import scipy.linalg
import sdr
import torch

from orthokit import InputError, codes


def bits(rows):
    return ["".join("01"[chip > 0] for chip in row.tolist()) for row in rows]


def correlations(rows):
    spectra = torch.fft.fft(rows.double())
    return torch.fft.ifft(spectra[:, None] * spectra.conj()).real.round().long()


def up_to_rotation(rows):
    return {min(row[i:] + row[:i] for i in range(len(row))) for row in bits(rows)}


def test_kasami_is_the_papers_table():
    assert bits(codes.kasami(4)) == [
        "111101011001000",
        "001011101111110",
        "100110000010011",
        "010000110100101",
    ]


def test_kasami_is_matlabs_set():
    ours = codes.kasami(4, base=codes.m_sequence(4, taps=[1], state=[1, 0, 0, 0]))
    assert set(bits(ours)) == {"100010011010111", "001111110111010", "111001000001100", "010100101100001"}


@pytest.mark.parametrize("phase", range(15))
def test_kasami_is_a_simplex_from_every_phase(phase):
    rows = codes.kasami(4, base=codes.m_sequence(4).roll(phase))
    assert torch.equal(rows @ rows.T, 20 * torch.eye(4) - 5)


def test_gold_gives_the_gps_codes():
    pair = codes.m_sequence(10, taps=[7]), codes.m_sequence(10, taps=[8, 7, 4, 2, 1])
    chips = codes.gold(10, pair=pair)[2:][[5, 6, 7, 8, 17], :10]
    assert [f"{int(row, 2):o}" for row in bits(chips)] == ["1440", "1620", "1710", "1744", "1133"]


@pytest.mark.parametrize(
    ("rows", "count", "values"),
    [
        (codes.kasami(8), 16, {-17, -1, 15}),
        (codes.kasami(6, large=True), 520, {-17, -9, -1, 7, 15}),
        (codes.gold(6), 65, {-17, -1, 15}),
        (codes.gold(7), 129, {-17, -1, 15}),
        (codes.m_sequence(9)[None], 1, {-1}),
    ],
)
def test_periodic_correlations_take_their_published_values(rows, count, values):
    table = correlations(rows)
    table[range(count), range(count), 0] = -1
    assert len(rows) == count
    assert set(table.unique().tolist()) == values


def test_kasami_agrees_with_sdr():
    theirs = torch.tensor(np.array([sdr.kasami_code(63, index) for index in range(-1, 7)])) * 2.0 - 1
    assert up_to_rotation(codes.kasami(6, base=theirs[0])) == up_to_rotation(theirs)


def test_gold_agrees_with_sdr():
    theirs = torch.tensor(np.array([sdr.gold_code(31, index) for index in range(-2, 31)])) * 2.0 - 1
    assert set(bits(codes.gold(5, pair=(theirs[0], theirs[1])))) == set(bits(theirs))


@pytest.mark.parametrize("length", [2, 3, 4, 5, 7, 11, 13])
def test_barker_agrees_with_sdr(length):
    assert codes.barker(length).tolist() == (sdr.barker_code(length) * 2 - 1).tolist()


@pytest.mark.parametrize(("length", "root"), [(7, 3), (64, 5), (139, 25)])
def test_zadoff_chu_agrees_with_sdr(length, root):
    np.testing.assert_allclose(
        codes.zadoff_chu(length, root), sdr.zadoff_chu_sequence(length, root), atol=1e-9
    )


def test_sylvester_and_walsh_agree_with_scipy_and_sdr():
    assert codes.hadamard(64).tolist() == scipy.linalg.hadamard(64).tolist()
    assert codes.walsh(16).tolist() == [(1 - 2 * sdr.walsh_code(16, row)).tolist() for row in range(16)]


def test_hadamard_serves_every_multiple_of_four_that_paley_and_sylvester_reach():
    beyond = {92, 116, 156, 172, 184, 188, 232, 236}
    for order in sorted({1, 2, *range(4, 257, 4)} - beyond):
        matrix = codes.hadamard(order)
        assert (matrix.abs() == 1).all()
        assert (matrix[0] == 1).all()
        assert torch.equal(matrix @ matrix.T, order * torch.eye(order)), order


@pytest.mark.parametrize("count", [2, 3, 50])
def test_simplex_has_equal_angles(count):
    rows = codes.simplex(count)
    torch.testing.assert_close(rows @ rows.T, count * torch.eye(count) - 1, atol=1e-4, rtol=0)


def test_quality_of_a_simplex_meets_the_welch_bound():
    found = codes.quality(codes.simplex(5))
    assert found.largest_cosine == pytest.approx(-0.25)
    assert found.largest_absolute_cosine == pytest.approx(found.welch_bound)
    assert found.smallest_distance == pytest.approx(math.sqrt(10))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: codes.kasami(5), "even degree"),
        (lambda: codes.kasami(8, large=True), "degree 8"),
        (lambda: codes.gold(8), "degree 8"),
        (lambda: codes.gold(21), "limit"),
        (lambda: codes.hadamard(92), "next order is 96"),
        (lambda: codes.walsh(12), "power of two"),
        (lambda: codes.barker(6), "length 6"),
        (lambda: codes.zadoff_chu(9, 3), "factor"),
        (lambda: codes.m_sequence(4, taps=[2]), "no maximal"),
    ],
)
def test_impossible_requests_are_explained(call, message):
    with pytest.raises(InputError, match=message):
        call()
