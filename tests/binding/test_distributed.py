"""DDP, FSDP2 and DTensor on two gloo processes, beside the result of one process."""

import copy
import os
import traceback
from concurrent.futures import ProcessPoolExecutor
from datetime import timedelta
from functools import partial
from multiprocessing import get_context

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import (
    DTensor,
    Partial,
    Replicate,
    Shard,
    distribute_module,
    distribute_tensor,
)
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import SequenceParallel, parallelize_module

import foldnorm

from common.every_operator import OPERATORS, make_inputs, make_operator, train_step

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("distributed")]
assert_close = partial(torch.testing.assert_close, rtol=1e-4, atol=1e-4)
mesh = None


def join_group(rank, meeting_file):
    global mesh
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo", f"file://{meeting_file}", timedelta(seconds=60), world_size=2, rank=rank
    )
    mesh = init_device_mesh("cpu", (2,))


def failure_of(check, *arguments):
    torch.manual_seed(0)
    try:
        check(*arguments)
    except BaseException:
        return traceback.format_exc()
    return None


@pytest.fixture(scope="module")
def on_both(tmp_path_factory):
    meeting_file = tmp_path_factory.mktemp("group") / "meeting"
    ranks = [
        ProcessPoolExecutor(1, get_context("spawn"), join_group, (rank, meeting_file))
        for rank in range(2)
    ]

    def run(check, *arguments):
        for future in [rank.submit(failure_of, check, *arguments) for rank in ranks]:
            if failure := future.result():
                pytest.fail(failure, pytrace=False)

    yield run
    run(dist.destroy_process_group)
    for rank in ranks:
        rank.shutdown()


def whole(tensors):
    return [each.full_tensor() if isinstance(each, DTensor) else each for each in tensors]


def check_operator(name, dim, samples):
    module = make_operator(name, "cpu")
    inputs = make_inputs("cpu", samples)
    sharded = [
        distribute_tensor(each.detach(), mesh, [Shard(dim)]).requires_grad_() for each in inputs
    ]
    twin = distribute_module(copy.deepcopy(module), mesh)
    found = train_step(twin, sharded, lambda *both: twin(*both).full_tensor())
    assert_close(whole(found), train_step(module, inputs))


# Three samples make uneven shards, and one an empty shard.
@pytest.mark.parametrize(("dim", "samples"), [(0, 3), (0, 1), (1, 2), (2, 2), (3, 2)])
@pytest.mark.parametrize("name", OPERATORS)
def test_dtensor_input(name, dim, samples, on_both):
    on_both(check_operator, name, dim, samples)


def check_work_is_local(make, dim):
    module = distribute_module(make(), mesh)
    for layout in (torch.contiguous_format, torch.channels_last):
        x = distribute_tensor(torch.randn(4, 8, 6, 8), mesh, [Shard(dim)])
        x = x.contiguous(memory_format=layout).requires_grad_()
        with CommDebugMode() as communication, foldnorm.plans.watch() as plans:
            output = module(x)
            output.backward(output.detach())
        assert communication.get_total_counts() == 0
        assert len(plans) == 2
        assert output.placements == x.grad.placements == (Shard(dim),)
        assert module.weight.grad.placements == (Partial(),)
        assert output.is_contiguous() == output.to_local().is_contiguous()


@pytest.mark.parametrize(
    ("make", "dim"),
    [
        (partial(foldnorm.nn.LayerNorm, 8), 0),
        (partial(foldnorm.nn.RMSNorm, 8), 2),
        (partial(foldnorm.nn.LayerNorm2d, 8), 3),
        (partial(foldnorm.nn.GroupNorm, 2, 8), 0),
        (partial(foldnorm.nn.EvoNorm2dS0, 8, 2), 0),
    ],
)
def test_sharded_rows_need_no_communication(make, dim, on_both):
    on_both(check_work_is_local, make, dim)


