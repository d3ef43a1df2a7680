"""With this folder on the path, vLLM's CUDA wheel runs on a CPU.

That wheel has the CPU platform's Python but not its compiled operators. These are plain versions
of the few that attention, sampling and data parallelism need. None computes experts or routes.
"""

import torch


def platform():
    return "vllm.platforms.cpu.CpuPlatform"


def _map_slots(starts, positions, block_table, slots, block_size):
    for request, (start, end) in enumerate(zip(starts.tolist(), starts[1:].tolist(), strict=False)):
        at = positions[start:end]
        slots[start:end] = block_table[request, at // block_size] * block_size + at % block_size


def _store(key, value, key_cache, value_cache, slots, *_, **__):
    size, kept = key_cache.shape[2], (slots >= 0).nonzero()[:, 0]
    for new, cache in (key, key_cache), (value, value_cache):
        cache[slots[kept] // size, :, slots[kept] % size] = new[kept]


def _attend(query, key_cache, value_cache, output, query_start_loc, seq_lens, block_table, **given):
    assert given["causal"] and given["alibi_slopes"] is None and not given["softcap"]
    starts, heads, window = query_start_loc.tolist(), query.shape[1], given["sliding_window"]
    for request, length in enumerate(seq_lens.tolist()):
        rows = slice(starts[request], starts[request + 1])
        blocks = block_table[request, : -(-length // key_cache.shape[2])]
        keys, values = (
            cache[blocks].transpose(0, 1).flatten(1, 2)[:, :length].float()
            for cache in (key_cache, value_cache)
        )
        keys, values = (each.repeat_interleave(heads // len(each), 0) for each in (keys, values))
        scores = query[rows].transpose(0, 1).float() @ keys.mT * given["scale"]
        age = torch.arange(length - scores.shape[1], length)[:, None] - torch.arange(length)
        scores.masked_fill_((age < 0) | (age >= (window if window > 0 else length)), -torch.inf)
        if given["s_aux"] is not None:  # gpt-oss's sinks
            sinks = given["s_aux"].float().view(-1, 1, 1).expand(-1, scores.shape[1], 1)
            scores = torch.cat([scores, sinks], -1)
        output[rows] = (scores.softmax(-1)[..., :length] @ values).transpose(0, 1)


def _gather(communicator, tensors, dim, sizes):
    def gather(tensor):
        parts = [None] * communicator.world_size
        torch.distributed.all_gather_object(parts, tensor, communicator.cpu_group)
        return torch.cat(parts, dim)

    return [gather(tensor) for tensor in tensors]


def _sum_and_scatter(communicator, tensor, dim, sizes):
    return communicator.all_reduce(tensor.clone()).split(sizes, dim)[communicator.rank_in_group]


def supply_operators():
    from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
    from vllm.model_executor.layers.fused_moe.experts import cpu_moe, cutlass_moe, marlin_moe
    from vllm.v1.attention.backends.cpu_attn import ops
    from vllm.v1.sample.ops import topk_topp_sampler as sampler

    torch.ops._C.silu_and_mul = None  # looked up, but not called without custom operators
    torch.ops._C.init_cpu_memory_env = lambda nodes: None
    torch.ops._C.compute_slot_mapping_kernel_impl = _map_slots
    ops.cpu_attn_get_scheduler_metadata = lambda **_: None
    ops.cpu_attn_reshape_and_cache = _store
    ops.cpu_attention_with_kv_cache = _attend
    sampler.apply_top_k_top_p_cpu = sampler.apply_top_k_top_p_pytorch  # for a compiled warm-up
    CpuCommunicator.all_gatherv, CpuCommunicator.reduce_scatterv = _gather, _sum_and_scatter
    # vLLM makes a layer's weights only once it has picked a kernel, which moekit never calls.
    kernels = [kernel for name, kernel in vars(cpu_moe).items() if "CPU" in name]
    for kernel in *kernels, marlin_moe.MarlinExperts, cutlass_moe.CutlassExpertsW4A8Fp8:
        if hasattr(kernel, "is_supported_config"):
            kernel.is_supported_config = staticmethod(lambda *_, **__: (True, None))
