import pytest
import torch
from small_models import random_tokens, small_model
from torch.testing import assert_close

import moekit


def recorded(model, tokens):
    with moekit.record(model) as routes, torch.no_grad():
        model(tokens)
    return routes


def router_gradient(model, tokens):
    model.zero_grad()
    model(tokens, labels=tokens, use_cache=False).loss.backward()
    return model.model.layers[0].mlp.gate.weight.grad.clone()


@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3"])
def test_replaying_the_same_pass_changes_no_bit(family, device):
    model, tokens = moekit.patch(small_model(family, device)), random_tokens(device)
    routes = recorded(model, tokens)
    assert {name: ids.shape for name, ids in routes.items()} == {
        f"model.layers.{i}.mlp.gate": (2, 9, 4) for i in range(2)
    }
    expected = model(tokens).logits
    with moekit.replay(model, routes):
        assert torch.equal(model(tokens).logits, expected)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_forced_ids_keep_router_gradients(device, checkpointing):
    model, tokens = moekit.patch(small_model("qwen3_moe", device)).train(), random_tokens(device)
    routes = recorded(model, random_tokens(device))
    if checkpointing:
        model.gradient_checkpointing_enable()
    with moekit.replay(model, routes), moekit.record(model) as seen:
        got = router_gradient(model, tokens)
    assert_close(seen, routes)
    assert not torch.equal(
        recorded(model, tokens)["model.layers.0.mlp.gate"], routes["model.layers.0.mlp.gate"]
    )

    moekit.unpatch(model)
    for name, ids in routes.items():
        forced = ids.flatten(0, 1).long()
        model.get_submodule(name).register_forward_hook(
            lambda _, __, out, ids=forced: (out[0], out[0].gather(1, ids).softmax(-1), ids)
        )
    assert got.any()
    assert_close(got, router_gradient(model, tokens), rtol=1e-4, atol=1e-6)


def test_generation_is_recorded_as_one_sequence(device):
    model = moekit.patch(small_model("mixtral", device))
    with moekit.record(model) as routes:
        tokens = model.generate(random_tokens(device), max_new_tokens=5, min_new_tokens=5)
    assert_close(routes, recorded(model, tokens[:, :-1]))
    with moekit.replay(model, routes), moekit.record(model) as seen:
        model.generate(random_tokens(device), max_new_tokens=5, min_new_tokens=5)
    assert_close(seen, routes)


def test_refusals():
    model, tokens = small_model("mixtral"), random_tokens()
    with pytest.raises(ValueError, match="has no router"), moekit.record(model):
        pass
    routes = recorded(moekit.patch(model), tokens)
    with pytest.raises(ValueError, match="routes: expected the names"), moekit.replay(model, {}):
        pass
    with pytest.raises(ValueError, match="with 10 positions"), moekit.replay(model, routes):
        model(random_tokens(length=10))
    assert_close(recorded(model, tokens), routes)