def check_other_placements():
    x, module = torch.randn(4, 6, 8), make_operator("LayerNorm", "cpu").inner
    expected = module(x)
    halves = DTensor.from_local(x / 2, mesh, [Partial()])
    assert_close(module(halves).full_tensor(), expected)

    # Plain parameters count as replicated, and get the whole gradient.
    found = module(distribute_tensor(x, mesh, [Shard(1)])).full_tensor()
    assert_close(*(torch.autograd.grad(y.sin().sum(), module.weight) for y in (found, expected)))

    for dim in (0, 2):
        sharded = distribute_tensor(x.clone(), mesh, [Shard(dim)])
        with torch.no_grad():
            foldnorm.layer_norm_(sharded, 8, module.weight, module.bias)
        assert_close(sharded.full_tensor(), expected)

    grid = init_device_mesh("cpu", (1, 2))
    assert_close(module(distribute_tensor(x, grid, [Shard(2), Shard(0)])).full_tensor(), expected)
    with pytest.raises(TypeError, match="plain tensor"):
        foldnorm.layer_norm(x, 8, distribute_tensor(module.weight, mesh, [Shard(0)]))
    with pytest.raises(ValueError, match="same device mesh"):
        foldnorm.tanimoto(halves, distribute_tensor(x, grid, [Replicate(), Replicate()]))


def test_other_placements(on_both):
    on_both(check_other_placements)


def check_sequence_parallel(compiles):
    model = nn.Sequential(make_operator("patched", "cpu").inner)
    twin = parallelize_module(copy.deepcopy(model), mesh, {"0": SequenceParallel()})
    twin = torch.compile(twin, fullgraph=True, backend="aot_eager") if compiles else twin
    x = torch.randn(2, 6, 8, requires_grad=True)
    found = train_step(twin, [x], lambda x: twin(x.chunk(2, 1)[dist.get_rank()]).full_tensor())
    dist.all_reduce(found[1])
    assert_close(whole(found), train_step(model, [x]))


@pytest.mark.parametrize("compiles", [False, True])
def test_sequence_parallel(compiles, on_both):
    on_both(check_sequence_parallel, compiles)


def network():
    return nn.Sequential(
        nn.Conv2d(3, 8, 1),
        nn.GroupNorm(2, 8),
        foldnorm.nn.EvoNorm2dS0(8, 2),
        foldnorm.nn.LayerNorm2d(8),
        nn.Flatten(),
        nn.Linear(8 * 16, 16),
        nn.LayerNorm(16),
        nn.RMSNorm(16),
        nn.Linear(16, 4),
    )


def trained(model, batches):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for x in batches:
        foldnorm.dice_loss(
            model(x)[..., None], x[:, 0, 0, :1].gt(0).long(), activation="softmax"
        ).backward()
        optimizer.step()
        optimizer.zero_grad()
    return whole(model.parameters())


def shard_each(model, **options):
    for module in (model[1], model[2], model[6], model):
        fully_shard(module, mesh=mesh, **options)
    return model


def check_data_parallel(wrap, patches_first):
    model = network()
    twin = copy.deepcopy(model)
    if patches_first:
        assert len(foldnorm.patch(twin).patched) == 3
    twin = wrap(twin)
    if not patches_first:
        assert len(foldnorm.patch(twin).patched) == 3
    batches = torch.randn(3, 4, 3, 4, 4)
    own = batches.chunk(2, 1)[dist.get_rank()]
    with foldnorm.plans.watch() as plans:
        found = trained(twin, own)
    assert len(plans) == 3 * 6 * 2
    assert_close(found, trained(model, batches))
    assert len(foldnorm.unpatch(twin)) == 3
    assert_close(trained(twin, own), trained(model, batches))


@pytest.mark.parametrize("patches_first", [True, False])
@pytest.mark.parametrize(
    "wrap", [nn.parallel.DistributedDataParallel, shard_each], ids=["DDP", "FSDP2"]
)
def test_data_parallel_training(wrap, patches_first, on_both):
    on_both(check_data_parallel, wrap, patches_first)


def check_mixed_precision():
    model = network()
    twin = copy.deepcopy(model)
    foldnorm.patch(twin)
    shard_each(twin, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    x = torch.randn(4, 3, 4, 4)
    torch.testing.assert_close(twin(x), model(x).bfloat16(), rtol=0.05, atol=0.05)


def test_fsdp_in_mixed_precision(on_both):
    on_both(check_mixed_precision)
