"""vLLM loads the plug-in wherever moekit is installed, so by default it must be harmless."""

import os
import subprocess
import sys


def state():
    import logging
    import random
    import signal
    import warnings

    import torch
    import vllm.envs

    # Every name in vLLM's and PyTorch's modules and in their classes.
    spaces = {n: m for n, m in sys.modules.items() if n.split(".")[0] in ("vllm", "torch")}
    names = {(n, key): value for n, m in spaces.items() for key, value in vars(m).items()}
    classes = {at: kind for at, kind in names.items() if issubclass(type(kind), type)}
    names |= {(*at, key): v for at, kind in classes.items() for key, v in vars(kind).items()}
    return names, {
        "environment": dict(os.environ),
        "variables": list(vllm.envs.environment_variables),
        "libraries": {name.split(".")[0] for name in sys.modules} - {"moekit"},
        "threads": (
            torch.get_num_threads(),
            os.sched_getaffinity(0),
            os.listdir("/proc/self/task"),
        ),
        "cuda": torch.cuda.is_initialized(),
        "random": (random.getstate(), torch.get_rng_state().tolist()),
        "subnormals": (torch.tensor(1e-39) * 1).item(),
        "signals": [signal.getsignal(number) for number in signal.valid_signals()],
        "messages": (list(warnings.filters), list(logging.root.handlers), logging.root.level),
    }


def main():
    from importlib.metadata import entry_points

    import vllm.model_executor.layers.fused_moe  # noqa: F401

    (plug_in,) = entry_points(group="vllm.general_plugins", name="moekit")
    names, before = state()
    plug_in.load()()
    later_names, after = state()
    assert not [at for at, value in names.items() if later_names[at] is not value]
    for what, value in before.items():
        assert after[what] == value, what


def test_without_the_switch_nothing_changes():
    variables = {name: value for name, value in os.environ.items() if name != "VLLM_USE_MOEKIT"}
    subprocess.run([sys.executable, __file__], env=variables, check=True)


if __name__ == "__main__":
    main()
