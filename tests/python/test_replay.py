import copy
import gc

import numpy as np
import pytest
import torch
from small_models import logits_and_gradients, random_tokens, small_model
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import moekit

FIRST = "model.layers.0.mlp.gate"


def recorded(model, tokens, **inputs):
    with moekit.record(model) as routes, torch.no_grad():
        model(tokens, **inputs)
    return routes


def without_tokens(routes):
    """As a server returns them, and as the first release recorded them."""
    return {name: torch.tensor(ids.tolist(), dtype=ids.dtype) for name, ids in routes.items()}


def rerouted(model):
    """The same model with routers that choose otherwise, as after a step of training."""
    twin = copy.deepcopy(model)
    for name, weight in twin.named_parameters():
        if name.endswith("gate.weight"):
            weight.data.normal_(0, 0.3)
    return twin


def replayed(model, routes, tokens, **inputs):
    with moekit.replay(model, routes):
        return recorded(model, tokens, **inputs)


@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3", "phimoe", "llama4_text"])
def test_replaying_the_same_pass_changes_no_bit(family, device):
    model, tokens = moekit.patch(small_model(family, device)), random_tokens(device)
    routes = recorded(model, tokens)
    assert [ids.shape for ids in routes.values()] == [(2, 9, model.config.num_experts_per_tok)] * 2
    assert all(model.get_submodule(name).top_k for name in routes)
    expected = model(tokens).logits
    with moekit.replay(model, routes):
        assert torch.equal(model(tokens).logits, expected)


@pytest.mark.parametrize("is_fused", [True, False])
def test_forced_ids_keep_router_gradients(device, is_fused):
    stock, tokens = small_model("qwen3_moe", device), random_tokens(device)
    model = copy.deepcopy(stock)
    if not is_fused:
        for router in (layer.mlp.gate for layer in model.model.layers):
            router.forward = lambda x, r=router: route_by_hand(r, x)
    routes = recorded(moekit.patch(model), random_tokens(device))
    assert ("route (" in moekit.describe(model)) == is_fused
    with moekit.replay(model, routes, input_ids=tokens), moekit.record(model) as seen:
        got = logits_and_gradients(model, tokens)
    assert_close(seen, routes)
    assert not torch.equal(recorded(model, tokens)[FIRST], routes[FIRST])

    for name, ids in routes.items():
        forced = ids.flatten(0, 1).long()
        stock.get_submodule(name).register_forward_hook(
            lambda _, __, out, ids=forced: (out[0], out[0].gather(1, ids).softmax(-1), ids)
        )
    assert_close(got, logits_and_gradients(stock, tokens), rtol=1e-4, atol=1e-5)


def route_by_hand(router, x):
    logits = x @ router.weight.T
    weights, ids = logits.softmax(-1).topk(router.top_k)
    return logits, weights / weights.sum(-1, keepdim=True), ids


def test_a_router_that_samples_is_recorded_as_it_sampled():
    model = moekit.patch(small_model("phimoe", router_jitter_noise=5.0)).train()
    experts, tokens, given = model.model.layers[0].mlp.experts, random_tokens(), []
    experts.register_forward_pre_hook(lambda _, args: given.append(args[1].view(2, 9, 2).int()))
    routes = recorded(model, tokens)
    with moekit.replay(model, routes):
        model(tokens)
    assert_close(given, [routes["model.layers.0.mlp.router"]] * 2)


PROMPTS = torch.tensor([[0, 0, 7, 8, 9], [5, 6, 7, 5, 6]])
MODES = {
    "greedy": {},
    "no_cache": dict(use_cache=False),
    "samples": dict(do_sample=True, num_return_sequences=3),
    "beams": dict(num_beams=4),
    "all_beams": dict(num_beams=3, num_return_sequences=3, return_dict_in_generate=True),
    "beams_no_cache": dict(num_beams=3, num_return_sequences=2, use_cache=False),
    "beams_that_end": dict(num_beams=4, num_return_sequences=4, eos_token_id=list(range(10, 50))),
    "static_cache": dict(cache_implementation="static"),
    "chunks": dict(prefill_chunk_size=2),
    "lookup": dict(prompt_lookup_num_tokens=3),
    "assistant": dict(assistant_model=None),
    "guidance": dict(guidance_scale=2.0),
}


@pytest.mark.parametrize("mode", MODES)
def test_every_decoding_mode_is_recorded_along_the_sequences_it_returns(mode, device):
    model, options = moekit.patch(small_model("mixtral", device)), dict(MODES[mode])
    prompts = (PROMPTS[1:] if mode in ("lookup", "assistant") else PROMPTS).to(device)
    if mode == "assistant":
        options["assistant_model"] = rerouted(model)
    with moekit.record(model) as routes:
        result = model.generate(prompts, attention_mask=prompts != 0, max_new_tokens=7, **options)
    tokens = getattr(result, "sequences", result)[:, :-1]
    mask = tokens.cumsum(1) > 0
    inputs = dict(attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp(min=0))
    was_run = mask
    if mode == "beams_that_end":
        was_run = mask & (((tokens >= 10) & (tokens < 50)).cumsum(1) == 0)
        assert (routes[FIRST][mask & ~was_run] == -1).all() and (mask & ~was_run).any()
    for name, ids in recorded(model, tokens, **inputs).items():
        assert torch.equal(routes[name][was_run], ids[was_run])
    tokens = getattr(result, "sequences", result)  # with the last, which chooses for itself
    mask = tokens.cumsum(1) > 0
    inputs = dict(attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp(min=0))
    free = model(tokens, **inputs).logits
    with moekit.replay(model, routes):
        assert_close(model(tokens, **inputs).logits[mask], free[mask])
    assert "generate" not in vars(model)


