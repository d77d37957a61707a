"""Under DistributedDataParallel, rows take one step, by the mean over the ranks."""

import contextlib
import gc
import os

import pytest
import torch
from torch import distributed
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import clip_grad_norm_

import tensoryard
from tensoryard.torch import Embedding
from tests.pytorch.twins import (
    OPTIMIZERS,
    Local,
    Shared,
    assert_trained_alike,
    batches,
    open_tables,
)
from tests.support.trainable_tables import make_table


def train(model, make, data, parts, **options):
    wrapped = DistributedDataParallel(model, **options)
    optimizer, scaler = make(wrapped.parameters()), torch.amp.GradScaler("cpu")
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
    for index, batch in enumerate(data):
        is_last = index % parts == parts - 1
        overflows = index == 2 * parts and distributed.get_rank() == 1
        with contextlib.nullcontext() if is_last else wrapped.no_sync():
            scaler.scale(wrapped(batch) * (1e38 if overflows else 1 / parts)).backward()
        if is_last:
            scaler.unscale_(optimizer)
            clip_grad_norm_(wrapped.parameters(), 0.5)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad(set_to_none=index % 3 == 1)
            schedule.step()
    assert scaler.get_scale() == 2**15


def match_the_local_model(yard, container):
    ways = [
        (1, {}),
        (4, {"gradient_as_bucket_view": True}),
        (1, {"gradient_as_bucket_view": True}),
        (1, {"static_graph": True}),
        (2, {"find_unused_parameters": True}),
    ]
    for name, (ours, make) in OPTIMIZERS.items():
        for index, (parts, options) in enumerate(ways):
            tables = open_tables(yard.container(f"{container}-{name}-{index}"), ours, sharded=True)
            shared, local = Shared(tables), Local(tables)
            distributed.barrier()
            data = list(batches(5 * parts, distributed.get_rank(), name in ("momentum", "adam")))
            for model in shared, local:
                train(model, make, data, parts, **options)
            assert_trained_alike(shared, local)


class Either(torch.nn.Module):
    def __init__(self, table):
        super().__init__()
        self.embedding, self.bias = Embedding(table), torch.nn.Parameter(torch.zeros(1))

    def forward(self, ids):
        return self.bias.sum() + (self.embedding(ids).sum() if ids else 0)


def train_what_only_one_rank_uses(yard, container):
    rank, box = distributed.get_rank(), yard.container(container)
    table = make_table(
        box, key_dtype="string", initializer=tensoryard.Constant(1), optimizer=tensoryard.SGD(1)
    )
    for model, ids, expected in (
        (Embedding(table), ["both", f"rank {rank}"], [0, 0.5, 0.5]),
        (Either(table), ["rank 1"] * rank, [0, 0.5, 0]),
    ):
        wrapped = DistributedDataParallel(model, find_unused_parameters=True)
        optimizer = torch.optim.SGD(wrapped.parameters(), 0.1)
        wrapped(ids).sum().backward()
        optimizer.step()
        assert table.find(["both", "rank 0", "rank 1"])[:, 0].tolist() == expected
    (wrapped(["both"]) * torch.inf).backward()
    with pytest.raises(tensoryard.InvalidArgumentError, match="finite"):
        optimizer.step()
    with pytest.raises(tensoryard.FailedPreconditionError, match="join"), wrapped.join():
        wrapped(["both"])


def run_rank(rank, address, container, rendezvous):
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    distributed.init_process_group("gloo", f"file://{rendezvous}", world_size=2, rank=rank)
    with tensoryard.connect(address) as yard:
        match_the_local_model(yard, container)
        train_what_only_one_rank_uses(yard, container)
    gc.collect()  # DDP's modules must go before their process group does.
    distributed.barrier()
    distributed.destroy_process_group()


def test_two_ranks_train_as_with_pytorchs_own_embeddings(anywhere, tmp_path):
    arguments = anywhere._connection.address, anywhere.name, tmp_path / "rendezvous"
    torch.multiprocessing.spawn(run_rank, arguments, nprocs=2)
