"""What an engine does for the C protocol, and the two that need no PyTorch."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import struct
import time
import uuid
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from moekit._ep.meeting import Meeting, MpiMeeting

Late: TypeAlias = tuple[int, str] | None
"""A rank that was waited for in vain (-1 if it is not known), and what happened."""

_LONGEST_MESSAGE = 1 << 30  # MPI counts bytes in an int
_PATIENCE = 0.2  # seconds between asking whether a silent peer has left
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


def _target_of(link: str) -> str:
    """On another machine the link is missing, or is to some other file."""
    try:
        return os.readlink(link)
    except OSError:
        return ""


class Engine:
    """The window is an `mmap` on the CPU, and a PyTorch tensor of bytes on a GPU."""

    windows_name, messages_name = "shared memory", ""

    def __init__(self, meeting: Meeting, gpu: int | None, window_ranks: int) -> None:
        self.meeting, self.gather = meeting, meeting.gather
        self.rank, self.ranks, self.gpu = meeting.rank, meeting.ranks, gpu
        run = window_ranks if window_ranks > 0 else self.ranks
        self.may_share = [peer // run == self.rank // run for peer in range(self.ranks)]
        self.is_closing = False
        self.raised: BaseException | None = None  # by a method that the extension called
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

    def start(self, messages: list[Message]) -> None:
        raise NotImplementedError

    def finish(self, seconds: float) -> Late:
        raise NotImplementedError

    def poll(self) -> None:
        """Runs during every long wait. Just by being Python, it lets signal handlers run."""
        if self.is_closing:
            raise ValueError("the group was closed during this call")

    def wait_for(
        self, peer: Callable[[], int], is_done: Callable[[], object], deadline: float
    ) -> Late:
        """`peer` gives the rank that is being waited for at the moment."""
        asked = time.monotonic()
        while not is_done():
            self.poll()
            now, awaited = time.monotonic(), peer()
            if now > deadline:
                return awaited, "no answer"
            if now > asked + _PATIENCE:
                asked = now
                if self.meeting.has_left(awaited):
                    return awaited, "it has left the group"
        return None

    def close(self) -> None:
        self.windows = []
        self.meeting.close()

    def open(self, size: int) -> list[Any]:
        """Each rank's window, or None. Ranks of one machine open each other's memory files, which
        have no name to leave behind and do not count against /dev/shm."""
        label = f"moekit-{uuid.uuid4()}"
        # A rank that fails says so before it closes its file, which others may be about to open.
        with open(os.memfd_create(label), "r+b") as file, self.meeting.all_or_none():
            file.truncate(size)
            offers = self.gather((f"/proc/{os.getpid()}/fd/{file.fileno()}", label))
            windows: list[Any] = [None] * self.ranks
            for peer, (path, expected) in enumerate(offers):
                if self.may_share[peer] and expected in _target_of(path):
                    with contextlib.suppress(PermissionError), open(path, "r+b") as theirs:
                        windows[peer] = mmap.mmap(theirs.fileno(), size)
            mapped = self.gather([window is not None for window in windows])
        return [window if mapped[peer][self.rank] else None for peer, window in enumerate(windows)]

    # The extension calls these three, `finish` and `poll`.

    def gather_bytes(self, mine: bytes) -> bytes:
        if self.raised is not None:  # in `open`, where the others may still be
            with self.meeting.all_or_none():
                raise self.raised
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
        super().__init__(Meeting(rank, len(gpus), 0), gpus[rank], 0)
        self.gpus, self.shared = gpus, shared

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

    def __init__(self, meeting: MpiMeeting, window_ranks: int) -> None:
        super().__init__(meeting, None, window_ranks)
        self.communicator = meeting.communicator
        self.requests: list[tuple[int, Any]] = []

    def poll(self) -> None:
        super().poll()
        self.communicator.Iprobe()  # the other rank may be waiting for the program's own messages

    def start(self, messages: list[Message]) -> None:
        window, post = memoryview(self.window), (self.communicator.Irecv, self.communicator.Isend)
        for m in messages:
            self.requests.append((m.peer, post[m.sends](window[m.where], m.peer, 0)))

    def finish(self, seconds: float) -> Late:
        deadline = time.monotonic() + seconds
        for peer, request in self.requests:
            try:
                if late := self.wait_for(lambda: peer, request.Test, deadline):  # noqa: B023
                    return late
            except RuntimeError as error:
                return peer, str(error)
        self.requests = []
        return None

    def close(self) -> None:
        if self.requests:
            STRANDED.append((self.window, self.requests, self.meeting))
        super().close()
