"""What is slow, and on this version the quick tests of tests/python/test_compat_megatron*.py."""

import contextlib
import importlib
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path
from unittest import mock

import megatron_layers
import pytest
import torch
from deadline import HUNG
from megatron_layers import build, exchange_checkpoints, ranks
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

from moekit.compat import _megatron_state
from moekit.compat._megatron_state import _is_stretch_of

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.mark.parametrize(
    "options",
    [{"add_bias_linear": True}, {"gated_linear_unit": False}, {"singleton": True}],
    ids=str,
)
def test_sharded_checkpoints(tmp_path, options):
    with ranks(DEVICE, tmp_path / "store"):
        exchange_checkpoints(DEVICE, tmp_path, **options)


def transformer_layer():
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer.transformer_layer import TransformerLayer

    moe = build(DEVICE, True)
    layer = TransformerLayer(moe.config, get_gpt_layer_local_spec(num_experts=8).submodules)
    layer.mlp = moe
    return layer.to(DEVICE)


def assert_refused(moe, reason):
    x = torch.randn(8, 32, device=DEVICE)
    with pytest.raises(ValueError, match=reason):
        moe.experts.forward(x, torch.ones(8).long(), x[:, 0])
    for save in moe.state_dict, moe.experts.sharded_state_dict:
        with pytest.raises(ValueError, match=reason):
            save()


class CurrentDevice(str):
    def __format__(self, _):
        return "0"  # for f"cuda:{index}"


@contextlib.contextmanager
def fsdp_on_a_cpu(generation):
    from megatron.core.distributed.fsdp.src.megatron_fsdp import megatron_fsdp

    mesh = DeviceMesh.from_group
    with contextlib.ExitStack() as stack:
        for owner, name, stand_in in (
            (torch.cuda, "current_device", lambda: CurrentDevice("cpu")),
            (torch.Tensor, "cuda", lambda tensor: tensor),
            (
                DeviceMesh,
                "from_group",
                lambda group, device_type, **rest: mesh(group, "cpu", **rest),
            ),
        ):
            stack.enter_context(mock.patch.object(owner, name, stand_in))
        if generation == 2:
            kind = importlib.import_module(
                f"{megatron_fsdp.__package__}.experimental.context"
            ).FsdpContext
            init = kind.__init__
            on_cuda = lambda self, device, **rest: init(self, device=torch.device("cuda"), **rest)  # noqa: E731
            stack.enter_context(mock.patch.object(kind, "__init__", on_cuda))
        yield


@pytest.mark.parametrize("generation", [1, 2])
def test_megatron_fsdp_is_refused_by_name(tmp_path, generation):
    with ranks(DEVICE, tmp_path / "store"):
        from megatron.core.distributed import DistributedDataParallelConfig
        from megatron.core.distributed.fsdp.mcore_fsdp_adapter import FullyShardedDataParallel
        from megatron.core.process_groups_config import ProcessGroupCollection

        options = {"data_parallel_sharding_strategy": "optim_grads_params"}
        if generation == 2:
            if not hasattr(DistributedDataParallelConfig, "megatron_fsdp_version"):
                pytest.skip("this Megatron-Core has one version of FSDP")
            options["megatron_fsdp_version"] = 2
        layer = transformer_layer()
        with fsdp_on_a_cpu(generation) if DEVICE == "cpu" else contextlib.nullcontext():
            FullyShardedDataParallel(
                layer.config,
                DistributedDataParallelConfig(use_megatron_fsdp=True, **options),
                layer,
                device=torch.empty(0, device=DEVICE).device,
                pg_collection=ProcessGroupCollection.use_mpu_process_groups(),
            )
        assert_refused(layer.mlp, "cannot be used with Megatron-FSDP.*fsdp_dtensor")


def test_pytorchs_fsdp_is_refused_a_sharded_checkpoint(tmp_path):
    with ranks(DEVICE, tmp_path / "store"):
        layer = fully_shard(build(DEVICE, True), mesh=DeviceMesh(DEVICE, [0]))
        with pytest.raises(ValueError, match="sharded checkpoints under PyTorch's FSDP2"):
            layer.experts.sharded_state_dict()


def optimizers_on_a_cpu(monkeypatch):
    tensor, kind = torch.tensor, torch.Tensor.type

    def as_on_cuda(self, *to):
        return kind(self, *to) if to else kind(self).replace("torch.", "torch.cuda.")

    monkeypatch.setattr(torch, "tensor", lambda *a, device=None, **k: tensor(*a, **k))
    monkeypatch.setattr(torch.Tensor, "type", as_on_cuda)


def test_muon_is_refused_by_name(tmp_path, monkeypatch):
    if DEVICE == "cpu":
        optimizers_on_a_cpu(monkeypatch)
    with ranks(DEVICE, tmp_path / "store"):
        from megatron.core import optimizer
        from megatron.core.distributed import DistributedDataParallelConfig

        layer = transformer_layer()
        layer.ddp_config = DistributedDataParallelConfig()
        create = optimizer.get_megatron_optimizer
        create(optimizer.OptimizerConfig(optimizer="adam", lr=1e-3), [layer])
        layer.mlp.state_dict()
        # Megatron goes as far as sorting the parameters. The rest needs another package.
        owner = optimizer
        if version("megatron-core").startswith("0.16."):
            owner = importlib.import_module(f"{optimizer.__name__}.muon")
            create = owner.get_megatron_muon_optimizer
        else:
            monkeypatch.setitem(optimizer._EMERGING_OPTIMIZERS, "muon", mock.MagicMock())
        monkeypatch.setattr(owner, "HAVE_EMERGING_OPTIMIZERS", True)
        monkeypatch.setattr(owner, "_get_param_groups", mock.Mock(side_effect=InterruptedError))
        with pytest.raises(InterruptedError):
            create(optimizer.OptimizerConfig(optimizer="muon", lr=1e-3), [layer])
        assert_refused(layer.mlp, "cannot be used with Muon")


