"""Checks that a forced plan was followed, and what the loaded kernels can do."""

from functools import cache

import pytest
import torch

import foldnorm

# (threads in a team, pieces of a row, how those are joined)
IN_CLUSTER = "split=0"
TEAMS = {
    "lane": (1, 1, IN_CLUSTER),
    "lanes": (8, 1, IN_CLUSTER),
    "warp": (32, 1, IN_CLUSTER),
    "warps": (96, 1, IN_CLUSTER),
    "cluster": (64, 3, IN_CLUSTER),
    "large_cluster": (96, 11, IN_CLUSTER),
}
SPLIT_TEAMS = {"split": (64, 5, "split=1"), "split_lanes": (4, 40, "split=1")}


def assert_followed(plan, *words):
    assert set(words) <= set(plan.replace(";", " ").split()), plan


def assert_all_followed(plans, *words):
    assert plans, "no kernel ran"
    for plan in plans:
        assert_followed(plan, *words)


@cache
def has_clusters():
    """Asks the kernels, since PTX for an older card has none on a card that does."""
    with foldnorm.plans.watch() as plans:
        foldnorm.layer_norm(torch.ones(1, 32768, device="cuda"), 32768)
    return not {"pieces=1", "split=1"} & set(plans[0].split())


def needs_clusters():
    if not has_clusters():
        pytest.skip("needs a card with clusters, and kernels that are built for it")
