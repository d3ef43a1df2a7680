"""Cached experts against resident ones."""

import random

import numpy as np
import pytest
import torch
from cache_layers import assert_near, batch, make_layers, on, resident, run, size_of

import moekit

SIZES = 1, 1, 2, 1, 5, 40, 1, 3, 600, 1, 17, 1


def compare(device, layers, share=0.25, sizes=SIZES, make=batch, threads=2, **options):
    with moekit.ExpertCache(layers, int(size_of(layers) * share), device, threads) as cache:
        for step, tokens in enumerate(sizes * 2):
            for layer in layers:
                inputs, exact = make(device, tokens, layer), step % 5 == 2
                got = run(inputs, layer, cache=cache, batch_invariant=exact, **options)
                expected = resident(inputs, layer, batch_invariant=exact, **options)
                assert torch.equal(got, expected) if exact else assert_near(got, expected) is None
        return cache.counts()


@pytest.mark.parametrize("share", [0.03, 0.25, 0.9, 1])
@pytest.mark.parametrize("threads", [0, 2])
def test_any_pool_gives_the_resident_result(device, share, threads):
    hits, misses, uploads = compare(device, make_layers(3), share, threads=threads)
    assert (misses == uploads == 0 < hits) if share == 1 else misses > uploads


@pytest.mark.parametrize(
    ("format", "options"),
    [
        ("fp8", {}),
        ("fp8", {"group": "tensor"}),
        ("mxfp4", {}),
        ("nvfp4", {}),
        ("int4", {"zero_points": True}),
        ("q4_k", {}),
        ("q6_k", {}),
    ],
)
@pytest.mark.parametrize("apart", [False, True])
def test_formats(device, format, options, apart):
    layers = make_layers(2, 8, 256, 256, format, apart, **options)
    compare(device, layers, 0.4, (1, 30, 1, 2))


def test_gates_and_ups_that_were_quantised_apart(device):
    ((gate, up, down),) = make_layers(1, 8, 64, 32, "nvfp4", apart=True)
    joined = moekit.QuantizedWeights(
        "nvfp4",
        torch.cat([gate.codes, up.codes], 1),
        torch.cat([gate.scales.view(torch.uint8), up.scales.view(torch.uint8)], 1),
        torch.stack([gate.global_scales, up.global_scales], 1),
    )
    compare(device, [(joined, down)], 0.5)


def test_layers_of_other_shapes_and_formats_share_a_pool(device):
    layers = make_layers(1, 24, 33, 7) + make_layers(1, 5, 256, 32, "q8_0") + make_layers(1)
    compare(device, layers)


@pytest.mark.parametrize("format", [None, "fp8"])
def test_float32_tokens(device, format):
    layers = make_layers(2, format=format, dtype=torch.float32)
    compare(device, layers, make=lambda *given: batch(*given, dtype=torch.float32))


def test_transposed_matrices_and_views_of_one_tensor(device):
    whole = torch.randn(3, 16, 64, 96).bfloat16().flatten(2) / 8
    layers = [(m[:, :4096].view(16, 64, 64), m[:, 4096:].view(16, 32, 64)) for m in whole]
    compare(device, layers, make=lambda *given: batch(*given, hidden=64), transposed=True)


@pytest.mark.parametrize("on_input", [False, True])
@pytest.mark.parametrize("share", [0.07, 0.25])
def test_biases_a_map_and_other_options(device, on_input, share):
    options = {
        "gate_up_bias": torch.randn(16, 64, device=device).bfloat16(),
        "down_bias": torch.randn(16, 64, device=device),
        "expert_map": torch.randperm(16, device=device) - 1,
        "weights_on_input": on_input,
    }
    compare(device, make_layers(2), share, interleaved=True, limit=2.0, alpha=1.7, **options)


@pytest.mark.parametrize("format", [None, "nvfp4"])
def test_misses_that_are_split_between_the_threads_and_the_link(device, format):
    layers = make_layers(2, 128, 256, 256, format) * 4  # a landing is a small share of the pool
    sizes = {"gate_up_bias": 512, "down_bias": 256}
    biases = {name: torch.randn(128, size, device=device) for name, size in sizes.items()}

    def with_repeats(*given):
        x, ids, weights = batch(*given, top_k=3)
        ids[-1, -1] = ids[0, 0]
        return x, ids, weights

    _, misses, uploads = compare(device, layers, 0.2, (1, 2, 1, 3), with_repeats, 8, **biases)
    assert uploads < misses


