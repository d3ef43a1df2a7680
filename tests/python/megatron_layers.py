"""Megatron-Core's MoELayer with its sequential experts and with moekit's. Run it for one rank."""

import contextlib
import os
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

from moekit.compat import megatron

F = torch.nn.functional


def _exchange(*tensors, exchange=dist.all_to_all_single, **options):
    """Megatron turns the sizes into lists only as it fetches them from a GPU."""
    sizes = {name: value.tolist() for name, value in options.items() if torch.is_tensor(value)}
    return exchange(*tensors, **options | sizes)


@contextlib.contextmanager
def ranks(device, store, rank=0, size=1, **parallel):
    with contextlib.ExitStack() as stack:
        patch = stack.enter_context
        patch(mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo"))
        patch(torch.compiler.set_stance("force_eager"))
        # Megatron-Core 0.16 names this on import, and PyTorch 2.16 no longer has it.
        with mock.patch.object(torch.jit, "script", lambda function: function, create=True):
            from megatron.core import parallel_state, tensor_parallel

            megatron.patch()
        if device == "cpu":  # Megatron takes a GPU for granted
            patch(mock.patch("torch.cuda.current_device", lambda: "cpu"))
            patch(mock.patch.object(dist, "all_to_all_single", _exchange))
            for name in "synchronize", "Stream", "stream", "current_stream":
                patch(mock.patch.object(torch.cuda, name))
        backend = "gloo" if device == "cpu" else "nccl"
        dist.init_process_group(backend, f"file://{store}", rank=rank, world_size=size)
        stack.callback(dist.destroy_process_group)
        parallel_state.initialize_model_parallel(**parallel)
        stack.callback(parallel_state.destroy_model_parallel)
        if device == "cuda":
            tensor_parallel.model_parallel_cuda_manual_seed(0)
        yield


def build(device, ours, seed=0, **options):
    from megatron.core.models.gpt.moe_module_specs import get_moe_module_spec
    from megatron.core.transformer import TransformerConfig
    from megatron.core.transformer.moe.moe_layer import MoELayer

    defaults = {
        **{"num_layers": 1, "num_attention_heads": 2, "hidden_size": 32, "ffn_hidden_size": 64},
        **{"num_moe_experts": 8, "moe_router_topk": 2, "moe_ffn_hidden_size": 48},
        **{"gated_linear_unit": True, "activation_func": F.silu, "add_bias_linear": False},
        **{"use_cpu_initialization": True, "init_method_std": 0.2},
    }
    config = TransformerConfig(**defaults | options)
    spec = get_moe_module_spec(use_te=False, num_experts=8, moe_grouped_gemm=False)
    submodules = spec.keywords["submodules"] if isinstance(spec, partial) else spec.submodules
    if ours:
        submodules.experts = megatron.Experts
    torch.manual_seed(seed)
    return MoELayer(config, submodules, layer_number=1).to(device)


def stacked(layer, read=lambda parameter: parameter):
    """Something of each parameter, with the sequential experts' in stacks."""
    found = {}
    for name, parameter in layer.named_parameters():
        if ".local_experts." in name:
            found.setdefault("experts." + name.split(".", 3)[3], []).append(read(parameter))
        else:
            found[name] = read(parameter)
    return {name: torch.stack(v) if isinstance(v, list) else v for name, v in found.items()}


def compare(device, tokens=20, **options):
    stock, ours = build(device, False, **options), build(device, True, **options)
    torch.testing.assert_close(stacked(ours), stacked(stock), atol=0, rtol=0)
    for name, parameter in stock.named_parameters():
        if name.endswith("bias"):
            parameter.data.normal_(std=0.3)
    ours.load_state_dict(stock.state_dict())
    for expert in stock.experts.local_experts:  # it adds the bias in place, which autograd refuses
        expert.linear_fc2.register_forward_hook(lambda _, __, out: (out[0].clone(), out[1]))
    torch.manual_seed(1 + dist.get_rank())
    x, results = torch.randn(tokens, 1, 32).to(device, stock.config.params_dtype), []
    for layer in ours, stock:
        leaf = x.clone().requires_grad_()
        y, _ = layer(leaf)
        y.float().sin().sum().backward()
        results.append({"y": y, "x": leaf.grad} | stacked(layer, lambda p: p.grad))
    for name, expected in results[1].items():
        # Of the largest value: sums in another order, or a few roundings to 8 bits.
        bound = (1e-5 if x.dtype == torch.float32 else 0.03) * expected.abs().max().item()
        torch.testing.assert_close(results[0][name], expected, atol=bound, rtol=0)
    return stock, ours


def _sharded(layer, singleton):
    """The model's state, and that of an optimiser which holds twice each parameter."""
    from megatron.core import parallel_state
    from megatron.core.dist_checkpointing import optimizer

    group = parallel_state.get_data_parallel_group(with_context_parallel=True)
    metadata = {"singleton_local_shards": singleton, "dp_cp_group": group}
    model = layer.sharded_state_dict("mlp.", () if singleton else ((0, 0, 1),), metadata)
    parameters = list(layer.parameters())
    shards = optimizer.get_param_id_to_sharded_param_map(model, parameters)
    moments = {
        number: optimizer.make_sharded_optimizer_tensor(shards[number], 2 * one.data, "moment")
        for number, one in enumerate(parameters)
    }
    return {"model": model, "optimizer": moments}


def exchange_checkpoints(device, folder, singleton=False, **options):
    """Each kind of experts loads what the other saved, and both describe the same shards."""
    from megatron.core import dist_checkpointing
    from megatron.core.dist_checkpointing.dict_utils import nested_values
    from megatron.core.dist_checkpointing.mapping import apply_factories

    described = []
    for ours in False, True:
        saver, loader = build(device, ours, 1, **options), build(device, not ours, 2, **options)
        state, path = _sharded(saver, singleton), Path(folder) / f"saved-{ours}"
        apply_factories(state)
        described.append(sorted(repr(shard.without_data()) for shard in nested_values(state)))
        path.mkdir(exist_ok=True)
        dist.barrier()
        dist_checkpointing.save(_sharded(saver, singleton), path)
        loaded = dist_checkpointing.load(_sharded(loader, singleton), path)
        loader.load_state_dict({k.removeprefix("mlp."): v for k, v in loaded["model"].items()})
        torch.testing.assert_close(stacked(loader), stacked(saver), atol=0, rtol=0)
        for number, parameter in enumerate(loader.parameters()):
            assert torch.equal(loaded["optimizer"][number].to(device), 2 * parameter)
    assert described[0] == described[1]


def main(folder, rank):
    for name, parallel in (
        ("experts", {"expert_model_parallel_size": 2}),
        ("tensors", {"tensor_model_parallel_size": 2}),
    ):
        with ranks("cpu", Path(folder) / f"{name}.store", int(rank), 2, **parallel):
            options = parallel | {"moe_token_dispatcher_type": "alltoall"}
            options["sequence_parallel"] = name == "tensors"
            stock, ours = compare("cpu", **options)
            for linear in "linear_fc1", "linear_fc2":
                one = getattr(stock.experts.local_experts[0], linear).weight
                shifted = vars(one) | {
                    "partition_dim": one.partition_dim + 1,
                    "stacks_experts": True,
                }
                assert vars(getattr(ours.experts, linear).weight) == shifted
            (Path(folder) / name).mkdir(exist_ok=True)
            exchange_checkpoints("cpu", Path(folder) / name, **options)


if __name__ == "__main__":
    main(*sys.argv[1:])