def test_generation_from_embeddings_and_from_a_cache():
    model, tokens = moekit.patch(small_model("mixtral")), random_tokens(length=4)
    with moekit.record(model) as routes:
        new = model.generate(
            inputs_embeds=model.model.embed_tokens(tokens), max_new_tokens=4, num_beams=3
        )
    assert_close(routes, recorded(model, torch.cat([tokens, new[:, :-1]], 1)))

    options = dict(max_new_tokens=3, min_new_tokens=3, return_dict_in_generate=True)
    with moekit.record(model) as routes:
        first = model.generate(tokens, **options)
        name = next(name for name in ("cache", "past_key_values") if name in first)
        turn = torch.cat([first.sequences, random_tokens(length=2)], 1)
        second = model.generate(turn, **{name: first[name]}, **options)
    assert_close(routes, recorded(model, second.sequences[:, :-1]))


@pytest.mark.parametrize("knows_tokens", [True, False])
@pytest.mark.parametrize("use_cache", [True, False])
def test_generation_replays(use_cache, knows_tokens):
    model = moekit.patch(small_model("mixtral"))
    prompts, options = (
        random_tokens(),
        dict(max_new_tokens=5, min_new_tokens=5, use_cache=use_cache),
    )
    routes = without_tokens(recorded(model, random_tokens(length=13)))
    with moekit.replay(model, routes), moekit.record(model) as seen:
        tokens = model.generate(prompts, **options)
    assert_close(seen, routes)
    with moekit.replay(model, seen if knows_tokens else routes):
        assert torch.equal(model.generate(prompts, **options), tokens)
    assert not torch.equal(model.generate(prompts, **options), tokens)


@pytest.fixture
def sampled(tmp_path):
    """A trainer, and three left-padded sequences with their stored routes."""
    model, tokens = moekit.patch(small_model("mixtral")), random_tokens(batch=3)
    mask = torch.arange(9) >= torch.tensor([[4], [0], [2]])
    routes = recorded(model, tokens * mask, attention_mask=mask)
    torch.save(routes, tmp_path / "routes.pt")
    sequences = [row[real] for row, real in zip(tokens, mask, strict=True)]
    ids = [row[real] for row, real in zip(routes[FIRST], mask, strict=True)]
    return rerouted(model), torch.load(tmp_path / "routes.pt"), sequences, ids


def test_sequences_are_found_in_any_order_and_padding(sampled):
    trainer, routes, sequences, ids = sampled
    tokens = torch.nn.utils.rnn.pad_sequence([sequences[2], sequences[0][:3]], batch_first=True)
    seen = replayed(trainer, routes, tokens, attention_mask=tokens != 0)[FIRST]
    assert torch.equal(seen[0], ids[2]) and torch.equal(seen[1, :3], ids[0][:3])
    with moekit.replay(trainer, routes):
        for row in 1, 0, 0, 2:
            assert torch.equal(recorded(trainer, sequences[row][None])[FIRST][0], ids[row])


def test_packed_sequences_are_found_and_recorded(sampled):
    trainer, routes, sequences, ids = sampled
    order = 2, 0, 1
    tokens = torch.cat([sequences[row] for row in order])[None]
    positions = torch.cat([torch.arange(len(sequences[row])) for row in order])[None]
    packed = replayed(trainer, routes, tokens, position_ids=positions, use_cache=False)
    assert torch.equal(packed[FIRST][0], torch.cat([ids[row] for row in order]))
    assert torch.equal(replayed(trainer, packed, sequences[0][None])[FIRST][0], ids[0])


def test_what_cannot_be_aligned_raises(sampled):
    trainer, routes, sequences, _ = sampled
    known, other = sequences[1][None], random_tokens(batch=2)
    for tokens, cause in [
        (torch.cat([known, other]), "row 1 was not recorded"),
        (random_tokens(batch=3), "row 0 was not recorded"),
        (torch.cat([known, known[:, :1]], 1), "row 0 was not recorded"),
    ]:
        with pytest.raises(ValueError, match=cause):
            replayed(trainer, routes, tokens)
    with pytest.raises(ValueError, match="expected a batch of 1 with 9 positions"):
        replayed(trainer, without_tokens(routes), known)