def test_shared_and_out(device):
    (layer,) = layers = make_layers(1)
    with moekit.ExpertCache(layers, size_of(layers) // 4, device, 1) as cache:
        for tokens in 1, 1, 50:
            inputs = batch(device, tokens, layer)
            shared = torch.randn_like(inputs[0])
            expected = resident(inputs, layer, shared=shared)
            assert_near(run(inputs, layer, shared=shared, out=inputs[0], cache=cache), expected)


@pytest.mark.parametrize("tokens", [1, 40])
def test_a_whole_layer(device, tokens):
    (layer,) = layers = make_layers(1)
    x, router = batch(device, tokens, layer)[0], torch.randn(16, 64, device=device).bfloat16()
    twin = [on(device, m) for m in layer]
    with moekit.ExpertCache(layers, size_of(layers) // 4, device, 1) as cache:
        got = moekit.layer(x, router, *layer, 2, cache=cache, batch_invariant=True)
        assert torch.equal(got, moekit.layer(x, router, *twin, 2, batch_invariant=True))
        assert_near(moekit.layer(x, router, *layer, 2, cache=cache), got)
        assert sum(cache.counts()[:2]) == 4 * tokens


def test_numpy():
    gate_up, down = (m.numpy() for m in make_layers(1, dtype=torch.float32)[0])
    gate_up.flags.writeable = False
    x, ids, weights = (a.numpy() for a in batch("cpu", 3, (down,), dtype=torch.float32))
    with moekit.ExpertCache([(gate_up, down)], "100KiB", "cpu") as cache:
        got = moekit.expert_ffn(x, ids, weights, gate_up, down, cache=cache)
    np.testing.assert_allclose(got, moekit.expert_ffn(x, ids, weights, gate_up, down), atol=1e-5)


def test_the_same_calls_repeat_their_bits_and_counts(device):
    layers = make_layers(2, 32, 256, 256, "mxfp4")
    calls = [(batch(device, t, layer, 4), layer) for t in SIZES[:8] * 2 for layer in layers]

    def replay(cache):
        return torch.cat([run(*call, cache=cache) for call in calls]), cache.counts()

    first, second = (moekit.ExpertCache(layers, size_of(layers) // 4, device, 3) for _ in "12")
    y, counts = replay(first)
    first.clear()
    for cache in first, second:
        again = replay(cache)
        assert torch.equal(again[0], y)
        assert again[1] == counts
    assert counts.hits + counts.misses == sum(int((call[0][1] >= 0).sum()) for call in calls)


def test_favourites_stay_and_give_way_to_new_ones(device):
    (layer,) = layers = make_layers(1)
    x, _, weights = batch(device, 1, layer)
    with moekit.ExpertCache(layers, size_of(layers) // 4, device, 1) as cache:
        for favourites in [0, 1, 2], [9, 10, 11]:
            for step in range(120):
                if step == 60:
                    before = cache.counts()
                ids = [favourites[step % 3], 12 + step // 4 % 4 if step % 4 == 0 else -1]
                run((x, torch.tensor([ids], device=device), weights), layer, cache=cache)
            hits, misses, _ = np.subtract(cache.counts(), before)
            assert hits >= 60
            assert hits + misses == 75


def test_a_prompt_evicts_no_expert_that_it_needs(device):
    (layer,) = layers = make_layers(1, 64)
    x, _, weights = batch(device, 1024, layer)
    every = torch.arange(1024, device=device) % 64
    with moekit.ExpertCache(layers, size_of(layers) // 4, device, 0) as cache:
        uploads = []
        for favourites in every % 4, 60 + every % 4:
            inputs = x, torch.stack([every, favourites], 1), weights
            assert_near(run(inputs, layer, cache=cache), resident(inputs, layer))
            uploads.append(cache.counts().uploads)
        assert uploads[0] == uploads[1] > 0


def through(layers, x, routes, extras, forward):
    for layer, (ids, weights) in zip(layers, routes, strict=True):
        x = x + forward((x, ids, weights), layer, **extras)
    return x


@pytest.mark.parametrize("tokens", [1, 30, 700])
@pytest.mark.parametrize("recomputes", [False, True])
def test_gradients_are_those_of_resident_experts(device, tokens, recomputes):
    layers = make_layers(3, format="mxfp4")
    x = batch(device, tokens, layers[0])[0]
    routes = [batch(device, tokens, layer)[1:] for layer in layers]
    extras = {n: torch.randn(16, 64, device=device) for n in ("gate_up_bias", "down_bias")}
    factors = [torch.randn(16, *shape, device=device) / 8 for shape in ((4, 64), (64, 4), (4, 32))]
    leaves = [t.requires_grad_() for t in (x, *extras.values(), *factors, *(w for _, w in routes))]
    extras |= {"gate_up_lora": (*factors[:2], 2.0), "down_lora": (factors[2], factors[1], 0.5)}
    cache = moekit.ExpertCache(layers, size_of(layers) // 4, device, 1)

    def cached(*inputs, **options):
        options |= {"cache": cache, "batch_invariant": True}
        if not recomputes:
            return run(*inputs, **options)
        return torch.utils.checkpoint.checkpoint(run, *inputs, use_reentrant=False, **options)

    def exact(*inputs, **options):
        return resident(*inputs, batch_invariant=True, **options)

    results = [through(layers, x, routes, extras, each) for each in (exact, cached, cached)]
    expected, *others = [(y, *torch.autograd.grad(y.square().sum(), leaves)) for y in results]
    for got in others:
        assert all(map(torch.equal, got, expected))


def test_autocast_leaves_the_matrices_where_they_are(device):
    (layer,) = layers = make_layers(1, dtype=torch.float32)
    inputs = batch(device, 300, layer)
    cache = moekit.ExpertCache(layers, size_of(layers) // 4, device, 1)
    with torch.autocast(device, torch.bfloat16):
        assert_near(run(inputs, layer, cache=cache), resident(inputs, layer))


def test_compiled_with_gradients(device):
    (layer,) = layers = make_layers(1, format="mxfp4")
    cache = moekit.ExpertCache(layers, size_of(layers) // 4, device, 1)
    inputs = batch(device, 9, layer)
    x = inputs[0].requires_grad_()

    def cached(*inputs):
        return run(inputs, layer, cache=cache, batch_invariant=True)

    y = torch.compile(cached, fullgraph=True, backend="aot_eager")(*inputs)
    expected = resident(inputs, layer, batch_invariant=True)
    assert torch.equal(y, expected)
    assert torch.equal(*(torch.autograd.grad(each.sum(), x)[0] for each in (y, expected)))


def test_graphs_and_streams_in_any_order(gpu):
    layers = make_layers(4, 32, 256, 128, "mxfp4")
    twins = [[on(gpu, m) for m in layer] for layer in layers]
    cache = moekit.ExpertCache(layers, size_of(layers) // 4, gpu, 3)
    streams, generator = [torch.cuda.Stream() for _ in range(3)], random.Random(0)

    def all_layers(inputs, exact):
        return torch.stack([run(inputs, m, cache=cache, batch_invariant=exact) for m in layers])

    graphs = {}
    for kind in (1, False), (1, True), (3, False), (48, False), (48, True), (600, False):
        inputs, graph = batch(gpu, kind[0], layers[0], 4), torch.cuda.CUDAGraph()
        all_layers(inputs, kind[1])
        with torch.cuda.graph(graph):
            graphs[kind] = graph, inputs, all_layers(inputs, kind[1])
    for _ in range(60):
        kinds = generator.sample([*graphs, (1200, True), (700, False), (2, False)], 3)
        batches = [batch(gpu, tokens, layers[0], 4) for tokens, _ in kinds]
        torch.cuda.synchronize()
        results = []
        for kind, inputs, stream in zip(kinds, batches, streams, strict=True):
            with torch.cuda.stream(stream):
                if kind in graphs and generator.random() < 0.7:
                    graph, captured, y = graphs[kind]
                    torch._foreach_copy_(captured, inputs)
                    graph.replay()
                else:
                    y = all_layers(inputs, kind[1])
                results.append(y)
        torch.cuda.synchronize()
        for (_, exact), inputs, y in zip(kinds, batches, results, strict=True):
            expected = torch.stack([run(inputs, m, batch_invariant=exact) for m in twins])
            assert torch.equal(y, expected) if exact else assert_near(y, expected) is None
    assert cache.counts().misses
