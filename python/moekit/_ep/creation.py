"""From a process group or a communicator to one rank's end."""

from __future__ import annotations

import sys
from typing import Any

from moekit._ep.end import End
from moekit._ep.engine import Engine, LocalEngine, MpiEngine
from moekit._ep.meeting import MpiMeeting, StoreMeeting
from moekit._ep.options import Options


def gpu_of(device: Any) -> int | None:
    kind, _, index = (
        ("cuda", "", str(device)) if isinstance(device, int) else str(device).partition(":")
    )
    if kind not in ("cpu", "cuda"):
        raise ValueError(f"device: expected the CPU or a CUDA device, got {device!r}")
    if kind == "cpu" or index:
        return None if kind == "cpu" else int(index)
    import torch

    return torch.cuda.current_device()


def _meet(group: Any, timeout: Any) -> MpiMeeting | StoreMeeting:
    if not (isinstance(timeout, (int, float)) and timeout > 0):
        timeout = Options.timeout  # for telling the other ranks what is wrong with it
    if hasattr(group, "Dup"):
        return MpiMeeting(group, timeout)
    distributed = sys.modules.get("torch.distributed")
    if distributed is None or not isinstance(group, distributed.ProcessGroup):
        raise TypeError(
            f"group: expected a torch.distributed group, an mpi4py communicator or None, "
            f"got {type(group).__name__}"
        )
    return StoreMeeting(group, timeout)


def _engine_for(
    group: Any, meeting: MpiMeeting | StoreMeeting, device: Any, window_ranks: int
) -> Engine:
    gpu = None if device is None else gpu_of(device)
    if isinstance(meeting, MpiMeeting):
        if gpu is not None:
            raise ValueError("group: GPUs need a torch.distributed group, not an MPI communicator")
        return MpiEngine(meeting, window_ranks)
    from moekit._ep import torch_engines

    gpu = torch_engines.default_gpu(group) if device is None else gpu
    engine = torch_engines.GlooEngine if gpu is None else torch_engines.CudaEngine
    return engine(group, meeting, gpu, window_ranks)


def create_end(group: Any, device: Any, options: Options) -> End:
    if group is None:
        return End(LocalEngine(0, [None if device is None else gpu_of(device)], []), options)
    meeting = _meet(group, options.timeout)
    with meeting.all_or_none():
        return End(_engine_for(group, meeting, device, options.count("window_ranks")), options)


def _device_of(first: Any) -> int | str | None:
    """A GPU's index, "cpu", or None for what the call itself will refuse."""
    try:
        kind, index = (first[0] if isinstance(first, tuple) else first).__dlpack_device__()
    except Exception:
        return None
    return int(index) if kind == 2 else "cpu"


def end_for(first: Any, group: Any, end: End) -> End | None:
    """The end that suits a first call's first argument, or None if the ranks' do not agree."""
    device, gpu = _device_of(first), end.engine.gpu
    kinds, stays = zip(
        *end.engine.gather((type(device), device == ("cpu" if gpu is None else gpu))), strict=True
    )
    if device is None or len(set(kinds)) > 1:
        return None
    return end if all(stays) else create_end(group, device, end.options)
