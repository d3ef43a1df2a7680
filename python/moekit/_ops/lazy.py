"""Each framework's glue, loaded by its first use.

After that an attribute here is a plain look-up, which torch.compile can follow. An import statement
in the caller would cost every call 0.4 us.
"""

from typing import Any

STRUCTS: list[type] = []
"""The dataclasses of arrays that operations return."""


def __getattr__(name: str) -> Any:
    if name == "run_on_torch":
        from moekit._torch import run
    elif name == "run_on_jax":
        from moekit._jax import register_structs, run

        register_structs(STRUCTS)
    else:
        raise AttributeError(name)
    globals()[name] = run
    return run
