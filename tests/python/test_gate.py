"""Every kind of tensor, in every place of every call: the right result, or a refusal by name."""

import contextlib
import random
import subprocess
import sys
from functools import partial

import pytest
import torch
import torch.distributed as dist
from ffn_reference import differentiate, problem
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.tensor import DeviceMesh, DTensor, Partial, Replicate, Shard
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._pytree import tree_map_only
from torch.utils.flop_counter import FlopCounterMode
from valid_calls import valid_calls

import moekit

NAMES = list(valid_calls("cpu"))


@pytest.fixture(scope="module", autouse=True)
def two_ranks():
    """This process as the first of two, of which the second is imagined."""
    dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    yield
    dist.destroy_process_group()


class Subclass(torch.Tensor):
    pass


class Wrapper(torch.Tensor):
    """Holds its data in another tensor, and has no memory of its own."""

    @staticmethod
    def __new__(cls, inner):
        wrapper = torch.Tensor._make_wrapper_subclass(
            cls,
            inner.shape,
            inner.stride(),
            inner.storage_offset(),
            dtype=inner.dtype,
            device=inner.device,
        )
        wrapper.inner = inner
        return wrapper

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        args, kwargs = tree_map_only(cls, lambda wrapper: wrapper.inner, (args, kwargs or {}))
        return tree_map_only(torch.Tensor, cls, function(*args, **kwargs))


def sliced(convert):
    """The tensor as a view that starts well into its storage, which then has no null pointer."""
    return lambda t: convert(torch.stack([t, t]))[1]


def distributed(placement, t):
    mesh = DeviceMesh(t.device.type, [0, 1])
    return DTensor.from_local(t, mesh, [placement], run_check=False)


def freed(t):
    view = torch.stack([t, t])[1]
    view.untyped_storage().resize_(0)
    return view


def is_signed(t):
    return t.dtype in (torch.float32, torch.int32, torch.int64)


USABLE = {
    "parameter": lambda t: torch.nn.Parameter(t, requires_grad=t.is_floating_point()),
    "subclass": sliced(lambda t: t.as_subclass(Subclass)),
    "wrapper": Wrapper,
    "sliced wrapper": sliced(Wrapper),
    "collective": AsyncCollectiveTensor,
    "sliced collective": sliced(AsyncCollectiveTensor),
    "replicated": partial(distributed, Replicate()),
    "sliced replicated": sliced(partial(distributed, Replicate())),
    "negated": lambda t: torch._neg_view(-t) if is_signed(t) else t,
    "strided": lambda t: torch.stack([t, t], -1)[..., 0],
    "inference": lambda t: torch.inference_mode()(t.clone)() if not t.is_floating_point() else t,
}
# Each with the words of its refusal.
UNUSABLE = {
    "sharded": (partial(distributed, Shard(0)), "data are all local"),
    "partial": (partial(distributed, Partial()), "data are all local"),
    "freed": (freed, "no storage"),
    "meta": (lambda t: t.to("meta"), "meta"),
    "sparse": (lambda t: t.float().to_sparse(), "strided tensor"),
    "nested": (lambda t: torch.nested.nested_tensor([t.float()]), "nested"),
}


def bits(tensor):
    while isinstance(tensor, (Wrapper, AsyncCollectiveTensor)):
        tensor = tensor.inner if isinstance(tensor, Wrapper) else tensor.wait()
    return tensor.detach().as_subclass(torch.Tensor).reshape(-1).view(torch.uint8)


def assert_same(results, expected, note):
    assert [(t.shape, t.dtype) for t in results] == [(t.shape, t.dtype) for t in expected], note
    assert all(map(torch.equal, map(bits, results), map(bits, expected))), note


def group_calls(device):
    plain = valid_calls(device)["expert_ffn"][1]
    x, ids, weights = plain["x"], plain["ids"], plain["weights"]
    ep = moekit.ExpertParallel(None, 4, 2, 16, 6, torch.float32, device=device)

    def there_and_back(x, ids, weights):
        return [ep.combine(*ep.dispatch(x, ids), weights)]

    def in_fp8(codes, scales, ids):
        return [ep.combine(*ep.dispatch((codes, scales), ids))]

    def back(rows, weights, grad_y, routes, sources):
        handle = ep.restore(routes, sources)
        return [
            ep.combine(rows, handle, weights),
            *ep.combine_backward(grad_y, rows, handle, weights),
        ]

    rows, handle = ep.dispatch(x, ids)
    codes, scales = moekit.quantize(x)
    way_back = dict(rows=rows, weights=weights, grad_y=x, routes=ids, sources=handle.sources)
    return {
        "dispatch": (there_and_back, dict(x=x, ids=ids, weights=weights)),
        "dispatch FP8": (in_fp8, dict(codes=codes, scales=scales, ids=ids)),
        "the way back": (back, way_back),
    }


@pytest.fixture(params=[*NAMES, "dispatch", "dispatch FP8", "the way back"])
def call(request, device):
    return (valid_calls if request.param in NAMES else group_calls)(device)[request.param]


