"""The loops that people write train rows as they train `torch.nn.Embedding`."""

import copy
import pickle

import numpy as np
import pytest
import torch
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from torch.optim import lr_scheduler

import tensoryard
from tensoryard.torch import Embedding, EmbeddingCollection
from tests.pytorch.twins import (
    OPTIMIZERS,
    Local,
    Shared,
    assert_trained_alike,
    batches,
    open_tables,
)
from tests.support.trainable_tables import make_table


def plain(model, make, data):
    optimizer = make(model.parameters())
    for batch in data:
        optimizer.zero_grad()
        model(batch).backward()
        optimizer.step()


def accumulated(model, make, data):
    optimizer = make(model.parameters())
    for step, batch in enumerate(data):
        model(batch).backward()
        if step % 3 == 2:
            for parameter in model.parameters():
                if parameter.grad is not None:
                    parameter.grad /= 3
            optimizer.step()
            model.zero_grad(set_to_none=step % 2 == 0)


def clipped(model, make, data):
    optimizer, norms = make(model.parameters()), []
    optimizer.register_step_pre_hook(lambda *_: clip_grad_value_(model.parameters(), 0.02))
    for step, batch in enumerate(data):
        optimizer.zero_grad()
        model(batch).backward()
        norms.append(clip_grad_norm_(model.parameters(), 0.3, [2, "inf", 1][step % 3]).item())
        optimizer.step()
    return norms


def scaled(model, make, data, unscales=True, **options):
    optimizer, scales = make(model.parameters(), **options), []
    scaler = torch.amp.GradScaler("cpu", growth_interval=3)
    for step, batch in enumerate(data):
        optimizer.zero_grad()
        scaler.scale(model(batch) * (1e38 if step == 4 else 1)).backward()
        if unscales:
            scaler.unscale_(optimizer)
            clip_grad_norm_(model.parameters(), 0.5)
        scaler.step(optimizer)
        scaler.update()
        scales.append(scaler.get_scale())
    assert scales[4] < scales[3]
    return scales


def fused(model, make, data):
    return scaled(model, make, data, unscales=False, fused=True)


def fused_and_clipped(model, make, data):
    return scaled(model, make, data, fused=True)


def scheduled(model, make, data):
    users = model.user_parameters()
    rest = [each for each in model.parameters() if each is not users[0]]
    optimizer = make([{"params": users}, {"params": rest}])
    schedule = lr_scheduler.LambdaLR(optimizer, [lambda step: step / 4, lambda step: 0.8**step])
    for step, batch in enumerate(data):
        if step == 6:
            schedule = lr_scheduler.OneCycleLR(optimizer, 0.05, 10, cycle_momentum=False)
        optimizer.zero_grad()
        model(batch).backward()
        optimizer.step()
        schedule.step()


def with_skips_and_probes(model, make, data):
    optimizer = make(model.parameters(), foreach=True)
    for step, batch in enumerate(data):
        torch.autograd.grad(model(batch), list(model.parameters()), allow_unused=True)
        model(batch).backward(inputs=list(model.head.parameters()))
        model(batch).backward()
        if step % 4 != 1:
            optimizer.step()
        optimizer.zero_grad(set_to_none=False)
        optimizer.param_groups[0]["lr"] *= 0.9


def with_closure(model, make, data):
    optimizer = make(model.parameters(), maximize=True)
    for batch in data:

        def closure(batch=batch):
            optimizer.zero_grad()
            (-model(batch)).backward()

        optimizer.step(closure)


def partly_frozen(model, make, data):
    optimizer = make(model.parameters())
    model.eval()
    for step, batch in enumerate(data):
        model.user_parameters()[0].requires_grad_(step >= 5)
        optimizer.zero_grad()
        model(batch).backward()
        optimizer.step()


def with_a_subclass(model, make, data):
    base = make(model.parameters())

    class Clipping(type(base)):
        def step(self, closure=None):
            clip_grad_norm_(model.parameters(), 0.3)
            self.param_groups[0]["lr"] *= 0.9
            return super().step(closure)

    plain(model, lambda parameters: Clipping([{"params": parameters, **base.defaults}]), data)


