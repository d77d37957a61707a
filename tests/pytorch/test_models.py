"""A model's versions, to and from torch modules."""

import pytest
import torch
from torch import nn

import tensoryard


def network(seed, dtype=torch.float32):
    torch.manual_seed(seed)
    made = nn.Sequential(nn.Embedding(900, 300), nn.BatchNorm1d(300), nn.Linear(300, 900))
    made[2].weight = made[0].weight
    made(torch.arange(9))
    return made.to(dtype).eval()


@pytest.mark.parametrize("sent", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("held", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("is_direct", [True, False])
def test_a_reader_s_module_gets_what_load_state_dict_gives(box, sent, held, is_direct):
    learner, actor, reference = network(1, sent), network(2, held), network(3, held)
    policy, place = box.model("policy"), actor[0].weight.data_ptr()
    policy.publish(learner.state_dict())
    policy.wait(into=actor) if is_direct else policy.wait().load_into(actor)
    reference.load_state_dict(learner.state_dict())
    torch.testing.assert_close(actor.state_dict(), reference.state_dict(), rtol=0, atol=0)
    assert actor[0].weight.data_ptr() == place


def test_autograd_notices_weights_that_were_loaded_under_it(box):
    actor, policy = network(1), box.model("policy")
    policy.publish(network(2))
    loss = actor(torch.arange(3)).sum()
    policy.latest(into=actor)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()
    with pytest.raises(tensoryard.InvalidArgumentError, match=r"it lacks '0\.weight'"):
        policy.latest(into=nn.Linear(2, 2))


def test_a_replay_buffer_takes_tensors_that_have_gradients(box):
    replay = box.replay_buffer("replay", {"obs": torch.float32}, capacity=4)
    keys = replay.add({"obs": torch.ones(2, 3)})
    replay.update_priorities(
        torch.from_numpy(keys), torch.tensor([[0.0], [2.0]], requires_grad=True)
    )
    assert set(replay.sample(20).keys) == {keys[1]}


class Shifted(nn.Linear):
    """Its state dict has only copies: narrowed parameters, and state that is no tensor."""

    def __init__(self):
        super().__init__(3, 3)
        self.shift = torch.randn(3).tolist()
        self.register_state_dict_post_hook(
            lambda _, state, *rest: state.update({name: state[name].half() for name in state})
        )

    def get_extra_state(self):
        return torch.tensor(self.shift)

    def set_extra_state(self, state):
        self.shift = state.tolist()


@pytest.mark.parametrize("is_direct", [True, False])
def test_a_module_whose_state_dict_has_copies_is_loaded_too(box, is_direct):
    actor, policy = Shifted(), box.model("policy")
    state = {name: torch.randn(tensor.shape) for name, tensor in actor.state_dict().items()}
    policy.publish(state)
    policy.latest(into=actor) if is_direct else policy.latest().load_into(actor)
    assert torch.equal(actor.weight, state["weight"])
    assert actor.shift == state["_extra_state"].tolist()
