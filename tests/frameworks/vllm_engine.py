"""Greedy generation by a vLLM engine in a process of its own, which knows nothing of moekit."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

ON_GPU = torch.cuda.is_available()
# On a GPU, the default is compiled and under CUDA graphs.
SETTINGS = {
    "max_model_len": 128,
    "max_num_batched_tokens": 128,
    "max_num_seqs": 4,
    "kv_cache_memory_bytes": 2**27,
    "gpu_memory_utilization": 0.2,
    "enforce_eager": not ON_GPU,
    "compilation_config": {} if ON_GPU else {"custom_ops": ["none"]},
}


def environment(switch, settings):
    # An eager engine would still compile its sampler, which takes most of its start.
    compiles = {"TORCHDYNAMO_DISABLE": "1"} if settings["enforce_eager"] else {}
    return os.environ | compiles | {"VLLM_USE_MOEKIT": switch}


def generate(model, prompts, count, switch="1", variables=(), **changes):
    """For each prompt, each step's token and best log-probabilities by token; then the log."""
    with tempfile.NamedTemporaryFile("r") as results:
        settings = SETTINGS | changes
        job = json.dumps([str(model), prompts, count, settings, results.name])
        variables = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", **dict(variables)}
        run = subprocess.run(
            [sys.executable, __file__, job],
            env=environment(switch, settings) | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=1200,
        )
        assert run.returncode == 0, run.stdout[-6000:]
        steps = json.load(results)
    return [[(token, dict(best)) for token, best in each] for each in steps], run.stdout


def main(model, prompts, count, settings, results):
    import vllm
    from vllm.lora.request import LoRARequest

    adapter = LoRARequest("adapter", 1, f"{model}/adapter") if "enable_lora" in settings else None
    are_ids = not isinstance(prompts[0], str)
    engine = vllm.LLM(model, skip_tokenizer_init=are_ids, **settings)
    greedy = vllm.SamplingParams(
        temperature=0, max_tokens=count, ignore_eos=True, logprobs=20, detokenize=False
    )
    prompts = [{"prompt_token_ids": ids} for ids in prompts] if are_ids else prompts
    steps = [
        [
            (token, [(other, entry.logprob) for other, entry in best.items()])
            for token, best in zip(answer.token_ids, answer.logprobs, strict=True)
        ]
        for answer in (
            each.outputs[0] for each in engine.generate(prompts, greedy, lora_request=adapter)
        )
    ]
    Path(results).write_text(json.dumps(steps))


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
