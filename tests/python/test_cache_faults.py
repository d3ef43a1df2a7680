"""What a cache refuses, and how it ends."""

import copy
import gc
import os
import time
from contextlib import suppress

import numpy as np
import pytest
import torch
from cache_layers import assert_near, batch, make_layers, resident, run, size_of

import moekit


@pytest.mark.parametrize(
    ("given", "error", "words"),
    [
        ({"memory": 1000}, ValueError, "memory: expected at least 16384 bytes.*all.* 196608"),
        ({"memory": "a lot"}, ValueError, "memory: expected bytes"),
        ({"memory": -1}, ValueError, "memory: expected bytes"),
        ({"memory": 0.5}, TypeError, "memory: expected bytes"),
        ({"device": "mps"}, ValueError, "device: expected"),
        ({"device": "cuda:200"}, RuntimeError, "cuda:200"),
        ({"threads": -1}, ValueError, "threads: expected"),
        ({"threads": 1000}, ValueError, "threads: expected"),
        ({"timeout": 0}, ValueError, "timeout: expected"),
        ({"layers": []}, ValueError, "layers: expected at least one"),
        ({"layers": [torch.ones(2, 2, 2)]}, TypeError, r"layers: expected \(gate_up, down\)"),
        ({"layers": [(torch.ones(2, 2, 2), None)]}, ValueError, "down: expected a tensor"),
        ({"layers": [(torch.ones(2, 2), torch.ones(2))]}, ValueError, "gate_up: expected three"),
        ({"layers": [(torch.ones(2, 2, 2), torch.ones(3, 2, 1))]}, ValueError, "down: expected sh"),
        ({"layers": [(torch.ones(2, 64, 64)[..., :8],) * 2]}, ValueError, "to lie together"),
        ({"layers": [(torch.ones(2, 2, 2, device="meta"),) * 2]}, TypeError, "gate_up: expected"),
    ],
)
def test_creation_refuses(given, error, words):
    with pytest.raises(error, match=words):
        moekit.ExpertCache(**{"layers": make_layers(1), "memory": "1MB", "device": "cpu"} | given)


def test_sizes_in_words():
    layers = make_layers(1)
    sizes = {"1.5 MiB": 3 << 19, "2GB": 2 * 10**9, "70000b": 70000, np.int64(65536): 65536}
    for size, expected in sizes.items():
        assert moekit.ExpertCache(layers, size, "cpu", 0).memory == expected


def test_calls_refuse(device):
    layer, other = make_layers(2, format="mxfp4")
    inputs, cache = batch(device, 2, layer), moekit.ExpertCache([layer], "16KiB", device, 0)
    rescaled = moekit.QuantizedWeights("mxfp4", layer[1].codes, layer[1].scales.clone())
    for matrices, name in (other, "gate_up"), ((layer[0], rescaled), "down's scales"):
        with pytest.raises(ValueError, match=f"^{name}: expected the very memory"):
            run(inputs, matrices, cache=cache)
    with pytest.raises(TypeError, match="cache: expected an ExpertCache"):
        run(inputs, layer, cache=1)
    with pytest.raises(TypeError, match="cannot be copied"):
        copy.deepcopy(cache)
    assert cache.counts() == (0, 0, 0)
    cache.close()
    for use in cache.counts, cache.clear, lambda: run(inputs, layer, cache=cache):
        with pytest.raises(ValueError, match="closed"):
            use()


def test_tokens_and_matrices_must_be_where_the_cache_expects(gpu):
    (layer,) = layers = make_layers(1)
    cache = moekit.ExpertCache(layers, "64KiB", gpu, 0)
    with pytest.raises(ValueError, match="x: expected a tensor on cuda:0, like the cache"):
        run(batch("cpu", 1, layer), layer, cache=cache)
    with pytest.raises(ValueError, match="gate_up: expected a tensor in host memory"):
        moekit.ExpertCache([[m.cuda() for m in layer]], "64KiB", gpu)


def test_jax_is_refused():
    jnp = pytest.importorskip("jax.numpy")
    layer = [m.numpy() for m in make_layers(1, dtype=torch.float32)[0]]
    inputs = [jnp.asarray(a.numpy()) for a in batch("cpu", 1, layer, dtype=torch.float32)]
    with pytest.raises(TypeError, match="cache: expected None with JAX"):
        run(inputs, layer, cache=moekit.ExpertCache([layer], "1MB", "cpu"))


def test_matrices_get_no_gradient(device):
    (layer,) = layers = make_layers(1)
    cache = moekit.ExpertCache(layers, "64KiB", device, 0)
    layer[0].requires_grad_()
    with pytest.raises(ValueError, match="cache: expected frozen matrices"):
        run(batch(device, 2, layer), layer, cache=cache).sum().backward()


@pytest.mark.parametrize("share", [0.25, 1])
def test_a_write_to_the_matrices_is_noticed(device, share):
    (layer,) = layers = make_layers(1)
    inputs = batch(device, 1, layer)
    cache = moekit.ExpertCache(layers, int(size_of(layers) * share), device, 0)
    run(inputs, layer, cache=cache)
    layer[1].neg_()
    assert_near(run(inputs, layer, cache=cache), resident(inputs, layer))


