"""Times the whole vLLM engine, stock and with moekit, on Qwen3-30B-A3B's shapes.

The weights are random. Layers take turns with two sets of experts, which is still far more than a
GPU's cache holds, so the whole depth needs under 10 GB. With few layers, a decoding step would take
the time of vLLM's Python whatever the kernels. Each engine has a process of its own.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers as hf

import moekit
from moekit._cli.bench.gpu_peers import VLLM_OFFLINE

os.environ.update(VLLM_OFFLINE, VLLM_ENABLE_V1_MULTIPROCESSING="0")

VOCABULARY, CONTEXT, EXPERT_SETS = 151936, 32, 2
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def write_config(folder: str, layers: int, form: str) -> None:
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


def checkpoint(config: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """vLLM's own dummy weights are so small that every token would go to the same experts."""
    hidden, width = config.hidden_size, config.moe_intermediate_size
    queries, keys = 128 * config.num_attention_heads, 128 * config.num_key_value_heads
    shapes = {"q_proj": (queries, hidden), "k_proj": (keys, hidden), "v_proj": (keys, hidden)}
    shapes |= {"o_proj": (hidden, queries), "q_norm": (128,), "k_norm": (128,)}
    shapes = {f"self_attn.{name}": shape for name, shape in shapes.items()}
    shapes |= {"input_layernorm": (hidden,), "post_attention_layernorm": (hidden,)}
    shapes["mlp.gate"] = config.num_experts, hidden
    experts = {
        f"mlp.experts.{expert}.{name}": (hidden, width) if name == "down_proj" else (width, hidden)
        for expert in range(config.num_experts)
        for name in ("gate_proj", "up_proj", "down_proj")
    }
    generator = torch.Generator(DEVICE).manual_seed(0)

    def draw(shape: tuple[int, ...], deviation: float) -> torch.Tensor:
        values = torch.ones(shape, dtype=torch.bfloat16, device=DEVICE)
        return values.normal_(0, deviation, generator=generator) if shape[1:] else values

    # Embeddings of unit size outweigh what attention adds, so routes follow the token and spread.
    yield "model.embed_tokens.weight", draw((VOCABULARY, hidden), 1)
    # The experts add little too, or a route that rounding flips would flip more in later layers.
    depth = config.num_hidden_layers
    deviations = {"o_proj": 0.1 / depth, "down_proj": 0.02 * (2 / depth) ** 0.5}
    for layer in range(depth):
        for name, shape in (shapes | experts if layer < EXPERT_SETS else shapes).items():
            path = f"model.layers.{layer}.{name}.weight"
            values = draw(shape, deviations.get(name.rpartition(".")[2], 0.02))
            if name.endswith("proj") and getattr(config, "quantization_config", None):
                values, scales = moekit.quantize(values, block_rows=128)
                yield path + "_scale_inv", scales
            yield path, values
    yield "model.norm.weight", draw((hidden,), 1)
    yield "lm_head.weight", draw((VOCABULARY, hidden), 0.02)


def start(folder: str, options: argparse.Namespace) -> Any:
    import vllm
    from vllm.model_executor.model_loader import DummyModelLoader, register_model_loader

    @register_model_loader("random")
    class Loader(DummyModelLoader):
        def load_weights(self, model: Any, model_config: Any) -> None:
            sharing.remove()
            model.load_weights(checkpoint(model_config.hf_config))

    made: dict[str, list[torch.Tensor]] = {}

    def share(module: Any, name: str, parameter: torch.Tensor) -> None:
        if name.startswith(("w13_", "w2_")):
            if len(earlier := made.setdefault(name, [])) >= EXPERT_SETS:
                parameter.data = earlier[-EXPERT_SETS]
            earlier.append(parameter.data)

    sharing = torch.nn.modules.module.register_module_parameter_registration_hook(share)
    return vllm.LLM(
        folder,
        load_format="random",
        skip_tokenizer_init=True,
        enable_prefix_caching=False,
        max_model_len=max(options.prefill, CONTEXT + options.steps) + 1,
        max_num_batched_tokens=max(options.prefill, 32 * CONTEXT),
        max_num_seqs=32,
        **{"kv_cache_memory_bytes": 2**30} | json.loads(options.engine),
    )


def kernels(profile: Any, steps: int) -> str:
    """The time and launches of each kernel in a step. Early launches overlap, and count twice."""
    rows = [
        (event.device_time_total / steps, event.count / steps, event.key[:100])
        for event in profile.key_averages()
        if event.device_type == torch.autograd.DeviceType.CUDA
    ]
    rows.append((sum(row[0] for row in rows), sum(row[1] for row in rows), "all"))
    return "\n".join("{:9.1f} us {:6.1f} x  {}".format(*row) for row in sorted(rows, reverse=True))


def measure(engine: Any, options: argparse.Namespace) -> dict[str, Any]:
    """Milliseconds for each case, and the log-probabilities of a prompt's tokens."""
    import vllm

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
    answer, profiles = [next(iter(each.values())).logprob for each in scored], {}
    for batch in (1, 32) if options.profile else ():
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            generate(batch, 1, 8)
        profiles[f"batch {batch}"] = kernels(profile, 8)
    return {"times": times, "answer": answer, "profiles": profiles}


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


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    forms = ["bfloat16", "fp8"]
    parser.add_argument("--formats", nargs="+", choices=forms, default=forms)
    parser.add_argument("--layers", type=int, default=48)
    parser.add_argument("--prefill", type=int, default=4096)
    parser.add_argument("--steps", type=int, default=64)
    parser.add_argument("--laps", type=int, default=3)
    parser.add_argument("--profile", action="store_true", help="list a decoding step's kernels")
    parser.add_argument("--engine", default="{}", help="more arguments of vllm.LLM, as JSON")
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    return parser.parse_args()


def main() -> None:
    options = parse()
    if options.measure:
        result = measure(start(options.measure, options), options)
        Path(options.measure, "result").write_text(json.dumps(result))
        return
    print(torch.cuda.get_device_name() if DEVICE == "cuda" else "CPU", end=", ")
    print(f"{options.layers} layers, milliseconds")
    print(f"{'':32}{'stock':>10}{'moekit':>10}{'lead':>8}")
    for form in options.formats:
        with tempfile.TemporaryDirectory() as folder:
            write_config(folder, options.layers, form)
            stock, ours = in_a_process(folder, "0"), in_a_process(folder, "1")
        apart = (torch.tensor(stock["answer"]) - torch.tensor(ours["answer"])).abs().median()
        # Rounding to bfloat16 leaves up to 0.015, and FP8 tokens add to it. Wrong experts give 0.1.
        if not apart < (0.05 if form == "fp8" else 0.03):
            sys.exit(f"{form}: log-probabilities are {apart:.3f} from stock's")
        for case, theirs in stock["times"].items():
            mine = ours["times"][case]
            print(f"{form:10}{case:22}{theirs:10.3f}{mine:10.3f}{theirs / mine:8.2f}")
        for case, theirs in stock["profiles"].items():
            print(f"stock, {case}:", theirs, f"moekit, {case}:", ours["profiles"][case], sep="\n")


if __name__ == "__main__":
    main()