def test_separate_passes_follow_along_the_positions():
    model = moekit.patch(small_model("mixtral"))
    batches = random_tokens(), random_tokens(length=4), random_tokens(batch=1)
    with moekit.record(model) as routes:
        for tokens in batches:
            model(tokens)
    each, trainer = [recorded(model, tokens) for tokens in batches], rerouted(model)
    assert routes[FIRST].shape == (2, 22, 2)
    with moekit.replay(trainer, routes):
        for place in 2, 0, 1:
            assert_close(recorded(trainer, batches[place]), each[place])
    with moekit.replay(trainer, {name: ids[:, :13] for name, ids in routes.items()}):
        for place in 0, 1, 0:
            assert_close(recorded(trainer, batches[place]), each[place])


def checkpointed(model, kind):
    model = copy.deepcopy(model).train()
    if kind in ("reentrant", "plain", "nested"):
        model.gradient_checkpointing_enable({"use_reentrant": kind != "plain"})
    if kind in ("wrapper", "nested"):
        for layer in model.model.layers:
            layer.mlp = checkpoint_wrapper(layer.mlp)
    return model


@pytest.mark.parametrize("backward", ["together", "in_turn", "after_the_block"])
@pytest.mark.parametrize(
    "kind", ["reentrant", "plain", "wrapper", "nested", "whole", "whole_reentrant"]
)
def test_any_order_of_passes_under_checkpointing(kind, backward, device):
    sampler = moekit.patch(small_model("qwen3_moe", device))
    batches = [random_tokens(device) for _ in range(3)]
    with moekit.record(sampler) as routes:
        sampler(torch.cat(batches[:2]))
    trainer = rerouted(sampler)

    def gradients(model, whole):
        def loss(tokens, factor):
            return factor * model(tokens, labels=tokens, use_cache=False).loss

        def run(tokens):
            inputs = tokens, torch.ones((), device=device, requires_grad=True)
            if not whole:
                return loss(*inputs)
            return checkpoint(loss, *inputs, use_reentrant=kind == "whole_reentrant")

        losses = [run(batches[2])]  # this one chooses for itself
        with moekit.replay(model, routes):
            losses += [run(batches[1]), run(batches[0])]
            if backward != "after_the_block":
                for each in [sum(losses)] if backward == "together" else losses:
                    each.backward()
        if backward == "after_the_block":
            (sum(losses) + run(batches[0])).backward()
        assert not any(module._forward_pre_hooks for module in model.modules())
        return [p.grad for p in model.parameters()]

    got = gradients(checkpointed(trainer, kind), kind.startswith("whole"))
    assert_close(got, gradients(trainer, False))


def test_a_checkpointed_pass_that_is_dropped_leaves_no_hook():
    model, tokens = moekit.patch(small_model("mixtral")), random_tokens()
    with moekit.replay(model, recorded(model, tokens)):
        logits = checkpoint(lambda: model(tokens, use_cache=False).logits, use_reentrant=False)
    assert model._forward_pre_hooks
    del logits
    gc.collect()
    assert not model._forward_pre_hooks


def test_a_model_that_was_compiled_earlier_is_replayed():
    model, tokens = moekit.patch(small_model("mixtral")), random_tokens()
    routes = recorded(rerouted(model), tokens)
    model.model.layers[0].compile(backend="eager")
    free = model(tokens).logits
    assert_close(replayed(model, routes, tokens), routes)
    assert torch.equal(model(tokens).logits, free)


def test_a_looped_layer_has_routes_for_each_visit():
    model, tokens = moekit.patch(small_model("mixtral")), random_tokens()
    model.model.layers[1].mlp = model.model.layers[0].mlp
    routes = recorded(model, tokens)
    assert list(routes) == [FIRST, f"{FIRST}@2"]
    assert_close(replayed(rerouted(model), routes, tokens), routes)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int16, np.uint16, np.uint32, np.int64])
def test_ids_come_in_any_integer_type(dtype, device):
    model = moekit.patch(small_model("mixtral", device))
    routes = recorded(model, random_tokens(device))
    given = {name: ids.cpu().numpy().astype(dtype, order="F") for name, ids in routes.items()}
    assert_close(replayed(model, given, random_tokens(device)), routes)


@pytest.mark.parametrize("family", ["mixtral", "phimoe"])
def test_refusals(family):
    model, tokens = small_model(family), random_tokens()
    with pytest.raises(ValueError, match="has no router"), moekit.record(model):
        pass
    routes = recorded(moekit.patch(model), tokens)
    for wrong in {}, dict(list(routes.items())[:1]), routes | {"gate": torch.zeros(1, 1, 1).int()}:
        with pytest.raises(ValueError, match="routes: expected the names"):
            replayed(model, wrong, tokens)
    for change, error, cause in [
        (lambda ids: ids[:, :8], ValueError, "row 0 was not recorded"),
        (lambda ids: ids[..., :1], ValueError, r"expected shape \[batch, positions, 2\]"),
        (lambda ids: ids[0], ValueError, r"expected shape \[batch, positions, k\]"),
        (lambda ids: ids + 50, ValueError, "ids"),
        (lambda ids: ids.float(), TypeError, "expected integers"),
    ]:
        with pytest.raises(error, match=cause):
            replayed(model, {name: change(ids) for name, ids in routes.items()}, tokens)
    assert_close(recorded(model, tokens), routes)
