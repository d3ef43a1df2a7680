"""torchtitan's own command line and trainer, on its debug models, with a GPU or without."""

import os
from types import SimpleNamespace

import torch
from torch.distributed.fsdp import FSDPModule
from torch.optim.optimizer import register_optimizer_step_pre_hook

ON_GPU = torch.cuda.is_available()


def _shorten(recipe):
    from torchtitan.config.parallelism import ParallelismConfig

    parallelism = ParallelismConfig(expert_parallel_degree=int(os.environ["WORLD_SIZE"]))
    config = recipe(seq_len=64, parallelism=parallelism, attn_backend="flex")
    config.training.steps, config.training.num_tokens_per_microbatch_per_dp_rank = 6, 128
    config.debug.seed = 0
    for optimizer in config.optim.optimizer.optimizers:
        optimizer.lr = 1e-4  # with so small a batch, the recipes' rate makes gpt-oss's loss jump
    for name in "disable_cuda_graphs", "disable_accelerator_graphs":
        if not ON_GPU and hasattr(config.training, name):
            setattr(config.training, name, True)
    return config


def deepseek_v3():
    from torchtitan_recipes.tests.models.deepseek_v3 import deepseek_v3_debugmodel

    return _shorten(deepseek_v3_debugmodel)


def gpt_oss():
    from torchtitan_recipes.tests.models.gpt_oss import _gpt_oss_debugmodel

    return _shorten(_gpt_oss_debugmodel)


def _plain_attention(q, k, v, *, block_mask, scale, score_mod, **_):
    """FlexAttention has no backward pass on a CPU."""
    assert score_mod is None
    k, v = (each.repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
    at, zero = torch.arange(q.shape[2]), torch.tensor(0)
    scores = q.float() @ k.float().mT * (scale or q.shape[-1] ** -0.5)
    scores = scores.masked_fill(~block_mask.mask_mod(zero, zero, at[:, None], at), -torch.inf)
    return scores.softmax(-1).to(v.dtype) @ v, SimpleNamespace(lse=scores.logsumexp(-1))


def _uneven_all_to_all(outputs, inputs, group):
    """Gloo takes uneven parts only as one tensor."""
    sizes, received = (
        [[len(part) for part in parts] for parts in (outputs, inputs)],
        torch.cat(outputs),
    )
    torch.distributed.all_to_all_single(received, torch.cat(inputs), *sizes, group=group)
    for output, part in zip(outputs, received.split(sizes[0]), strict=True):
        output.copy_(part)


def _sum_gradients(module, factor, set_factor=FSDPModule.set_gradient_divide_factor):
    """Gloo cannot scale as it sums."""
    set_factor(module, factor)
    module.set_force_sum_reduction_for_comms(True)


def _stand_in_for_a_gpu():
    torch.distributed.all_to_all = _uneven_all_to_all
    FSDPModule.set_gradient_divide_factor = _sum_gradients
    torch._utils._get_available_device_type = lambda: "cpu"
    vars(torch.cpu).update(
        get_device_name=lambda device: "CPU",
        get_device_properties=lambda device: SimpleNamespace(total_memory=2**30),
        memory_stats=lambda device: {},
        reset_peak_memory_stats=lambda: None,
        empty_cache=lambda: None,
    )
    torch.library.register_kernel("aten::mm.dtype", "cpu", lambda a, b, to: a.to(to) @ b.to(to))
    torch.library.register_kernel(
        "aten::addmm.dtype_out",
        "cpu",
        lambda sums, a, b, to, **rest: torch.addmm(sums, a.to(to), b.to(to), **rest),
    )
    from torchtitan.distributed import utils
    from torchtitan.models.common import attn_gym
    from torchtitan.models.common.attention import FlexInnerAttention

    attn_gym._is_backend_error = lambda error: True  # these models call none of its kernels
    utils.set_pg_timeouts = lambda **_: None
    FlexInnerAttention._compiled_flex_attn = _plain_attention


def main():
    """Leaves each step's loss and gradient norm, then the first step's gradients, in `steps.pt`."""
    if not ON_GPU:
        _stand_in_for_a_gpu()
    from torchtitan import train
    from torchtitan.observability.metrics import MetricsProcessor

    gradients = {}

    def keep_gradients(optimizer, *_):
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None and parameter not in gradients:
                    gradients[parameter] = parameter.grad.to_local().to(
                        "cpu", torch.float32, copy=True
                    )

    register_optimizer_step_pre_hook(keep_gradients)
    name = "log_async" if hasattr(MetricsProcessor, "log_async") else "log"
    steps, stock = [], getattr(MetricsProcessor, name)

    def log(*arguments, **options):
        steps.append((float(arguments[2]), float(arguments[4])))
        stock(*arguments, **options)

    setattr(MetricsProcessor, name, log)
    train.main()
    if os.environ["RANK"] == "0":
        torch.save((torch.tensor(steps), list(gradients.values())), "steps.pt")


if __name__ == "__main__":
    main()
