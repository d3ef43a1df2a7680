"""The `moekit` command."""

from __future__ import annotations

import argparse
import importlib
import os
import sys
from collections.abc import Sequence
from pathlib import Path

import moekit
from moekit._cli.bench.shapes import OPERATIONS, PRESETS, WEIGHTS
from moekit._core.formats import QUANTIZABLE

# Each command's module, and the extra that installs what it imports.
_COMMANDS = {
    "check": ("moekit._cli.check", "models"),
    "bench": ("moekit._cli.bench.command", "bench"),
}


def _positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive integer, got {text}")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("moekit", description="Try moekit on this machine.")
    parser.add_argument("--version", action="version", version=f"moekit {moekit.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    floats = ["float32", "float16", "bfloat16"]

    check = commands.add_parser("check", help="generate with and without moekit, and compare")
    check.add_argument("model", help="a Hugging Face name, a folder or a GGUF file")
    check.add_argument("--tokenizer", help="its name or folder; default: the model's")
    check.add_argument("--prompt", default="The three largest planets of the solar system are")
    check.add_argument("--tokens", type=_positive, default=32, help="how many to generate")
    check.add_argument("--dtype", choices=floats, help="default: the checkpoint's")
    check.add_argument(
        "--quantize", choices=QUANTIZABLE, help="pack the experts, and show the loss"
    )
    check.add_argument(
        "--expert-memory",
        metavar="SIZE",
        help="cache this much of the experts, such as 12GiB; default: only if they do not fit",
    )
    check.add_argument("--plot", type=Path, metavar="FILE", help="draw the experts' load there")

    bench = commands.add_parser("bench", help="check moekit's answers and time it beside its peers")
    bench.add_argument(
        "operations",
        nargs="*",
        metavar="OPERATION",
        help=f"default: all of {', '.join(OPERATIONS)}; or else cache or lora, alone",
    )
    bench.add_argument(
        "--preset", nargs="+", choices=PRESETS, default=["qwen3"], help="default: qwen3"
    )
    for name in ("experts", "top-k", "hidden", "expert-width"):
        bench.add_argument(f"--{name}", type=_positive, help="in place of the preset's")
    bench.add_argument(
        "--tokens",
        nargs="+",
        type=_positive,
        help="default: 1 128 4096 on a GPU, 1 128 2048 on a CPU",
    )
    bench.add_argument(
        "--weights",
        nargs="+",
        choices=WEIGHTS,
        default=["bfloat16"],
        help="those of expert_ffn, --model or --vllm",
    )
    bench.add_argument(
        "--ggml", type=Path, metavar="FILE", help="libggml.so, as a peer for mxfp4 and int4"
    )
    bench.add_argument("--backward", action="store_true", help="time both passes of expert_ffn")
    bench.add_argument("--eager", action="store_true", help="on a GPU, include Python's time")
    instead = bench.add_mutually_exclusive_group()
    instead.add_argument(
        "--ranks", type=_positive, help="time a group's dispatch (with combine) and expert_ffn"
    )
    instead.add_argument(
        "--vllm",
        nargs="?",
        const="{}",
        metavar="JSON",
        help="time vLLM's engine on Qwen3-30B-A3B's shapes, with any more arguments of vllm.LLM",
    )
    instead.add_argument(
        "--model",
        help="time a whole model instead: a Hugging Face name, a folder, or a model type such as "
        "qwen3_moe, which gets random weights",
    )
    bench.add_argument("--layers", type=_positive, help="of --model, --vllm or cache")
    bench.add_argument(
        "--cached", type=float, default=0.25, metavar="SHARE", help="of cache's experts"
    )
    bench.add_argument(
        "--routes", type=Path, metavar="FILE", help="for cache: an .npz of ids [step, layer, k]"
    )
    bench.add_argument("--rank", type=_positive, default=16, help="of lora's adapters")
    bench.add_argument("--logits", choices=floats, default="float32", help="their dtype")
    bench.add_argument("--skew", action="store_true", help="send all tokens to the same experts")
    bench.add_argument("--threads", type=_positive, help="CPU threads, for every contender")
    bench.add_argument("--no-compile", action="store_true", help="leave out torch.compile")
    bench.add_argument("--json", type=Path, metavar="FILE", help="write the results there")
    bench.add_argument("--chart", type=Path, metavar="FILE", help="draw them as PNG, SVG or PDF")

    for command in (check, bench):
        command.add_argument(
            "--device", choices=["cpu", "cuda"], help="default: cuda if there is one"
        )
    return parser


def _check_outputs(options: argparse.Namespace) -> None:
    for flag in "plot", "chart", "json":
        if (path := getattr(options, flag, None)) is None:
            continue
        if flag != "json" and path.suffix not in (".png", ".svg", ".pdf"):
            raise ValueError(f"--{flag}: expected a name ending in .png, .svg or .pdf, got {path}")
        if path.exists():
            raise FileExistsError(f"{path} exists; remove it or choose another name")
        if not path.parent.is_dir():
            raise FileNotFoundError(f"{path}: there is no folder {path.parent}")


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    module, extra = _COMMANDS[options.command]
    extra = "models" if options.model else extra
    extra = "lora" if getattr(options, "operations", None) == ["lora"] else extra
    try:
        _check_outputs(options)
        if getattr(
            options, "ranks", None
        ):  # so that ranks on one GPU do not queue behind each other
            os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")
        import torch

        if options.device == "cuda" and not torch.cuda.is_available():
            raise ValueError("--device cuda: PyTorch finds no GPU")
        options.device = options.device or ("cuda" if torch.cuda.is_available() else "cpu")
        return int(importlib.import_module(module).main(options))
    except ModuleNotFoundError as error:
        message = f"{error}; install moekit with its extra: pip install '.[{extra}]'"
    except (OSError, RuntimeError, TypeError, ValueError) as error:
        message = str(error).strip().partition("\n")[0]
    except Exception as error:  # a traceback would exit with 1, which means that results differ
        message = f"{type(error).__name__}: {error}".partition("\n")[0]
    print(f"moekit {options.command}: {message}", file=sys.stderr)
    return 2
