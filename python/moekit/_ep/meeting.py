"""How ranks agree outside the protocol: while they create a group, and when one leaves it."""

from __future__ import annotations

import contextlib
import pickle
import time
from collections.abc import Callable, Iterator
from typing import Any


class Meeting:
    """One attempt to create a group. This one is for ranks that a single thread creates in turn."""

    def __init__(self, rank: int, ranks: int, timeout: float) -> None:
        self.rank, self.ranks, self.timeout = rank, ranks, timeout
        self.failure: BaseException | None = None

    def exchange(self, mine: Any) -> list[Any]:
        return [mine] * self.ranks

    def leave(self) -> None:
        """Says that this rank will send no more of the messages that others may be waiting for."""

    def has_left(self, peer: int) -> bool:
        return False

    def close(self) -> None:
        pass

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value, or an error on all ranks."""
        if self.failure is not None:
            raise RuntimeError(f"the group can only be closed, after this error: {self.failure!r}")
        try:
            answers = self.exchange((None, value))
            for rank, (kind, reason) in enumerate(answers):
                if kind is not None:
                    raise kind(f"rank {rank} could not create its end of the group: {reason}")
        except BaseException as error:
            self.failure = error
            raise
        return [value for _, value in answers]

    @contextlib.contextmanager
    def all_or_none(self) -> Iterator[None]:
        """An error in here takes the place of this rank's next `gather`."""
        try:
            yield
        except BaseException as error:
            if self.failure is None:
                self.failure = error
                kind = ValueError if isinstance(error, (ValueError, TypeError)) else RuntimeError
                with contextlib.suppress(Exception):
                    self.exchange((kind, f"{type(error).__name__}: {error}"))
            raise

    def wait_until(self, is_done: Callable[[], object]) -> bool:
        start = time.monotonic()
        while not is_done():
            waited = time.monotonic() - start
            if waited > self.timeout:
                return False
            time.sleep(min(waited / 8, 0.05))
        return True

    def too_late(self, who: str) -> TimeoutError:
        return TimeoutError(
            f"rank {self.rank} waited {self.timeout:g} s for {who} to join the group"
        )


class StoreMeeting(Meeting):
    """Through a process group's store. A collective that one rank misses would pair with the
    program's next one, and so spoil the process group."""

    _NEXT = "moekit/next"

    def __init__(self, group: Any, timeout: float) -> None:
        super().__init__(group.rank(), group.size(), timeout)
        self.store, self.step = group.get_group_store(), 0
        # The store counts the meetings, as a rank that misses one could not.
        self.number = int(self.store.compare_set(self._NEXT, "", "0"))

    def key(self, *parts: object) -> str:
        return "/".join(map(str, ("moekit", self.number, *parts)))

    def exchange(self, mine: Any) -> list[Any]:
        store, self.step = self.store, self.step + 1
        keys = [self.key(self.step, rank) for rank in range(self.ranks)]
        verdict, absent = self.key(self.step, "absent"), f"rank {self.rank}"
        try:
            store.set(keys[self.rank], pickle.dumps(mine))
            self.wait_until(lambda: store.check(keys) or store.check([verdict]))
            missing = [] if store.check(keys) else [not store.check([key]) for key in keys]
            absent = f"rank {missing.index(True)}" if any(missing) else "nobody"
        finally:  # the first verdict holds for all, even if the last rank arrives just then
            absent = store.compare_set(verdict, "", absent).decode()
            store.compare_set(self._NEXT, str(self.number), str(self.number + 1))
        if absent != "nobody":
            raise self.too_late(absent)
        return [pickle.loads(answer) for answer in store.multi_get(keys)]

    def leave(self) -> None:
        self.store.set(self.key("left", self.rank), "")

    def has_left(self, peer: int) -> bool:
        return bool(self.store.check([self.key("left", peer)]))


class MpiMeeting(Meeting):
    """On a duplicate of the communicator, which the engine then uses too, with tag 0."""

    _GATHER, _LEFT = 1, 2
    _UNFINISHED: dict[int, tuple[Any, Any]] = {}  # noqa: RUF012

    def __init__(self, communicator: Any, timeout: float) -> None:
        super().__init__(communicator.Get_rank(), communicator.Get_size(), timeout)
        self.peers = [peer for peer in range(self.ranks) if peer != self.rank]
        self.sends: list[Any] = []
        # MPI cannot cancel a duplication that a rank has missed, so the next meeting takes it up.
        key = communicator.py2f()
        if key not in self._UNFINISHED:
            self._UNFINISHED[key] = communicator.Idup()
        self.communicator, request = self._UNFINISHED[key]
        if not self.wait_until(request.Test):
            raise self.too_late("the other ranks")
        del self._UNFINISHED[key]

    def exchange(self, mine: Any) -> list[Any]:
        self.sends += [self.communicator.isend(mine, peer, self._GATHER) for peer in self.peers]
        answers = [mine] * self.ranks
        for peer in self.peers:
            if not self.wait_until(lambda: self.communicator.Iprobe(peer, self._GATHER)):  # noqa: B023
                raise self.too_late(f"rank {peer}")
            answers[peer] = self.communicator.recv(None, peer, self._GATHER)
        self.wait_until(lambda: all(request.Test() for request in self.sends))
        self.sends = [request for request in self.sends if request]
        return answers

    def leave(self) -> None:
        self.sends += [self.communicator.Isend(b"", peer, self._LEFT) for peer in self.peers]

    def has_left(self, peer: int) -> bool:
        return bool(self.communicator.Iprobe(peer, self._LEFT))

    def close(self) -> None:
        """After a failure, messages may be under way that a later communicator could be given."""
        from mpi4py import MPI

        if self.failure is None and not self.sends and self.communicator and not MPI.Is_finalized():
            self.communicator.Free()
