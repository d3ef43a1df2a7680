"""`moekit bench --vllm`: the whole engine, stock and with moekit, on Qwen3-30B-A3B's shapes.

The weights are random. Layers take turns with two sets of experts, which is still far more than a
GPU's cache holds, so the whole depth needs under 10 GB. With few layers, a decoding step would take
the time of vLLM's Python whatever the kernels. Each engine has a process of its own.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers as hf

import moekit
from moekit._cli.bench import timing
from moekit._cli.bench.gpu_peers import VLLM_OFFLINE

SWITCH = "VLLM_USE_MOEKIT"
VOCABULARY, CONTEXT, EXPERT_SETS, STEPS = 151936, 32, 2, 64
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def write_config(folder: str, layers: int, quantization: dict[str, Any] | None) -> None:
    config = hf.AutoConfig.for_model(
        "qwen3_moe",
        architectures=["Qwen3MoeForCausalLM"],
        num_hidden_layers=layers,
        head_dim=128,
        norm_topk_prob=True,
        dtype="bfloat16",
    )
    if quantization:
        config.quantization_config = quantization
    config.save_pretrained(folder)


def checkpoint(config: Any, expert_sets: int) -> Iterator[tuple[str, torch.Tensor]]:
    """vLLM's own dummy weights are so small that every token would go to the same experts."""
    hidden, width = config.hidden_size, config.moe_intermediate_size
    queries, keys = 128 * config.num_attention_heads, 128 * config.num_key_value_heads
    shapes: dict[str, tuple[int, ...]]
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
    method = getattr(config, "quantization_config", {}).get("quant_method")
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
        for name, shape in (shapes | experts if layer < expert_sets else shapes).items():
            path = f"model.layers.{layer}.{name}.weight"
            values = draw(shape, deviations.get(name.rpartition(".")[2], 0.02))
            if name.endswith("proj") and method == "fp8":
                values, scales = moekit.quantize(values, block_rows=128)
                yield path + "_scale_inv", scales
            yield path, values
    yield "model.norm.weight", draw((hidden,), 1)
    yield "lm_head.weight", draw((VOCABULARY, hidden), 0.02)


def engine_for(
    folder: str, fill: Callable[[Any, Any], None], longest: int, away: int = 0, **settings: Any
) -> Any:
    """`fill` gives the model its weights, and gets its config too. vLLM's own offloader then takes
    `away` bytes of experts. Its option would lose them, as Marlin's repacking renames them."""
    import vllm
    from vllm.model_executor.model_loader import DummyModelLoader, register_model_loader
    from vllm.model_executor.offloader.uva import UVAOffloader

    @register_model_loader("dummy")  # the plug-in leaves a loader that it does not know to vLLM
    class Loader(DummyModelLoader):  # type: ignore[misc]
        def load_weights(self, model: Any, model_config: Any) -> None:
            fill(model, model_config.hf_config)

        def load_model(self, *arguments: Any, **options: Any) -> Any:
            model = super().load_model(*arguments, **options)
            if away:
                UVAOffloader(away, {"experts"}).wrap_modules(iter(model.model.layers))
            return model

    usual = {"max_num_seqs": 32, "kv_cache_memory_bytes": 2**30, "enable_prefix_caching": False}
    usual |= {"max_model_len": longest + 1, "max_num_batched_tokens": max(longest, 32 * CONTEXT)}
    return vllm.LLM(folder, load_format="dummy", skip_tokenizer_init=True, **usual | settings)


def start(folder: str, prefill: int, settings: str) -> Any:
    def fill(model: Any, config: Any) -> None:
        sharing.remove()
        model.load_weights(checkpoint(config, EXPERT_SETS))

    made: dict[str, list[torch.Tensor]] = {}

    def share(module: Any, name: str, parameter: torch.Tensor) -> None:
        if name.startswith(("w13_", "w2_")):
            if len(earlier := made.setdefault(name, [])) >= EXPERT_SETS:
                parameter.data = earlier[-EXPERT_SETS]
            earlier.append(parameter.data)

    sharing = torch.nn.modules.module.register_module_parameter_registration_hook(share)
    return engine_for(folder, fill, max(prefill, CONTEXT + STEPS), **json.loads(settings))