def with_hooks_and_a_penalty(model, make, data):
    optimizer, vectors = (
        make(model.parameters()),
        [each for each in model.parameters() if each.ndim == 1],
    )
    for parameter in model.parameters():
        parameter.register_hook(lambda gradient: gradient.clamp(-0.02, 0.02))
    for vector in vectors:
        torch.nn.init.constant_(vector, 0.5)
    for step, batch in enumerate(data):
        (model(batch) + sum(each.square().sum().sqrt() for each in vectors)).backward()
        if step % 2:
            optimizer.step()
            optimizer.zero_grad()


def compiled(model, make, data):
    torch.compiler.reset()
    optimizer = make(model.parameters())

    @torch.compile(backend="aot_eager")
    def step(batch):
        optimizer.zero_grad()
        model(batch).backward()
        norm = clip_grad_norm_(model.parameters(), 0.3)
        optimizer.step()
        return norm

    return [step(batch).item() for batch in data]


LOOPS = [
    plain,
    accumulated,
    clipped,
    scaled,
    fused,
    fused_and_clipped,
    scheduled,
    with_skips_and_probes,
    with_closure,
    partly_frozen,
    with_a_subclass,
    with_hooks_and_a_penalty,
]


def compare(box, loop, optimizer):
    ours, make = OPTIMIZERS[optimizer]
    tables = open_tables(box, ours, sharded=True)
    shared, local = Shared(tables), Local(tables)
    before = shared.rows()
    data = list(batches(12, has_every_id=optimizer in ("momentum", "adam")))
    seen, expected = loop(shared, make, data), loop(local, make, data)
    assert_trained_alike(shared, local)
    assert all(
        (new - old).abs().max() > 1e-4 for new, old in zip(shared.rows(), before, strict=True)
    )
    np.testing.assert_allclose(seen or [], expected or [], rtol=1e-5)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("loop", LOOPS)
def test_a_loop_matches_pytorchs(anywhere, loop, optimizer):
    compare(anywhere, loop, optimizer)


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_a_compiled_step_matches_pytorchs(anywhere, optimizer):
    compare(anywhere, compiled, optimizer)


def ones(box, name="t", **settings):
    settings = {"initializer": tensoryard.Constant(1), "optimizer": tensoryard.SGD(1)} | settings
    return make_table(box, name, width=2, **settings)


ONE = torch.tensor([1])


def test_a_member_has_its_own_rate_or_the_collections(box):
    tables = {name: ones(box, name) for name in ("own", "items", "frozen")}
    model = EmbeddingCollection(
        {
            "own": Embedding(tables["own"], learning_rate=0.25),
            "items": tables["items"],
            "user.id": Embedding(tables["frozen"]).requires_grad_(False),
        },
        learning_rate=0.5,
    )
    sum(model(dict.fromkeys(model.embeddings, ONE)).values()).sum().backward()
    assert [table.find(1)[0] for table in tables.values()] == [0.75, 0.5, 1]


def test_rows_step_in_backward_without_an_optimizer_or_by_name(box):
    table = ones(box, optimizer=tensoryard.Adagrad(0.25))
    first, second = Embedding(table), Embedding(box.table("t"))
    (first(ONE) + second(ONE)).sum().backward()
    assert table.find(1)[0] == 0.75
    asynchronous = Embedding(ones(box, "other"), auto_step=True)
    optimizer = torch.optim.Adam(asynchronous.parameters())
    asynchronous(ONE).sum().backward()
    assert asynchronous.table.find(1)[0] == 0
    optimizer.step()
    assert asynchronous.table.find(1)[0] == 0


def test_a_step_changes_all_tables_or_none(anywhere):
    tables = {name: ones(anywhere, name, sharded=True) for name in ("a", "b")}
    model = EmbeddingCollection(tables)
    optimizer = torch.optim.SGD(model.parameters(), 1)
    rows = model({"a": ONE, "b": ONE})
    (rows["a"] + rows["b"] * torch.inf).sum().backward()
    with pytest.raises(tensoryard.InvalidArgumentError, match="finite"):
        optimizer.step()
    assert [table.find(1)[0] for table in tables.values()] == [1, 1]


