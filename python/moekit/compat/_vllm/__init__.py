"""The plug-in that vLLM loads in each of its processes. It does nothing unless it is asked for."""

import importlib
import os
from functools import partial

from moekit._ops.cache import count_bytes

SWITCH, MEMORY = "VLLM_USE_MOEKIT", "VLLM_MOEKIT_EXPERT_MEMORY"


def register() -> None:
    setting = os.environ.get(SWITCH, "")
    if setting not in ("", "0", "1"):
        raise ValueError(f"{SWITCH}: expected 0 or 1, got {setting!r}")
    if (memory := os.environ.get(MEMORY, "")) and setting == "0":
        raise ValueError(f"{MEMORY}: cannot be used with {SWITCH}=0")
    if memory:
        count_bytes(MEMORY, memory)  # before a long loading
    for name, value in (SWITCH, setting), (MEMORY, memory):
        if value:  # vLLM keys its cache of compiled graphs by the variables that it knows
            importlib.import_module("vllm.envs").environment_variables[name] = partial(str, value)
    if setting == "1" or memory:
        importlib.import_module("moekit.compat._vllm.hooks")