def test_each_usable_kind_in_each_place_gives_the_result(call):
    function, tensors = call
    expected = function(**tensors)
    for place, tensor in tensors.items():
        for kind, convert in USABLE.items():
            assert_same(function(**tensors | {place: convert(tensor)}), expected, (place, kind))


def test_random_mixtures_of_kinds_give_the_result(call):
    function, tensors = call
    expected, chooser = function(**tensors), random.Random(0)
    # Two subclasses that each want to run the call have to settle that between themselves.
    rivals = "subclass", "wrapper", "collective"
    for winner in rivals * 4:
        family = [k for k in USABLE if winner in k or not any(rival in k for rival in rivals)]
        kinds = {place: chooser.choice(family) for place in tensors}
        mixed = {place: USABLE[kind](tensors[place]) for place, kind in kinds.items()}
        with torch.set_grad_enabled("inference" not in kinds.values()):
            assert_same(function(**mixed), expected, kinds)


@pytest.mark.filterwarnings("ignore:.*(nested|[Ss]parse)")
def test_each_unusable_kind_in_each_place_is_refused(call):
    function, tensors = call
    for place, tensor in tensors.items():
        for kind, (convert, words) in UNUSABLE.items():
            if kind == "meta" and len(tensors) == 1:
                assert all(result.is_meta for result in function(**{place: convert(tensor)}))
                continue
            with pytest.raises((TypeError, ValueError), match=rf"^[\w.' ]+: expected .*{words}"):
                function(**tensors | {place: convert(tensor)})


def test_a_tangent_in_any_place_is_refused(call):
    function, tensors = call
    for place, tensor in tensors.items():
        if tensor.dtype != torch.float32:
            continue
        with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="no forward mode"):
            function(**tensors | {place: forward_ad.make_dual(tensor, tensor)})
        with pytest.raises((NotImplementedError, TypeError), match=r"forward mode|torch\.func"):
            torch.func.jvp(lambda t, p=place: function(**tensors | {p: t})[0], (tensor,), (tensor,))
    expected = function(**tensors)
    with forward_ad.dual_level():
        assert_same(function(**tensors), expected, "without a tangent")


@pytest.mark.parametrize("name", NAMES)
def test_a_fake_tensor_in_any_place_gives_fake_results(device, name):
    function, tensors = valid_calls(device)[name]
    expected, mode = function(**tensors), FakeTensorMode(allow_non_fake_inputs=True)
    for place, tensor in tensors.items():
        results = function(**tensors | {place: sliced(mode.from_tensor)(tensor)})
        assert [(t.shape, t.dtype, t.device) for t in results] == [
            (t.shape, t.dtype, t.device) for t in expected
        ]
        assert all(result.fake_mode is mode for result in results)


def test_a_group_refuses_a_fake_tensor():
    function, tensors = group_calls("cpu")["dispatch"]
    with pytest.raises(ValueError, match="x: expected a tensor with data, got a meta or fake one"):
        function(**tensors | {"x": sliced(FakeTensorMode().from_tensor)(tensors["x"])})


@pytest.mark.parametrize("kind", [kind for kind in USABLE if kind != "parameter"])
@pytest.mark.parametrize("name", ["expert_ffn", "dispatch"])
def test_gradients_flow_through_each_kind(device, kind, name):
    function, tensors = (valid_calls(device) | group_calls(device))[name]
    expected = differentiate(lambda **given: function(**given)[0], tensors)
    for place in expected.keys() - {"y"}:
        leaf = USABLE[kind](tensors[place]).detach().requires_grad_()
        y = function(**tensors | {place: leaf})[0]
        grad = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).bfloat16().float()
        (got,) = torch.autograd.grad(y, leaf, grad.to(device))
        got = got.to_local() if isinstance(got, DTensor) else got
        assert_same([got.resolve_neg().contiguous()], [expected[place]], place)


@pytest.mark.parametrize("kind", [*USABLE, *UNUSABLE])
@pytest.mark.filterwarnings("ignore:.*(nested|[Ss]parse)")
def test_each_kind_as_out(device, kind):
    x = torch.randn(3, 8, device=device)
    if kind in UNUSABLE:
        convert, words = UNUSABLE[kind]
        with pytest.raises((TypeError, ValueError), match=f"^out: expected .*{words}"):
            moekit.activate(x, "relu", out=convert(x * 0))
    elif kind == "strided":
        with pytest.raises(ValueError, match="y: expected a contiguous last dimension"):
            moekit.activate(x, "relu", out=USABLE[kind](x * 0))
    else:
        out = USABLE[kind](x * 0)
        with torch.no_grad():
            assert moekit.activate(x, "relu", out=out) is out
            out = out.to_local() if isinstance(out, DTensor) else out
            assert_same([out.resolve_neg()], [x.relu()], kind)


