"""Each framework's glue, loaded by its first use.

After that an attribute here is a plain look-up, which torch.compile can follow. An import statement
in the caller would cost every call 0.4 us. Nor may compiled code read sys.modules: PyTorch 2.11
goes through all of it, and fails if that imports anything.
"""

from typing import Any

STRUCTS: list[type] = []
"""The dataclasses of arrays that operations take and return."""


def __getattr__(name: str) -> Any:
    found: Any
    if name == "torch":
        import torch as found
    elif name == "run_on_torch":
        from moekit._torch import run as found
    elif name == "try_on_torch":
        from moekit._torch.calls import try_directly as found
    elif name == "torch_hosts":
        from moekit._torch import hosts as found
    elif name == "torch_gate":
        from moekit._torch import gate as found
    elif name == "run_on_jax":
        from moekit._jax import register_structs
        from moekit._jax import run as found

        register_structs(STRUCTS)
    else:
        raise AttributeError(name)
    globals()[name] = found
    return found
