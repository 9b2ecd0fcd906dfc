"""Butina, MaxMin and splits, against their definitions on whole matrices."""

import pytest
import torch

from foldnorm import fingerprints as fp
from foldnorm.fingerprints import _clusters, _picking

from fingerprints.oracle import assert_equal, exact_scores, make_sets, passing


@pytest.fixture(params=["whole", "small batches"])
def batches(request, monkeypatch, device):
    if request.param != "whole":
        monkeypatch.setattr(_clusters, "_BATCH_MATCHES", 200)
        monkeypatch.setattr(_clusters, "_BATCH_QUERIES", {"cpu": 20, "cuda": 20})
        monkeypatch.setattr(_picking, "_SHORTLIST", 7)
        monkeypatch.setattr(_picking, "_SCORES_AT_ONCE", 100)


def families(count, device):
    return make_sets(count, 0, 48, device, density=0.2, families=count // 5 + 1)[0]


@pytest.mark.parametrize("threshold", [0, 0.4, 0.7, 1])
@pytest.mark.parametrize("count", [0, 1, 300])
def test_butina(count, threshold, batches, device):
    packed = families(count, device)
    is_near = passing(packed, None, threshold).cpu()
    labels, centres = torch.full((count,), -1), []
    for _, centre in sorted(zip(is_near.sum(1).tolist(), range(count), strict=True), reverse=True):
        if labels[centre] < 0:
            labels[is_near[centre] & (labels < 0)] = labels[centre] = len(centres)
            centres.append(centre)
    expected = labels.to(device), torch.tensor(centres, dtype=torch.int64, device=device)
    assert_equal(tuple(fp.butina(packed, threshold)), expected)


def test_a_pair_at_the_threshold_are_neighbours(device):
    packed = fp.pack(torch.arange(16) < torch.tensor([[7], [10]])).to(device)
    assert fp.butina(packed, 0.7).labels.tolist() == [0, 0]
    assert fp.butina(packed, 0.70000001).labels.tolist() == [1, 0]
    with pytest.raises(fp.SplitError):
        fp.split(packed, 0.7, (0.5, 0.5))


@pytest.mark.parametrize(("count", "picked"), [(0, 0), (1, 1), (9, 0), (150, 150), (900, 60)])
def test_max_min(count, picked, batches, device):
    packed = families(count, device)
    scores, picks = exact_scores(packed, packed).cpu().fill_diagonal_(2), [count // 2][:picked]
    while len(picks) < picked:
        picks.append(int(scores[picks].amax(0).argmin()))
    found = fp.max_min(packed, picked, first=count // 2)
    assert (found.tolist(), found.dtype, found.device) == (picks, torch.int64, packed.device)


@pytest.mark.parametrize("fractions", [(0.8, 0.1, 0.1), (0.5, 0, 0.5), [0.2] * 5, [1]], ids=str)
def test_a_split_has_its_sizes_and_no_leak(fractions, batches, device):
    packed = families(400, device)
    parts = fp.split(packed, 0.7, fractions)
    assert [len(each) for each in parts] == [round(400 * each) for each in fractions]
    assert torch.cat(parts).sort().values.tolist() == list(range(400))
    part_of = torch.empty(400, dtype=torch.int64, device=device)
    for number, part in enumerate(parts):
        part_of[part] = number
    a, b = passing(packed, None, 0.7).nonzero().T
    assert len(a) > 400
    assert torch.equal(part_of[a], part_of[b])


def test_the_seed_alone_decides_a_split(device):
    packed = families(100, "cpu")
    first, other = (fp.split(packed, 0.7, seed=seed) for seed in (1, 2))
    assert_equal([each.cpu() for each in fp.split(packed.to(device), 0.7, seed=1)], list(first))
    assert not torch.equal(first[2], other[2])


def groups_of(*sizes):
    return torch.eye(len(sizes)).repeat_interleave(torch.tensor(sizes), 0)


@pytest.mark.parametrize("seed", range(5))
def test_sizes_that_need_a_second_try(seed):
    parts = fp.split(groups_of(30, 30, 20, 20, 20), 0.5, (0.5, 0.5), seed=seed)
    assert [len(each) for each in parts] == [60, 60]


def test_sizes_that_cannot_be_had(batches, device):
    places = torch.arange(203)
    links = (places >= places[:200, None]) & (places < places[:200, None] + 4)
    chain = links[torch.randperm(200)].to(device)
    with pytest.raises(fp.SplitError, match=r"160, 20, 20 cannot be had.* the largest of 200"):
        fp.split(chain, 0.6)
    with pytest.raises(fp.SplitError, match="nearest found are 85, 15"):
        fp.split(groups_of(85, 15), 0.5, (0.8, 0.2))
    assert len(fp.split(groups_of(85, 15), 0.5, (0.8, 0.2), tolerance=0.05)[1]) == 15
    assert [len(each) for each in fp.split(chain[:0], 0.5)] == [0, 0, 0]


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda x: fp.butina(x, 35), "threshold is 35.0"),
        (lambda x: fp.max_min(x, 4), "count is 4, but there are only 3"),
        (lambda x: fp.max_min(x, 2, first=3), "first is 3"),
        (lambda x: fp.max_min(x, 2, first=-1), "first is -1"),
        (lambda x: fp.split(x, 0.5, (80, 20)), "add up to 1"),
        (lambda x: fp.split(x, 0.5, (1.5, -0.5)), "0 or more"),
        (lambda x: fp.split(x, 0.5, tolerance=-1), "tolerance is -1"),
    ],
)
def test_wrong_use_names_its_cause(call, cause):
    with pytest.raises(ValueError, match=cause):
        call(groups_of(1, 1, 1))