def test_a_tensor_of_lazy_zeros(device):
    zeros = torch._efficientzerotensor((3, 8), device=device)
    assert moekit.route(zeros, 2)[1].tolist() == [[0.5, 0.5]] * 3


def test_tensors_beside_other_libraries_arrays():
    logits, bias = torch.randn(5, 8), torch.randn(8)
    expected = moekit.route(logits, 2, bias=bias)[0]
    for kind in "negated", "sliced wrapper", "sliced replicated":
        ids = moekit.route(logits.numpy(), 2, bias=USABLE[kind](bias))[0]
        assert ids.tolist() == expected.tolist()
        assert torch.equal(
            bits(moekit.route(USABLE[kind](logits), 2, bias=bias.numpy())[0]), bits(expected)
        )
    with pytest.raises(ValueError, match="weights: needs a gradient"):
        moekit.activate(logits.numpy(), weights=torch.ones(5, requires_grad=True))


@pytest.mark.parametrize("how", ["eager", "compiled", "counted"])
def test_meta_weights_with_real_tokens_are_refused(device, how):
    given = problem(device, 4, 8, 8)
    given |= {name: given[name].to("meta") for name in ("gate_up", "down")}
    layer = moekit.expert_ffn
    layer = torch.compile(layer, fullgraph=True, backend="eager") if how == "compiled" else layer
    with (
        FlopCounterMode(display=False) if how == "counted" else contextlib.nullcontext(),
        pytest.raises((ValueError, RuntimeError), match=r"gate_up: expected a tensor on .* meta"),
    ):
        layer(**given)


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this PyTorch has no torch.jit.trace")
@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_a_traced_function_follows_its_input():
    traced = torch.jit.trace(lambda z: moekit.route(z, 2)[1], torch.randn(3, 8))
    logits = torch.randn(3, 8)
    assert_close(traced(logits), moekit.route(logits, 2)[1])


def test_a_default_device_changes_nothing_and_a_trace_sees_the_call():
    function, tensors = valid_calls("cpu")["route_permute"]
    expected = function(**tensors)
    with torch.device("meta"):
        results = function(**tensors)
    assert_same(results, expected, "under a default device")
    for pre_dispatch in False, True:
        graph = make_fx(lambda z: moekit.z_loss(z), pre_dispatch=pre_dispatch)(tensors["logits"])
        assert graph(tensors["x"]) == moekit.z_loss(tensors["x"])


def test_this_pytorch_has_every_shortcut():
    """Otherwise calls are right, but slower than the manual says."""
    host = moekit._torch.hosts.EAGER
    assert host.parallel_for and host.quick
    assert not any(probe() for probe in host.gate.probes)


WITHOUT_PRIVATE_NAMES = """
import sys, torch
hidden = [
    (torch._C, "_len_torch_dispatch_stack"), (torch._C, "_are_functorch_transforms_active"),
    (torch._C, "_is_tracing"), (torch._C, "_increment_version"), (torch._C, "__file__"),
    (torch._C._dynamo.guards, "_empty_strided_cpu"), (torch.cpu, "_is_amx_tile_supported"),
    (torch._C, "_is_torch_function_mode_enabled"), (torch._C, "DisableTorchFunction"),
    (torch._C, "_dispatch_keys"),
]
values = [vars(owner).pop(name, None) for owner, name in hidden]
import moekit
for (owner, name), value in zip(hidden, values):  # PyTorch itself needs them
    setattr(owner, name, value)
assert moekit._torch.hosts.ADMITTED.quick is None and not moekit._torch.hosts.ADMITTED.parallel_for
from valid_calls import valid_calls
results = {name: function(**tensors) for name, (function, tensors) in valid_calls("cpu").items()}
x, out = torch.ones(2, 2, requires_grad=True), torch.empty(2, 2)
assert torch.autograd.grad(moekit.activate(x, "relu2").sum(), x)[0].eq(2).all()
assert moekit.activate(x.detach(), "relu2", out=out).eq(1).all() and out._version == 1
torch.save(results, sys.argv[1])
"""


def test_without_pytorchs_private_names_the_results_are_the_same(tmp_path, request):
    command = [sys.executable, "-c", WITHOUT_PRIVATE_NAMES, tmp_path / "results.pt"]
    subprocess.run(command, cwd=request.path.parent, check=True)
    results = torch.load(tmp_path / "results.pt")
    for name, (function, tensors) in valid_calls("cpu").items():
        assert_same(results[name], function(**tensors), name)


AFTER_A_FORK = """
import os, signal, sys, torch
torch.set_num_threads(2)
x = torch.randn(2000, 1000).exp()  # starts the threads that the child will lack
expected = (x * x).numpy()
if not os.fork():
    signal.alarm(30)
    import moekit
    results = moekit.activate(x, "relu2").numpy(), moekit.activate(x.numpy(), "relu2")
    os._exit(not all((result == expected).all() for result in results))
sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
"""


def test_a_child_may_import_moekit_after_a_fork(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    subprocess.run([sys.executable, "-c", AFTER_A_FORK], check=True)
