"""A description tells other data from the same, and leaves the data as it was."""

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import milepost as mp
from milepost.data.description import describe, differences

IMAGES = np.random.RandomState(0).randint(0, 255, (20, 80, 80), np.uint8)


def rows(root="/data", label=0, text="a cat", scale=1.0, images=IMAGES):
    return [
        {"path": f"{root}/{n}.png", "label": label * (n == 7), "text": text, "image": image}
        | {"features": scale * torch.arange(n, n + 5.0)}
        for n, image in enumerate(images)
    ]


def changed(before, now):
    return differences(describe(before), describe(now))


@pytest.mark.parametrize("edit", [{"label": 1}, {"text": "a dog"}, {"images": IMAGES[::-1]}])
def test_one_other_label_word_or_image_shows(edit):
    assert changed(DataLoader(rows()), DataLoader(rows(**edit))) == ["samples are other ones"]


@pytest.mark.parametrize(
    "edit", [{"root": "/scratch/7"}, {"scale": 1.00001}, {"images": IMAGES + (IMAGES % 9 == 0)}]
)
def test_a_move_rounding_and_another_decoder_do_not(edit):
    assert changed(DataLoader(rows()), DataLoader(rows(**edit))) == []


def test_a_length_a_batch_size_and_a_seed_are_named():
    assert changed(DataLoader(rows(), 2), DataLoader(rows()[1:], 4)) == [
        "batch size was 2 and is 4",
        "length was 20 and is 19",
    ]
    before, now = (mp.Loader(rows(), 2, seed=seed) for seed in (1, 2))
    assert changed(before, now) == ["seed was 1 and is 2"]


class Counted:
    reads = 0

    def __len__(self):
        return 10

    def __getitem__(self, index):
        self.reads += 1
        return torch.rand(3)


def test_reading_the_samples_changes_neither_the_dataset_nor_the_generators():
    dataset, before = Counted(), torch.get_rng_state()
    assert describe(DataLoader(dataset))["samples"] == describe(DataLoader(Counted()))["samples"]
    assert dataset.reads == 0 and torch.equal(before, torch.get_rng_state())
