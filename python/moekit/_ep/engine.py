"""What an engine does for the C protocol, and the two that need no PyTorch."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import struct
import time
import uuid
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

Late: TypeAlias = tuple[int, str] | None
"""A rank that was waited for in vain (-1 if it is not known), and what happened."""

_LONGEST_MESSAGE = 1 << 30  # MPI counts bytes in an int
STRANDED: list[Any] = []
"""Messages that never finished, with the windows that they may still be written to."""


class Message(NamedTuple):
    peer: int
    sends: bool
    where: slice  # in the window


def _address(memory: Any) -> int:
    if isinstance(memory, mmap.mmap):
        return ctypes.addressof(ctypes.c_char.from_buffer(memory))
    return int(memory.data_ptr())


class Engine:
    """The window is an `mmap` on the CPU, and a PyTorch tensor of bytes on a GPU."""

    windows_name, messages_name = "shared memory", ""

    def __init__(self, rank: int, ranks: int, gpu: int | None, window_ranks: int) -> None:
        self.rank, self.ranks, self.gpu = rank, ranks, gpu
        run = window_ranks if window_ranks > 0 else ranks
        self.may_share = [peer // run == rank // run for peer in range(ranks)]
        self.windows: list[Any] = []
        self.addresses: list[int] = []

    @property
    def window(self) -> Any:
        return self.windows[self.rank]

    @property
    def name(self) -> str:
        mapped = sum(map(bool, self.addresses))
        if mapped == self.ranks:
            return self.windows_name
        return self.messages_name if mapped == 1 else f"{self.windows_name} + {self.messages_name}"

    def gather(self, value: Any) -> list[Any]:
        raise NotImplementedError

    def start(self, messages: list[Message]) -> None:
        raise NotImplementedError

    def finish(self, seconds: float) -> Late:
        raise NotImplementedError

    def close(self) -> None:
        self.windows = []

    def open(self, size: int) -> list[Any]:
        """Each rank's window, or None. Ranks of one machine open each other's memory files, which
        have no name to leave behind and do not count against /dev/shm."""
        label = f"moekit-{uuid.uuid4()}"
        with open(os.memfd_create(label), "r+b") as file:
            file.truncate(size)
            offers = self.gather((f"/proc/{os.getpid()}/fd/{file.fileno()}", label))
            windows: list[Any] = [None] * self.ranks
            for peer, (path, expected) in enumerate(offers):
                # On another machine the path is missing, or is some other file.
                with contextlib.suppress(OSError):
                    if self.may_share[peer] and expected in os.readlink(path):
                        with open(path, "r+b") as theirs:
                            windows[peer] = mmap.mmap(theirs.fileno(), size)
            mapped = self.gather([window is not None for window in windows])
        return [window if mapped[peer][self.rank] else None for peer, window in enumerate(windows)]

    # The extension calls these three, and `finish`.

    def gather_bytes(self, mine: bytes) -> bytes:
        return b"".join(self.gather(mine))

    def open_packed(self, size: int) -> bytes:
        self.windows = self.open(size)
        self.addresses = [0 if window is None else _address(window) for window in self.windows]
        return struct.pack(f"{self.ranks}P", *self.addresses)

    def start_packed(self, transfers: bytes) -> None:
        base, messages = self.addresses[self.rank], []
        for peer, send, send_bytes, receive, receive_bytes in struct.iter_unpack(
            "qPNPN", transfers
        ):
            for sends, start, size in (
                (False, receive - base, receive_bytes),
                (True, send - base, send_bytes),
            ):
                for piece in range(start, start + size, _LONGEST_MESSAGE):
                    end = min(piece + _LONGEST_MESSAGE, start + size)
                    messages.append(Message(peer, sends, slice(piece, end)))
        self.start(messages)


class LocalEngine(Engine):
    """One of the ranks in this process, which are created in turn from the same options."""

    windows_name = "threads"

    def __init__(self, rank: int, gpus: Sequence[int | None], shared: list[Any]) -> None:
        super().__init__(rank, len(gpus), gpus[rank], 0)
        self.gpus, self.shared = gpus, shared

    def gather(self, value: Any) -> list[Any]:
        return [value] * self.ranks

    def open(self, size: int) -> list[Any]:
        if not self.shared and self.gpu is None:
            self.shared += [mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE) for _ in self.gpus]
        elif not self.shared:
            from moekit._ep.gpu_windows import windows_on_gpus

            self.shared += windows_on_gpus(self.gpus, size)
        windows, self.shared = self.shared, []
        return windows


class MpiEngine(Engine):
    messages_name = "mpi"

    def __init__(self, communicator: Any, window_ranks: int) -> None:
        self.communicator = communicator.Dup()
        super().__init__(communicator.Get_rank(), communicator.Get_size(), None, window_ranks)
        self.requests: list[tuple[int, Any]] = []

    def gather(self, value: Any) -> list[Any]:
        return list(self.communicator.allgather(value))

    def start(self, messages: list[Message]) -> None:
        window, post = memoryview(self.window), (self.communicator.Irecv, self.communicator.Isend)
        self.requests = [(m.peer, post[m.sends](window[m.where], m.peer)) for m in messages]

    def finish(self, seconds: float) -> Late:
        deadline = time.monotonic() + seconds
        for peer, request in self.requests:
            reason = None
            try:
                while not reason and not request.Test():
                    reason = "no answer" if time.monotonic() > deadline else None
            except RuntimeError as error:
                reason = str(error)
            if reason:
                STRANDED.append((self.window, self.requests))
                return peer, reason
        self.requests = []
        return None

    def close(self) -> None:
        from mpi4py import MPI

        super().close()
        if not self.requests and not MPI.Is_finalized():
            self.communicator.Free()
