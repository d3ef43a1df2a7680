"""Questions about sizes while PyTorch traces. Importing this loads the compiler."""

from __future__ import annotations

import torch
from torch.fx.experimental.symbolic_shapes import guard_or_false, statically_known_true


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_exporting() -> bool:
    return torch.compiler.is_exporting()  # traced, it is always true in PyTorch 2.10


def holds(condition: bool) -> bool:
    """False for a size that is not known. An exported program must serve every size."""
    return (statically_known_true if _is_exporting() else guard_or_false)(condition)
