"""The busiest rank's load under a real model's routes, before and after `place_experts`.

    python tests/real/balance.py MODEL [RANKS]      needs transformers; runs on the CPU

A placement is made from the routes of one text and judged on another's: passages from the two
halves of Python's reference manual. A load is the rows that a dispatch really delivers.
"""

import sys
from concurrent.futures import ThreadPoolExecutor
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import moekit

PASSAGES, LENGTH = 16, 128


def routes_of(name):
    """For each layer, [2, tokens, k]; and the number of experts."""
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    manual = " ".join("".join(topics.values()).split())
    starts = range(0, len(manual), -(-len(manual) // (2 * PASSAGES)))
    texts = [manual[start : start + 10 * LENGTH] for start in starts]
    tokens = AutoTokenizer.from_pretrained(name)(texts, truncation=True, max_length=LENGTH)
    found = []
    for experts in (module for module in model.modules() if hasattr(module, "gate_up_proj")):
        experts.register_forward_pre_hook(lambda _, inputs: found.append(inputs[1]))
    with torch.no_grad():
        model.float().base_model(torch.tensor(tokens.input_ids))
    return [ids.view(2, PASSAGES * LENGTH, -1) for ids in found], len(experts.gate_up_proj)


def busiest_over_mean(ids, experts, ranks, placement):
    sizes = {"num_experts": experts, "top_k": ids.shape[1], "hidden": 1, "max_tokens": len(ids)}

    def load(ep):
        mine = ids.tensor_split(ranks)[ep.rank]
        return ep.dispatch(torch.zeros(len(mine), 1), mine)[1].counts.sum().item()

    ends = moekit.ExpertParallel.local(ranks, **sizes, dtype="float32", placement=placement)
    with ThreadPoolExecutor(ranks) as pool:
        return max(pool.map(load, ends)) * ranks / ids.numel()


def main(name, ranks=8):
    (layers, experts), ranks = routes_of(name), int(ranks)
    for replicas in None, 0, ranks, 2 * ranks:
        ratios = []
        for known, unseen in layers:
            counts = moekit.count(known, experts)
            placement = None if replicas is None else moekit.place_experts(counts, ranks, replicas)
            ratios.append(busiest_over_mean(unseen, experts, ranks, placement))
        label = "equal runs" if replicas is None else f"placed, {replicas} replicas"
        print(f"{label:22} mean layer {sum(ratios) / len(ratios):.2f}, worst {max(ratios):.2f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
