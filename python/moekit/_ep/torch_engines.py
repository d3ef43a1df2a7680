"""Engines over a torch.distributed process group."""

from __future__ import annotations

import atexit
import contextlib
import socket
import threading
import time
from datetime import timedelta
from functools import partial
from queue import SimpleQueue
from typing import Any

import torch
import torch.distributed as dist

from moekit._ep.engine import STRANDED, Engine, Late, Message
from moekit._ep.gpu_windows import allocate_window
from moekit._ep.meeting import StoreMeeting

_FIRST_TAG = 0x6D6B0000  # keeps our messages apart from the program's own


def _has_nccl(group: Any) -> bool:
    """`get_backend` says "undefined" of a group that was left to choose."""
    return "nccl" in dist.get_backend_config(group)


def default_gpu(group: Any) -> int | None:
    return torch.cuda.current_device() if _has_nccl(group) and torch.cuda.is_available() else None


class _GroupEngine(Engine):
    def __init__(
        self, group: Any, meeting: StoreMeeting, gpu: int | None, window_ranks: int
    ) -> None:
        super().__init__(meeting, gpu, window_ranks)
        self.group, self.tag = group, _FIRST_TAG + meeting.number
        self.works: list[Any] = []


class _Waiter(threading.Thread):
    """Gloo's messages cannot be polled, a wait for one is deaf to signals, and a wait that times
    out closes the process group's connections. So this thread waits, without a limit."""

    def __init__(self) -> None:
        super().__init__(name="moekit-gloo", daemon=True)
        self.jobs: SimpleQueue[list[Any] | None] = SimpleQueue()
        self.done = threading.Lock()  # released after each job
        self.done.acquire()
        self.peer = 0
        self.late: Late = None
        self.start()

    def run(self) -> None:
        while self._wait_for(self.jobs.get()):
            self.done.release()

    def _wait_for(self, works: list[Any] | None) -> bool:
        """It keeps no reference to them: freeing one here while Python exits would abort it."""
        for self.peer, work in works or ():
            try:
                if isinstance(work, RuntimeError):
                    raise work
                work.wait(timedelta(days=3650))
            except RuntimeError as error:
                self.late = self.late or (self.peer, str(error).rpartition("] ")[2])
        return works is not None

    def wake(self, group: Any) -> None:
        """Ends a wait by closing the connections. Waking while Python exits would abort it."""
        if self.is_alive():
            with contextlib.suppress(RuntimeError):
                never = group.recv([torch.empty(1)], self.peer, _FIRST_TAG - 1)
                never.wait(timedelta(milliseconds=1))
            self.join(1)


class GlooEngine(_GroupEngine):
    messages_name = "gloo"
    waiter: _Waiter | None = None

    def start(self, messages: list[Message]) -> None:
        window = torch.frombuffer(self.window, dtype=torch.uint8)
        for m in messages:
            post = self.group.send if m.sends else self.group.recv
            try:
                self.works.append((m.peer, post([window[m.where]], m.peer, self.tag)))
            except RuntimeError as error:  # the other peers must still get their messages
                self.works.append((m.peer, error))

    def finish(self, seconds: float) -> Late:
        waiter = self.waiter = self.waiter or _Waiter()
        waiter.peer, waiter.late = self.works[0][0], None
        waiter.jobs.put(self.works)
        is_done = partial(waiter.done.acquire, timeout=0.05)
        late: Late = (waiter.peer, "")
        try:
            late = self.wait_for(lambda: waiter.peer, is_done, time.monotonic() + seconds)
        finally:
            if late:
                waiter.jobs.put(None)
                atexit.register(waiter.wake, self.group)
        if late := waiter.late or late:
            return late
        self.works = []
        return None

    def close(self) -> None:
        if self.works:
            STRANDED.append((self.window, self.works))
        if self.waiter is not None:
            self.waiter.jobs.put(None)
        super().close()


class CudaEngine(_GroupEngine):
    windows_name, messages_name = "symmetric memory", "nccl"
    stranded = False
    mapping: Any = None

    def strand(self, peer: int, reason: object) -> Late:
        STRANDED.append((self.window, self.works))
        return peer, str(reason)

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
        from torch._C._distributed_c10d import _SymmetricMemory

        windows, reason = [], ""
        try:
            # `symmetric.empty` takes blocks from a pool. It never frees them, and a rank that still
            # holds an old window would be given another block than the other ranks are.
            mine = _SymmetricMemory.empty_strided_p2p(
                (size,), (1,), torch.uint8, torch.device(f"cuda:{self.gpu}")
            )
        except RuntimeError as error:
            reason = str(error) or "symmetric memory failed"
        reason = max(self.gather(reason))
        if reason:  # the rendezvous would wait for that rank
            return str(reason)
        try:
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
        if not _has_nccl(self.group):
            raise RuntimeError(f"these GPUs need an NCCL group: {windows}")
        self.windows = [
            allocate_window(self.gpu, size) if peer == self.rank else None
            for peer in range(self.ranks)
        ]
        self.watcher = torch.cuda.Stream(self.gpu)
        self.gather(None)  # all have their windows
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
                self.poll()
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
