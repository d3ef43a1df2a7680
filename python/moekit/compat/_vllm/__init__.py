"""The plug-in that vLLM loads in each of its processes. It does nothing unless it is asked for."""

import importlib
import os

SWITCH = "VLLM_USE_MOEKIT"


def register() -> None:
    setting = os.environ.get(SWITCH, "")
    if setting not in ("", "0", "1"):
        raise ValueError(f"{SWITCH}: expected 0 or 1, got {setting!r}")
    if setting:
        # vLLM keys its cache of compiled graphs by the variables that it knows.
        importlib.import_module("vllm.envs").environment_variables[SWITCH] = lambda: setting
    if setting == "1":
        importlib.import_module("moekit.compat._vllm.hooks")
