"""What surrogates are fitted on: equal for equal data, bounded, and validated."""

import random
from itertools import count, cycle

import numpy as np
import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader, Dataset, DistributedSampler, RandomSampler, TensorDataset

from usmm_lightning.data import loaders
from usmm_lightning.data.adapter import BatchAdapter
from usmm_lightning.data.batch_fields import BatchReader
from usmm_lightning.data.loaders import TransformedLoader
from usmm_lightning.surrogates import collection
from usmm_lightning.surrogates.fitting_data import from_levels
from usmm_lightning.utils.pixels import parse_channel_statistics

X = torch.randint(256, (60, 3, 8, 8), generator=torch.Generator().manual_seed(0)) / 255
Y = torch.arange(60) // 20


def collect(loader, class_count=None, mean=None, std=None):
    adapter = BatchAdapter(BatchReader(), *parse_channel_statistics(mean, std))
    return collection.collect_data(loader, adapter, class_count, progress=False)


class AugmentedDataset(Dataset):
    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        return X[index] * (torch.rand(()) + random.random() + np.random.rand()) / 3, Y[index]


@pytest.fixture
def limit_to_36_images(monkeypatch):
    monkeypatch.setattr(collection, "MAX_IMAGES", 36)
    monkeypatch.setattr(collection, "MAX_PIXELS", 36 * 64)
    monkeypatch.setattr(loaders, "MAX_ORDERED_LENGTH", 36)


def test_hash_of_augmented_data_ignores_order_batch_size_rank_and_global_state():
    dataset = AugmentedDataset()
    variants = [
        DataLoader(dataset, 7),
        DataLoader(dataset, 16, shuffle=True, drop_last=True),
        DataLoader(dataset, 8, shuffle=True, generator=torch.Generator().manual_seed(5)),
        *(DataLoader(dataset, 8, sampler=DistributedSampler(dataset, 7, rank)) for rank in (0, 3)),
    ]
    hashes = set()
    for seed, loader in enumerate(variants):
        torch.manual_seed(seed), random.seed(seed), np.random.seed(seed)
        hashes.add(collect(loader).content_hash)
    assert len(hashes) == 1


def test_transformed_loader_is_repeatable_and_covers_every_rank():
    def invert_images(batch):
        return 1 - batch[0], batch[1]

    dataset = TensorDataset(X, Y)
    loader = DataLoader(dataset, 8, sampler=DistributedSampler(dataset, 2, 1))
    assert collect(TransformedLoader(loader, invert_images)).content_hash == collect([(1 - X, Y)]).content_hash


def test_hash_changes_with_one_pixel_one_label_or_the_class_count():
    x, y = X.clone(), Y.clone()
    x[5, 0, 0, 0], y[5] = 1 - x[5, 0, 0, 0], 2
    with pytest.warns(UserWarning, match="cover 3 of 4 classes"):
        wider = collect([(X, Y)], class_count=4)
    assert len({data.content_hash for data in (collect([(X, Y)]), collect([(x, Y)]), collect([(X, y)]), wider)}) == 4


def test_normalised_reversed_and_soft_labelled_batches_give_the_same_data():
    batches = [{"image": (X.flip(0) - 0.4) / 0.2, "label": torch.eye(3)[Y.flip(0)] * 0.7 + 0.1}]
    assert collect(batches, mean=0.4, std=0.2).content_hash == collect([(X, Y)]).content_hash


def test_subset_sampler_and_ignored_labels_exclude_images():
    expected = collect([(X[10:], Y[10:])]).content_hash
    sampler = torch.utils.data.SubsetRandomSampler(torch.arange(10, 60))
    assert collect(DataLoader(TensorDataset(X, Y), 8, sampler=sampler)).content_hash == expected
    assert collect([(X, Y.masked_fill(torch.arange(60) < 10, -100))]).content_hash == expected


def test_generators_of_a_loader_do_not_advance():
    generator, dataset = torch.Generator().manual_seed(1), TensorDataset(X, Y)
    expected = generator.get_state()
    collect(DataLoader(dataset, 8, shuffle=True, generator=generator))
    collect(DataLoader(dataset, None, sampler=BatchSampler(RandomSampler(dataset, generator=generator), 8, False)))
    assert torch.equal(generator.get_state(), expected)