@pytest.mark.parametrize("tokens", [2, 40])
def test_an_id_out_of_range_spoils_only_its_token(gpu, tokens):
    (layer,) = layers = make_layers(1)
    inputs = batch(gpu, tokens, layer)
    inputs[1][0, 0] = 99
    y = run(inputs, layer, cache=moekit.ExpertCache(layers, size_of(layers) // 4, gpu, 1))
    assert y[0].isnan().all()
    assert_near(y[1:], resident(inputs, layer)[1:])


def test_late_workers_end_in_an_error_and_not_in_a_wrong_number(device):
    (layer,) = layers = make_layers(1, 16, 512, 512)
    inputs = batch(device, 1, layer, 8)
    cache = moekit.ExpertCache(layers, "2MiB", device, 1, timeout=1e-9)
    y, errors = torch.empty_like(inputs[0]), []
    for _ in range(1000):
        try:
            run(inputs, layer, cache=cache, out=y)
            cache.counts()
        except TimeoutError as error:
            errors.append(error)
            break
        assert_near(y, resident(inputs, layer))
    assert "the threads that compute its misses" in str(errors[0])
    assert y.isnan().all()
    exact = run(inputs, layer, cache=cache, batch_invariant=True)
    assert torch.equal(exact, resident(inputs, layer, batch_invariant=True))


def test_threads_sleep_when_idle_and_end_with_the_cache(device):
    (layer,) = layers = make_layers(1)
    inputs = batch(device, 1, layer)
    moekit.ExpertCache(layers, "64KiB", device, 1).close()  # CUDA starts its own threads
    resident(inputs, layer)
    before = set(os.listdir("/proc/self/task"))
    cache = moekit.ExpertCache(layers, "64KiB", device, 3)
    workers = set(os.listdir("/proc/self/task")) - before
    assert len(workers) == 3
    run(inputs, layer, cache=cache)

    def states():
        for worker in workers:
            with suppress(OSError), open(f"/proc/self/task/{worker}/stat") as file:
                yield file.read().rpartition(")")[2].split()[0]

    def comes_to(expected):
        return any(time.sleep(0.01) or list(states()) == expected for _ in range(6000))

    assert comes_to(["S"] * 3)
    assert_near(run(inputs, layer, cache=cache), resident(inputs, layer))
    del cache
    gc.collect()
    assert comes_to([])


def test_caches_share_their_pins_and_the_last_one_unpins(gpu):
    whole = [torch.stack(matrices) for matrices in zip(*make_layers(3), strict=True)]
    layers = list(zip(*whole, strict=True))
    first, second = (moekit.ExpertCache(each, "64KiB", gpu, 0) for each in (layers[1:2], layers))
    first.close()
    for layer in layers:
        inputs = batch(gpu, 40, layer)
        assert_near(run(inputs, layer, cache=second), resident(inputs, layer))
    assert whole[0].is_pinned()
    second.close()
    assert not whole[0].is_pinned()


def test_a_refusal_to_pin_names_the_sizes_and_leaves_nothing_pinned(gpu):
    layers, runtime = make_layers(2), torch.cuda.cudart()
    last = max((matrix for layer in layers for matrix in layer), key=torch.Tensor.data_ptr)
    # CUDA will not pin a range of which a part is pinned already.
    middle = last.data_ptr() + last.nbytes // 2
    torch.cuda.check_error(runtime.cudaHostRegister(middle, 64, 0))
    try:
        with pytest.raises(RuntimeError, match=rf"cannot pin {last.nbytes} bytes.* after [1-9]"):
            moekit.ExpertCache(layers, "64KiB", gpu, 0)
    finally:
        torch.cuda.check_error(runtime.cudaHostUnregister(middle))
    assert not any(matrix.is_pinned() for layer in layers for matrix in layer)
    with moekit.ExpertCache(layers, "64KiB", gpu, 0) as cache:
        inputs = batch(gpu, 40, layers[1])
        assert_near(run(inputs, layers[1], cache=cache), resident(inputs, layers[1]))


@pytest.mark.parametrize("kind", ["pinned", "r", "c", "unaligned"])
def test_memory_of_any_kind(device, kind, tmp_path):
    (layer,) = layers = make_layers(1, format="mxfp4")

    def moved(name, part):
        if kind == "pinned":
            return part.pin_memory() if device == "cuda" else part
        data = part.view(torch.uint8).numpy()
        offset = 3 * (kind == "unaligned")
        (tmp_path / name).write_bytes(bytes(offset) + data.tobytes())
        return np.memmap(tmp_path / name, np.uint8, "r" if offset else kind, offset, data.shape)

    mapped = [
        moekit.QuantizedWeights("mxfp4", moved(f"{i}c", m.codes), moved(f"{i}s", m.scales))
        for i, m in enumerate(layer)
    ]
    with moekit.ExpertCache([mapped], size_of(layers) // 4, device, 1) as cache:
        for tokens in 1, 40, 1:
            inputs = batch(device, tokens, layer)
            assert_near(run(inputs, mapped, cache=cache), resident(inputs, layer))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_is_refused():
    (layer,) = layers = make_layers(1)
    inputs, cache = batch("cpu", 1, layer), moekit.ExpertCache(layers, "64KiB", "cpu", 1)
    if not (child := os.fork()):
        try:
            run(inputs, layer, cache=cache)
        except ValueError as error:
            cache.close()
            os._exit(0 if "forked" in str(error) else 1)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
