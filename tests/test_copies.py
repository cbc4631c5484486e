"""Near copies stay in one split, and different things that look alike do not."""

import numpy as np
import pytest
import torch
from PIL import Image

from mcbm.config import DataSettings
from mcbm.data import duplicates
from mcbm.data.dataset import load_dataset
from mcbm.data.photos import Photos

TURNS = list(Image.Transpose)


def texture(random, cells):
    return Image.fromarray(random.integers(0, 255, (cells, cells), "u1")).resize((160, 160))


def saved(folder, pictures):
    paths = [folder / "ab"[k % 2] / f"{k}.jpg" for k in range(len(pictures))]
    for path, picture in zip(paths, pictures, strict=True):
        path.parent.mkdir(exist_ok=True)
        picture.save(path, quality=85)
    return Photos.of(paths), torch.arange(len(paths)) % 2


@pytest.mark.parametrize("large", [False, True])
def test_mirrored_and_turned_copies_are_found_and_only_across_groups(large, tmp_path, monkeypatch):
    if large:
        for name, value in (("_BLOCK", 16), ("_ALL_PAIRS_BELOW", 0), ("_EVERY_VIEW_BELOW", 0)):
            monkeypatch.setattr(duplicates, name, value)
    random = np.random.default_rng(0)
    pictures = [texture(random, 9) for _ in range(60)]
    pictures[21] = pictures[20].resize((100, 100))
    pictures += [
        pictures[0].resize((90, 90)),
        *(pictures[k].transpose(turn) for k, turn in enumerate(TURNS, 1)),
    ]
    pairs = duplicates.near_duplicates(*saved(tmp_path, pictures), torch.arange(68) // 60)
    assert {pair.rows for pair in pairs} == {(row, row + 60) for row in range(8)}
    data = load_dataset(tmp_path, DataSettings(), 0)
    group = {
        int(path.rpartition("/")[2][:-4]): g
        for path, g in zip(data.photos.paths, data.groups, strict=True)
    }
    assert all(group[row] == group[row + 60] for row in range(8)) and len({*group.values()}) == 59


def test_parts_of_one_design_stay_apart_while_their_copies_join(tmp_path, monkeypatch):
    random = np.random.default_rng(0)
    designs = [texture(random, 6) for _ in range(8)]
    parts = [Image.blend(designs[k // 8], texture(random, 28), 0.1) for k in range(64)]
    boxes = [(5, 5, 155, 155), (10, 0, 160, 150), (0, 0, 160, 160), (0, 9, 151, 160)]
    copies = [parts[k].crop(box) for k, box in enumerate(boxes)] + [parts[4].transpose(TURNS[0])]
    photos, labels = saved(tmp_path, parts + copies)
    sets = next(duplicates.near_copy_sets(photos, labels))
    assert len(set(sets[:64])) == 64 and sets[64:].tolist() == sets[:5].tolist()
    assert len(set(next(duplicates.near_copy_sets(photos, labels * 0)))) < 32  # They do look alike.
    monkeypatch.delattr(duplicates.overlay, "shared_detail")  # No pair is compared twice.
    assert (next(duplicates.near_copy_sets(photos, labels)) == sets).all()


@pytest.mark.parametrize("seed", range(3))
def test_a_pair_is_kept_once_as_it_is_and_once_in_its_best_other_view(seed):
    random = torch.Generator().manual_seed(seed)
    rows = (torch.randint(6, (200, 2), generator=random) * 400_000).sort().values.int()
    views = torch.randint(3, (200, 2), generator=random).byte()
    pairs, best = duplicates._Pairs(rows, views, torch.rand(200, generator=random)), {}
    for pair, (one, other), cosine in zip(*(column.tolist() for column in pairs), strict=True):
        best[*pair, one == other] = max(best.get((*pair, one == other), 0), cosine)
    joined = duplicates._Pairs.joined(pairs.take(slice(90)), pairs.take(slice(90, None)))
    assert joined.cosine.tolist() == sorted(best.values(), reverse=True)