@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_persistent_workers_continue_their_epoch():
    loader = DataLoader(TensorDataset(X, Y), 20, num_workers=1, persistent_workers=True, multiprocessing_context="fork")
    iterator = iter(loader)
    next(iterator)
    assert len(collect(loader).labels) == 60
    assert torch.equal(torch.cat([y for _, y in iterator]), Y[20:])


def test_images_of_varying_size_and_channels_take_the_most_common_size():
    data = collect([(X[:40], Y[:40]), (torch.rand(20, 1, 12, 10), Y[40:])])
    assert data.images.shape == (60, 3, 8, 8)


def test_large_images_are_reduced_with_their_aspect_ratio(monkeypatch):
    monkeypatch.setattr(collection, "MAX_SIDE", 8)
    assert collect([(torch.rand(60, 1, 8, 32), Y)]).images.shape == (60, 1, 4, 16)


@pytest.mark.usefixtures("limit_to_36_images")
def test_long_sorted_stream_gives_a_balanced_sample_in_any_order():
    x, y = torch.rand(300, 3, 8, 8), torch.arange(300) // 100
    data = collect(zip(x.split(10), y.split(10), strict=True))
    assert data.labels.bincount().tolist() == [12, 12, 12]
    assert data.content_hash == collect([(x.flip(0), y.flip(0))]).content_hash


@pytest.mark.usefixtures("limit_to_36_images")
def test_infinite_stream_and_long_sorted_data_set_are_read_in_part():
    assert len(collect((torch.rand(60, 3, 8, 8), Y) for _ in count()).labels) == 36
    indices = []

    class LongDataset(Dataset):
        def __len__(self):
            return 30_000

        def __getitem__(self, index):
            indices.append(index)
            return torch.rand(3, 8, 8), index // 10_000

    assert collect(DataLoader(LongDataset(), 4)).labels.unique().tolist() == [0, 1, 2]
    assert len(indices) <= 40


@pytest.mark.parametrize(
    ("batches", "class_count", "message"),
    [
        ([], None, "Too few images.* has 0 labelled"),
        ([(X[::6], Y[::6])], None, "Too few images.* has 10 labelled"),
        (cycle([(X[::6], Y[::6])]), None, "Too few images.* has 10 labelled"),
        ([(X, Y * 0)], 3, "only one class"),
        ([X], None, "no labels.*label_key"),
        ([(X, Y)], 2, "Label 2 is out of range"),
        ([(X, Y)], 1, "class_count must be"),
        ([(X * 255, Y)], None, r"must lie in \[0, 1\]"),
        ([(X, Y), (X[:, :2], Y)], None, r"\[2, 3\] channels"),
    ],
)
def test_unusable_data_is_rejected(batches, class_count, message):
    with pytest.raises(ValueError, match=message):
        collect(batches, class_count)


def test_a_repeating_loader_gives_each_image_once_and_is_soon_left():
    expected, batch_indices = collect([(X, Y)]).content_hash, count()
    assert collect((X, Y) for _ in batch_indices).content_hash == expected
    assert next(batch_indices) < 30
    dataset = TensorDataset(X, Y)
    sampler = RandomSampler(dataset, replacement=True, num_samples=10**12)
    assert collect(DataLoader(dataset, 8, sampler=sampler)).content_hash == expected


@pytest.mark.usefixtures("limit_to_36_images")
def test_duplicates_do_not_fill_the_sample():
    assert len(collect([(X, Y)] * 5).images.unique(dim=0)) == 36


def test_a_finite_loader_is_read_beyond_a_long_run_of_duplicates():
    blank = torch.zeros(500, 3, 8, 8), torch.zeros(500, dtype=torch.long)
    assert len(collect([blank] * 4 + [(X, Y)]).labels) == 61


def test_deep_images_keep_their_precision_in_any_batches():
    x = torch.cat([X[:30], torch.randint(4096, (30, 3, 8, 8)) / 65535])
    data = collect([(x, Y)])
    assert torch.equal(from_levels(data.images).unique(dim=0), x.unique(dim=0))
    assert data.content_hash == collect(zip(x.split(7), Y.split(7), strict=True)).content_hash
    assert collect([(X, Y)]).images.dtype == torch.uint8