def score(engine: Any, prompt: list[int]) -> list[float]:
    """The log-probabilities of its tokens."""
    import vllm

    asking = vllm.SamplingParams(max_tokens=1, prompt_logprobs=0, detokenize=False)
    (answer,) = engine.generate({"prompt_token_ids": prompt}, asking, use_tqdm=False)
    return [next(iter(each.values())).logprob for each in answer.prompt_logprobs[1:]]


def distance(one: dict[str, Any], other: dict[str, Any]) -> float:
    return (torch.tensor(one["answer"]) - torch.tensor(other["answer"])).abs().median().item()


def measure(engine: Any, prefill: int) -> dict[str, Any]:
    """Each step's name, tokens and seconds, and the log-probabilities of a prompt's tokens."""
    import vllm

    ids = torch.randint(VOCABULARY, (32, max(prefill, CONTEXT)), generator=torch.manual_seed(0))

    def generate(batch: int, length: int, count: int) -> Any:
        prompts = [{"prompt_token_ids": row} for row in ids[:batch, :length].tolist()]
        greedy = vllm.SamplingParams(temperature=0, max_tokens=count, ignore_eos=True)
        return engine.generate(prompts, greedy, use_tqdm=False)

    def seconds(*case: int) -> float:
        return timing.whole_runs(DEVICE, {"": partial(generate, *case)})[""]

    steps = [
        ("decode", batch, (seconds(batch, CONTEXT, 1 + STEPS) - seconds(batch, CONTEXT, 1)) / STEPS)
        for batch in (1, 32)
    ]
    steps.append(("prefill", prefill, seconds(1, prefill, 1)))
    return {"steps": steps, "answer": score(engine, ids[0, :CONTEXT].tolist())}


def in_a_process(module: str, variables: dict[str, str], folder: str, *arguments: str) -> Any:
    run = subprocess.run(
        [sys.executable, "-m", module, folder, *arguments],
        env=os.environ | VLLM_OFFLINE | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"} | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    took_over = "moekit runs" in run.stdout and "moekit leaves" not in run.stdout
    if run.returncode or took_over != (variables[SWITCH] == "1"):
        print(run.stdout[-6000:], file=sys.stderr)
        raise RuntimeError(f"the engine did not run as {variables} asks")
    return json.loads(Path(folder, "result").read_text())


def results(options: Namespace) -> Iterator[dict[str, Any]]:
    prefill, layers = max(options.tokens or [4096]), options.layers or 48
    for form in options.weights:
        with tempfile.TemporaryDirectory() as folder:
            floats = ["lm_head", *(f"model.layers.{layer}.mlp.gate" for layer in range(layers))]
            fp8 = FP8 | {"modules_to_not_convert": floats}
            write_config(folder, layers, fp8 if form == "fp8" else None)
            stock, ours = (
                in_a_process(__name__, {SWITCH: switch}, folder, str(prefill), options.vllm)
                for switch in "01"
            )
        apart = distance(stock, ours)
        # Rounding to bfloat16 leaves up to 0.015, and FP8 tokens add to it. Wrong experts give 0.1.
        if not apart < (0.05 if form == "fp8" else 0.03):
            raise RuntimeError(f"{form}: log-probabilities are {apart:.3f} from stock's")
        for (name, tokens, theirs), (*_, mine) in zip(stock["steps"], ours["steps"], strict=True):
            times = {"moekit": 1e6 * mine, "vLLM": 1e6 * theirs}
            yield {
                "operation": name,
                "preset": f"qwen3 {form}",
                "tokens": tokens,
                "microseconds": times,
            }


if __name__ == "__main__":
    _, _folder, _prefill, _settings = sys.argv
    _result = measure(start(_folder, int(_prefill), _settings), int(_prefill))
    Path(_folder, "result").write_text(json.dumps(_result))
