"""Windows in PyTorch's GPU memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch


def allocate_window(gpu: int | None, size: int) -> torch.Tensor:
    window = torch.empty(size, dtype=torch.uint8, device=f"cuda:{gpu}")
    torch.cuda.synchronize(gpu)  # the memory's last user may still be running
    return window


def windows_on_gpus(gpus: Sequence[Any], size: int) -> list[torch.Tensor]:
    windows = [allocate_window(gpu, size) for gpu in gpus]
    firsts = dict(zip(gpus, windows, strict=True))
    for gpu, window in firsts.items():
        for other in firsts.keys() - {gpu}:
            if not torch.cuda.can_device_access_peer(gpu, other):
                raise RuntimeError(f"cuda:{gpu} cannot map the memory of cuda:{other}")
            window[:1].copy_(firsts[other][:1])  # PyTorch enables peer access on the first copy
    for gpu in firsts:
        torch.cuda.synchronize(gpu)
    return windows