def optimized(ours, seed, dtype):
    from megatron.core import distributed, optimizer

    options = {"params_dtype": dtype, "bf16": dtype == torch.bfloat16}
    layer = build(DEVICE, ours, seed, **options).to(dtype)
    settings = distributed.DistributedDataParallelConfig(use_distributed_optimizer=True)
    model = distributed.DistributedDataParallel(layer.config, settings, layer)
    settings = optimizer.OptimizerConfig(lr=1e-3, use_distributed_optimizer=True, **options)
    chained = optimizer.get_megatron_optimizer(settings, [model])
    (only,) = chained.chained_optimizers
    only._init_optimizer_states_with_dummy_values()
    for state in only.optimizer.state.values():
        state["exp_avg"].normal_()
    return layer, chained


def moments(optimizer):
    (only,) = optimizer.chained_optimizers
    return [state["exp_avg"] for state in only.optimizer.state.values()]


def flat_checkpoint(folder, form, saver, optimizer):
    """Gives the function that resumes from it."""
    from megatron.core import dist_checkpointing

    if form == "file":
        optimizer.save_parameter_state(folder / "state")
        return lambda loader, its: (
            loader.load_state_dict(saver.state_dict()),
            its.load_parameter_state(folder / "state"),
        )

    def state_of(its, is_loading):
        metadata = {"distrib_optim_sharding_type": form}
        return its.sharded_state_dict({}, is_loading=is_loading, metadata=metadata)

    def resume(loader, its):
        loader.load_state_dict(saver.state_dict())
        its.load_state_dict(dist_checkpointing.load(state_of(its, True), folder / "saved"))

    (folder / "saved").mkdir()
    dist_checkpointing.save(state_of(optimizer, False), folder / "saved")
    return resume


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("form", ["dp_reshardable", "file"])
@pytest.mark.parametrize("saved_by", ["moekit", "moekit 0.1.0", "others"])
def test_flat_optimizer_state_stays_with_its_experts(tmp_path, monkeypatch, saved_by, form, dtype):
    if form == "file" and version("megatron-core").startswith("0.16."):
        pytest.skip("this Megatron-Core cannot load such a file into PyTorch's Adam")
    if DEVICE == "cpu":
        optimizers_on_a_cpu(monkeypatch)
    with ranks(DEVICE, tmp_path / "store"):
        saver, saved = optimized(saved_by != "others", 1, dtype)
        loader, optimizer = optimized(True, 2, dtype)
        x = torch.randn(8, 1, 32).to(DEVICE, dtype)
        with monkeypatch.context() as unmarked:
            if saved_by == "moekit 0.1.0":
                unmarked.setattr(_megatron_state, "_stacks", lambda _: [])
            # Megatron-Core 0.16 copies into float32 parameters without this.
            resume = torch.no_grad()(flat_checkpoint(tmp_path, form, saver, saved))
        if saved_by == "others" or (saved_by != "moekit" and dtype == torch.float32):
            with pytest.raises(ValueError, match=r"dp_reshardable.* does not carry over"):
                resume(loader, optimizer)
                loader(x)
            return
        resume(loader, optimizer)
        assert torch.equal(loader(x)[0], saver(x)[0])
        assert all(map(torch.equal, moments(optimizer), moments(saved)))
        if saved_by != "moekit":
            return
        with pytest.raises(ValueError, match="moekit's experts saved this"):
            resume(mock.Mock(), optimized(False, 3, dtype)[1])
        kind = type(optimizer.chained_optimizers[0])
        for name in "load_parameter_state_from_dp_reshardable", "load_parameter_state_from_dp_zero":
            monkeypatch.setattr(kind, name, getattr(kind, name).__wrapped__)
        with pytest.raises(AssertionError, match="saved with moekit's experts"):  # without moekit
            resume(mock.Mock(), optimized(False, 3, dtype)[1])


def test_the_precision_aware_optimizer_takes_only_marked_state():
    """It needs TransformerEngine, so this is only what the guard reads of it."""
    stack = torch.ones(2, dtype=torch.bfloat16)
    stack.stacks_experts = True
    optimizer = mock.Mock(buffers=[mock.Mock(param_index_map=[stack])])
    optimizer.config.use_precision_aware_optimizer = True
    state, load = {"per_bucket_numel_unpadded": [2]}, _megatron_state._checking(lambda _, s: s)
    assert load(optimizer, _megatron_state._marking(lambda _: dict(state))(optimizer)) == state
    with pytest.raises(ValueError, match="other experts saved"):
        load(optimizer, state)


def test_a_ranks_stretch_is_found_wherever_it_starts():
    stack = torch.randn(4, 8, 16)
    for start, end in (0, 512), (0, 1), (100, 300), (400, 512):
        assert _is_stretch_of(stack.bfloat16(), stack.flatten()[start:end])
    assert not _is_stretch_of(stack.bfloat16(), stack.flip(0).flatten()[100:300])


def test_the_quick_tests():
    """In a process of their own, as their folder has its own conftest."""
    files = Path(megatron_layers.__file__).parent.glob("test_compat_megatron*.py")
    subprocess.run([sys.executable, "-m", "pytest", "-q", *files], check=True)


def test_two_ranks_split_the_experts_or_their_matrices(tmp_path):
    command = [sys.executable, megatron_layers.__file__, tmp_path]
    processes = [subprocess.Popen([*command, rank]) for rank in "01"]
    try:
        assert [process.wait(HUNG) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
