"""Times the whole vLLM engine, stock and with moekit, on Qwen3-30B-A3B's shapes at reduced depth.

The weights are random. Each engine has a process of its own, and they take turns.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

# Without these vLLM reports its usage, and finds its own address by probing one outside.
os.environ.update(
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    NCCL_SOCKET_IFNAME="lo",
    VLLM_NO_USAGE_STATS="1",
    DO_NOT_TRACK="1",
    VLLM_ENABLE_V1_MULTIPROCESSING="0",
)

import torch
import transformers as hf
from safetensors.torch import save_file

import moekit

VOCABULARY, CONTEXT = 151936, 32
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}


def write_checkpoint(folder: Path, layers: int, form: str) -> None:
    """vLLM's own dummy weights are so small that every token would go to the same experts."""
    config = hf.Qwen3MoeConfig(
        architectures=["Qwen3MoeForCausalLM"],
        num_hidden_layers=layers,
        head_dim=128,
        norm_topk_prob=True,
        dtype="bfloat16",
    )
    if form == "fp8":
        routers = [f"model.layers.{layer}.mlp.gate" for layer in range(layers)]
        config.quantization_config = FP8 | {"modules_to_not_convert": ["lm_head", *routers]}
    config.save_pretrained(folder)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    hidden, width = config.hidden_size, config.moe_intermediate_size
    queries, keys = 128 * config.num_attention_heads, 128 * config.num_key_value_heads
    shapes = {"q_proj": (queries, hidden), "k_proj": (keys, hidden), "v_proj": (keys, hidden)}
    shapes |= {"o_proj": (hidden, queries), "q_norm": (128,), "k_norm": (128,)}
    shapes = {f"self_attn.{name}": shape for name, shape in shapes.items()}
    shapes |= {"input_layernorm": (hidden,), "post_attention_layernorm": (hidden,)}
    shapes["mlp.gate"] = config.num_experts, hidden
    for expert in range(config.num_experts):
        for name in "gate_proj", "up_proj", "down_proj":
            shape = (hidden, width) if name == "down_proj" else (width, hidden)
            shapes[f"mlp.experts.{expert}.{name}"] = shape

    torch.manual_seed(0)
    # Embeddings of unit size outweigh what attention adds, so routes follow the token and spread.
    ends = {"model.embed_tokens.weight": torch.randn(VOCABULARY, hidden, dtype=torch.bfloat16)}
    ends["lm_head.weight"] = torch.randn(VOCABULARY, hidden, dtype=torch.bfloat16) / 50
    ends["model.norm.weight"] = torch.ones(hidden, dtype=torch.bfloat16)
    save_file(ends, folder / "ends.safetensors")
    for layer in range(layers):
        tensors = {}
        for name, shape in shapes.items():
            path = f"model.layers.{layer}.{name}.weight"
            values = 0.02 * torch.randn(shape, device=device) if shape[1:] else torch.ones(shape)
            tensors[path] = values.bfloat16().cpu()
            if form == "fp8" and name.endswith("proj"):
                tensors[path], tensors[path + "_scale_inv"] = moekit.quantize(
                    tensors[path], block_rows=128
                )
        save_file(tensors, folder / f"layer{layer}.safetensors")


def measure(folder: str, options: argparse.Namespace) -> dict[str, Any]:
    """Milliseconds for each case, and the log-probabilities of a prompt's tokens."""
    import vllm

    engine = vllm.LLM(
        folder,
        skip_tokenizer_init=True,
        enable_prefix_caching=False,
        max_model_len=max(options.prefill, CONTEXT + options.steps) + 1,
        max_num_batched_tokens=max(options.prefill, 32 * CONTEXT),
        max_num_seqs=32,
        **{"kv_cache_memory_bytes": 2**31} | json.loads(options.engine),
    )
    ids = torch.randint(VOCABULARY, (32, options.prefill), generator=torch.manual_seed(0))

    def generate(batch: int, length: int, count: int, **more: Any) -> Any:
        prompts = [{"prompt_token_ids": row} for row in ids[:batch, :length].tolist()]
        greedy = vllm.SamplingParams(temperature=0, max_tokens=count, ignore_eos=True, **more)
        return engine.generate(prompts, greedy, use_tqdm=False)

    def milliseconds(*case: int) -> float:
        laps = []
        for _ in range(1 + options.laps):
            start = time.perf_counter()
            generate(*case)
            laps.append(time.perf_counter() - start)
        return 1e3 * statistics.median(laps[1:])

    times = {
        f"decode step, batch {batch}": (
            milliseconds(batch, CONTEXT, 1 + options.steps) - milliseconds(batch, CONTEXT, 1)
        )
        / options.steps
        for batch in (1, 32)
    }
    times[f"prefill of {options.prefill}"] = milliseconds(1, options.prefill, 1)
    scored = generate(1, CONTEXT, 1, prompt_logprobs=0, detokenize=False)[0].prompt_logprobs[1:]
    return {"times": times, "answer": [next(iter(each.values())).logprob for each in scored]}


def in_a_process(folder: str, switch: str) -> Any:
    run = subprocess.run(
        [sys.executable, *sys.argv, "--measure", folder],
        env=os.environ | {"VLLM_USE_MOEKIT": switch},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    took_over = "moekit runs" in run.stdout and "moekit leaves" not in run.stdout
    if run.returncode or took_over != (switch == "1"):
        sys.exit(f"{run.stdout[-6000:]}\nThe engine did not run as VLLM_USE_MOEKIT={switch} asks.")
    return json.loads(Path(folder, "result").read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    forms = ["bfloat16", "fp8"]
    parser.add_argument("--formats", nargs="+", choices=forms, default=forms)
    parser.add_argument("--layers", type=int, default=8, help="of the model's 48")
    parser.add_argument("--prefill", type=int, default=4096)
    parser.add_argument("--steps", type=int, default=128)
    parser.add_argument("--laps", type=int, default=7)
    parser.add_argument("--engine", default="{}", help="more arguments of vllm.LLM, as JSON")
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        Path(options.measure, "result").write_text(json.dumps(measure(options.measure, options)))
        return
    print(torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU", end=", ")
    print(f"{options.layers} layers, milliseconds")
    print(f"{'':32}{'stock':>10}{'moekit':>10}{'lead':>8}")
    for form in options.formats:
        with tempfile.TemporaryDirectory() as folder:
            write_checkpoint(Path(folder), options.layers, form)
            stock, ours = in_a_process(folder, "0"), in_a_process(folder, "1")
        apart = (torch.tensor(stock["answer"]) - torch.tensor(ours["answer"])).abs().median()
        if not apart < (0.1 if form == "fp8" else 0.03):  # stock rounds the tokens to FP8 too
            sys.exit(f"{form}: log-probabilities are {apart:.3f} from stock's")
        for case, theirs in stock["times"].items():
            mine = ours["times"][case]
            print(f"{form:10}{case:22}{theirs:10.3f}{mine:10.3f}{theirs / mine:8.2f}")


if __name__ == "__main__":
    main()
