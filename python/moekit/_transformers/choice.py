"""Whether moekit's own matrix products beat PyTorch's for a call."""

from __future__ import annotations

from torch import Tensor

from moekit._core import native

# Asked once, since torch.compile cannot trace into the extension.
_LEADING_ROWS = {
    (size, quantized): native.cpu_leading_rows(8 * size, quantized)
    for size in (2, 4)
    for quantized in (False, True)
}


def own_products_win(x: Tensor, slots: int, down: Tensor) -> bool:
    """`down` is the experts' second matrices, or their codes."""
    if not x.is_cpu:
        return x.is_cuda
    rows = _LEADING_ROWS.get((x.element_size(), down.element_size() == 1), 0)
    # A comparison with a traced size would add a guard, so it is made only where it matters.
    return rows > 0 and (rows == 2**31 - 1 or slots <= rows * down.shape[0])
