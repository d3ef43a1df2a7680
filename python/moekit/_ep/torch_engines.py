"""Engines over a torch.distributed process group."""

from __future__ import annotations

import socket
import time
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from moekit._ep.engine import STRANDED, Engine, Late, Message
from moekit._ep.gpu_windows import allocate_window

_TAG = 0x6D6B  # keeps our messages apart from the program's own


def default_gpu(group: Any) -> int | None:
    return torch.cuda.current_device() if "nccl" in dist.get_backend(group) else None


class _GroupEngine(Engine):
    def __init__(self, group: Any, gpu: int | None, window_ranks: int) -> None:
        super().__init__(dist.get_rank(group), dist.get_world_size(group), gpu, window_ranks)
        self.group = group
        self.works: list[Any] = []

    def gather(self, value: Any) -> list[Any]:
        values: list[Any] = [None] * self.ranks
        dist.all_gather_object(values, value, self.group)
        return values

    def strand(self, peer: int, reason: object) -> Late:
        STRANDED.append((self.window, self.works))
        return peer, str(reason)


class GlooEngine(_GroupEngine):
    messages_name = "gloo"

    def start(self, messages: list[Message]) -> None:
        window = torch.frombuffer(self.window, dtype=torch.uint8)
        self.works = []
        for m in messages:
            post = self.group.send if m.sends else self.group.recv
            try:
                self.works.append((m.peer, post([window[m.where]], m.peer, _TAG)))
            except RuntimeError as error:  # the other peers must still get their messages
                self.works.append((m.peer, error))

    def finish(self, seconds: float) -> Late:
        deadline, late = time.monotonic() + seconds, None
        for peer, work in self.works:
            try:
                if isinstance(work, RuntimeError):
                    raise work
                work.wait(timedelta(seconds=max(deadline - time.monotonic(), 0.002)))
            except RuntimeError as error:
                late = late or self.strand(peer, str(error).rpartition("] ")[2])
        self.works = []
        return late


class CudaEngine(_GroupEngine):
    windows_name, messages_name = "symmetric memory", "nccl"
    stranded = False
    mapping: Any = None

    def gather(self, value: Any) -> list[Any]:
        with torch.cuda.device(self.gpu):
            return super().gather(value)

    def _all_can_map(self) -> bool:
        uuids = [
            str(torch.cuda.get_device_properties(i).uuid) for i in range(torch.cuda.device_count())
        ]
        assert self.gpu is not None
        places = self.gather((socket.gethostname(), uuids[self.gpu]))
        visible = {uuids.index(uuid) for _, uuid in places if uuid in uuids} - {self.gpu}
        can = len({host for host, _ in places}) == 1 and all(self.may_share)
        return all(
            self.gather(
                can and all(torch.cuda.can_device_access_peer(self.gpu, i) for i in visible)
            )
        )

    def _map_symmetric(self, size: int) -> list[Any] | str:
        """The windows, or why there are none."""
        import torch.distributed._symmetric_memory as symmetric

        windows, reason = [], ""
        try:
            mine = symmetric.empty(size, dtype=torch.uint8, device=torch.device(f"cuda:{self.gpu}"))
            self.mapping = symmetric.rendezvous(mine, self.group)
            windows = [
                mine if peer == self.rank else self.mapping.get_buffer(peer, (size,), torch.uint8)
                for peer in range(self.ranks)
            ]
        except RuntimeError as error:
            reason = str(error) or "symmetric memory failed"
        torch.cuda.synchronize(self.gpu)
        return max(self.gather(reason)) or windows

    def open(self, size: int) -> list[Any]:
        if self.ranks == 1:
            return [allocate_window(self.gpu, size)]
        windows = (
            self._map_symmetric(size)
            if self._all_can_map()
            else "they cannot map each other's memory"
        )
        if not isinstance(windows, str):
            return windows
        if "nccl" not in dist.get_backend(self.group):
            raise RuntimeError(f"these GPUs need an NCCL group: {windows}")
        self.windows = [
            allocate_window(self.gpu, size) if peer == self.rank else None
            for peer in range(self.ranks)
        ]
        self.watcher = torch.cuda.Stream(self.gpu)
        # Connects every pair now, as connecting has no deadline.
        peers = [peer for peer in range(self.ranks) if peer != self.rank]
        self.start(
            [
                Message(peer, sends, slice(i, i + 1))
                for peer in peers
                for sends, i in ((False, peer), (True, self.rank))
            ]
        )
        for work in self.works:
            work.wait()
        torch.cuda.synchronize(self.gpu)
        return self.windows

    def start(self, messages: list[Message]) -> None:
        self.works = dist.batch_isend_irecv(
            [
                dist.P2POp(
                    dist.isend if m.sends else dist.irecv,
                    self.window[m.where],
                    group=self.group,
                    group_peer=m.peer,
                )
                for m in messages
            ]
        )

    def finish(self, seconds: float) -> Late:
        deadline = time.monotonic() + seconds
        self.stranded = True
        try:
            # Only this side stream is tied to a rank that may never answer.
            with torch.cuda.stream(self.watcher):
                for work in self.works:
                    work.wait()
            while not self.watcher.query():
                if time.monotonic() > deadline:
                    return self.strand(-1, "no answer")
            for work in self.works:
                work.wait()  # raises if the messages ended in an abort
        except RuntimeError as error:
            return self.strand(-1, error)
        self.works, self.stranded = [], False
        return None

    def close(self) -> None:
        if self.stranded:  # or its kernel would wait for ever, and so would any wait for the GPU
            self.group.abort()
        super().close()
        self.mapping = None