def test_one_daemon_takes_back_a_step_that_a_later_table_refuses(box):
    tables = {"a": ones(box, "a"), "b": ones(box, "b", value_dtype="float16")}
    model = EmbeddingCollection(tables, learning_rate=1e5)
    rows = model({"a": ONE, "b": ONE})
    with pytest.raises(tensoryard.InvalidArgumentError, match="finite float16"):
        (rows["a"] + rows["b"]).sum().backward()
    assert [table.find(1)[0] for table in tables.values()] == [1, 1]


def test_what_cannot_train_says_so(box):
    untrainable = Embedding(ones(box, "fixed", optimizer=None))
    with pytest.raises(tensoryard.FailedPreconditionError, match=r"no optimizer.*requires_grad_"):
        untrainable(ONE).sum().backward()
    assert not untrainable.requires_grad_(False)(ONE).requires_grad
    module = Embedding(ones(box))
    with pytest.raises(tensoryard.FailedPreconditionError, match="LBFGS"):
        torch.optim.LBFGS(module.parameters()).step(lambda: module(ONE).sum().backward())
    with pytest.raises(tensoryard.FailedPreconditionError, match="replaced the module's parameter"):
        torch.func.functional_call(module, {"_anchor": torch.zeros(1, requires_grad=True)}, ONE)


def test_gradients_that_would_train_wrongly_are_refused(box):
    module = Embedding(ones(box))
    with pytest.raises(tensoryard.FailedPreconditionError, match="in no optimizer"):
        torch.amp.GradScaler("cpu").scale(module(ONE).sum()).backward()
    (parameter,) = module.parameters()
    optimizer = torch.optim.SGD([parameter], 1)
    with pytest.raises(tensoryard.FailedPreconditionError, match="use backward"):
        (parameter.grad,) = torch.autograd.grad(module(ONE).sum(), parameter)
    module(ONE).sum().backward()
    kept = parameter.grad.clone()
    optimizer.zero_grad()
    module(ONE + 1).sum().backward()
    with pytest.raises(RuntimeError, match="size"):
        parameter.grad += kept
    parameter.register_post_accumulate_grad_hook(lambda _: optimizer.step())
    with pytest.raises(tensoryard.FailedPreconditionError, match="auto_step=True"):
        module(ONE).sum().backward()
    assert (module.table.export()[1] == 1).all()


def test_a_new_id_takes_no_step_by_the_zeros_that_eval_mode_read(box):
    module, rows = Embedding(ones(box)).eval(), []
    optimizer = torch.optim.SGD(module.parameters(), 1)
    for _ in range(2):
        optimizer.zero_grad()
        (module(ONE) - 3).square().mean().backward()
        optimizer.step()
        rows.append(module.table.find(1)[0])
    assert rows == [1, 3]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda both: pickle.loads(pickle.dumps(both))])
def test_a_copy_of_a_model_follows_the_copy_of_its_optimizer(box, clone):
    original = Embedding(ones(box))
    module, optimizer = clone((original, torch.optim.SGD(original.parameters(), 0.5)))
    optimizer.param_groups[0]["lr"] = 0.25
    module(ONE).sum().backward()
    assert module.table.find(1)[0] == 1
    optimizer.step()
    assert module.table.find(1)[0] == 0.5


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_narrow_rows_train_under_a_scaler_by_steps_that_they_cannot_hold(box, dtype):
    table = make_table(
        box,
        width=64,
        value_dtype=dtype,
        initializer=tensoryard.Constant(0.5),
        optimizer=tensoryard.Adam(),
    )
    module = Embedding(table)
    optimizer, scaler = torch.optim.Adam(module.parameters()), torch.amp.GradScaler("cpu", 128)
    for _ in range(1000):
        optimizer.zero_grad()
        scaler.scale(-module(ONE).float().sum()).backward()
        scaler.step(optimizer)
        scaler.update()
    np.testing.assert_allclose(table.find(1).astype(float), 1.5, atol=0.04)
