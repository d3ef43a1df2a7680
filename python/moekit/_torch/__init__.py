"""PyTorch tensors. Importing this defines `torch.ops.moekit`."""

from moekit._torch import operators, products
from moekit._torch.calls import run

__all__ = ["operators", "products", "run"]
