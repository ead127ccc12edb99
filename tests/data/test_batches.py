import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from orthokit.data import Augmentation, Normaliser, epoch_draws

CPU = torch.device("cpu")


def varied(image, augmentation, count=600):
    draws = epoch_draws(count, count, 0, 1, CPU)[0]
    return augmentation.apply(image.expand(count, -1, -1, -1), draws, torch.tensor([-1.0]))


def test_each_image_gets_its_own_shift_and_flip():
    image = torch.randint(256, (5, 6, 3), dtype=torch.uint8)
    padded = np.pad(image, ((1, 1), (1, 1), (0, 0)), "edge")
    crops = [padded[y : y + 5, x : x + 6] for y in range(3) for x in range(3)]
    for flip, expected in ((False, crops), (True, crops + [crop[:, ::-1] for crop in crops])):
        batch = varied(image, Augmentation(1, flip, 0))
        assert {image.numpy().tobytes() for image in batch} == {crop.tobytes() for crop in expected}


def test_cutout_blanks_a_square_round_any_pixel():
    expected = set()
    for y, x in np.ndindex(4, 5):
        image = np.ones((4, 5, 1), np.float32)
        image[max(0, y - 1) : y + 2, max(0, x - 1) : x + 2] = -1
        expected.add(image.tobytes())
    assert {
        image.numpy().tobytes() for image in varied(torch.ones(4, 5, 1), Augmentation(0, False, 3))
    } == expected


@given(count=st.integers(2, 300), size=st.integers(2, 64))
def test_an_epoch_has_every_image_and_no_batch_of_one(count, size):
    rows = epoch_draws(count, size, 0, 1, CPU)[..., 0]
    assert rows.unique().tolist() == list(range(count))
    assert rows.numel() < count + len(rows)
    assert 2 <= rows.shape[1] <= max(size, 3)


def test_an_image_is_mirrored_in_every_other_epoch():
    first, second = (epoch_draws(50, 50, 3, epoch, CPU)[0] for epoch in (1, 2))
    assert not torch.equal(first[:, 0], second[:, 0])
    assert (first[first[:, 0].argsort(), 1] + second[second[:, 0].argsort(), 1] == 1).all()
    assert 10 < first[:, 1].sum() < 40


def test_inputs_are_standardised_and_channels_last():
    inputs = Normaliser([0.2, 0.4, 1.0], [0.5, 0.1, 1.0], (4, 4))(
        torch.full((2, 2, 2, 3), 102, dtype=torch.uint8)
    )
    assert inputs.is_contiguous(memory_format=torch.channels_last)
    torch.testing.assert_close(inputs, torch.tensor([0.4, 0, -0.6]).view(3, 1, 1).expand(2, 3, 4, 4))
