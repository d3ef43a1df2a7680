"""Failures on one rank, the last, and what they do to all. `make` is as in ep_cases.py."""

import contextlib
import os
import resource
import signal
import sys
import threading
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
from deadline import HUNG, short

import moekit

PACKAGE = str(Path(moekit.__file__).parent)
SIZES = {"num_experts": 8, "top_k": 1, "hidden": 4, "max_tokens": 8, "dtype": torch.float32}
IDS = torch.arange(8)[:, None]


class Injected(MemoryError):
    pass


class Injector:
    """Counts the calls of moekit's functions below `root`, and fails in number `point`."""

    def __init__(self, root, point=None, in_engines=False):
        self.root, self.point, self.in_engines, self.count = root, point, in_engines, 0

    def __call__(self, frame, event, argument):
        if event != "call" or not frame.f_code.co_filename.startswith(PACKAGE):
            return
        names, files = [], set()
        while frame is not None and frame.f_code.co_name != self.root:
            names.append(frame.f_code.co_name)
            files.add(Path(frame.f_code.co_filename).name)
            frame = frame.f_back
        # Those last two are how a failure is told.
        if frame is None or not names or names[-1] == "address" or "meeting.py" in files:
            return
        if names[0] == "<genexpr>" or (not self.in_engines and "engine" in " ".join(files)):
            return
        self.count += 1
        if self.count - 1 == self.point:
            raise Injected

    def __enter__(self):
        sys.setprofile(self)
        return self

    def __exit__(self, *exception):
        sys.setprofile(None)


def is_last(ep):
    return ep.rank == ep.ranks - 1


def check_in_step(ep, number):
    """Rows of another batch, or of none, would show."""
    rows, handle = ep.dispatch(torch.full((8, 4), float(number)), IDS)
    assert handle.offsets[-1] == len(ep.experts) * ep.ranks
    assert (rows[: handle.offsets[-1]] == number).all()
    assert (ep.combine(rows, handle) == number).all()


def a_failure_at_each_point_of_each_call(make):
    x, weights = torch.ones(8, 4, requires_grad=True), torch.ones(8, 1, requires_grad=True)
    with make(**SIZES) as ep:
        rows, handle = ep.dispatch(x, IDS)
        leaf = rows.detach().requires_grad_()
        unlinked = ep.restore(IDS, handle.sources)
        y = ep.combine(leaf, unlinked, weights)
        matrices = torch.ones(len(ep.experts), 4, 4)
        z = ep.expert_ffn(x, IDS, weights, matrices, matrices, "relu")
        calls = [
            lambda: ep.dispatch(x.T.contiguous().T, IDS),
            lambda: ep.dispatch(x, IDS, scale_format="ue8m0"),
            lambda: ep.combine(rows, handle, weights),
            lambda: ep.restore(IDS, handle.sources),
            lambda: ep.expert_ffn(x, IDS, weights, matrices, matrices, "relu"),
            lambda: torch.autograd.grad(z, x, torch.ones_like(z), retain_graph=True),
            lambda: ep.combine_backward(x, rows, handle, weights),
            lambda: torch.autograd.grad(rows, x, torch.ones_like(rows), retain_graph=True),
            lambda: torch.autograd.grad(y, leaf, torch.ones_like(y), retain_graph=True),
        ]
        for call in calls:
            call()
            with Injector("run_or_refuse") as counter:
                call()
            told = 0
            for point in range(counter.count):
                if is_last(ep):
                    with pytest.raises(Injected), Injector("run_or_refuse", point):
                        call()
                else:  # once its rows have moved, the call is over for the others
                    try:
                        call()
                    except ValueError as error:
                        assert f"rank {ep.ranks - 1} refused" in str(error)
                        told += 1
                check_in_step(ep, point)
            assert is_last(ep) or told > counter.count / 2


def wrong_arguments_on_one_rank(make):
    x = torch.ones(8, 4)
    mistakes = [{"ids": None}, {"scale_format": "e8m0"}, {"x": [1.0]}, {"scale_fromat": None}]
    with make(**SIZES) as ep:
        for number, mistake in enumerate(mistakes):
            words = next(iter(mistake)) if is_last(ep) else f"rank {ep.ranks - 1} refused"
            with pytest.raises((TypeError, ValueError), match=words):
                ep.dispatch(**{"x": x, "ids": IDS} | (mistake if is_last(ep) else {}))
            check_in_step(ep, number)

        rows, handle = ep.dispatch(x, IDS, borrow=True)
        if is_last(ep):  # as if its experts had failed
            ep.refuse()
        else:
            with pytest.raises(ValueError, match=f"rank {ep.ranks - 1} refused"):
                ep.combine(rows, handle)
        check_in_step(ep, 5)

        sources = ep.dispatch(x, IDS)[1].sources
        with pytest.raises(ValueError, match="no row is from" if is_last(ep) else "refused"):
            ep.restore(IDS, sources.fill_(-1) if is_last(ep) else sources)
        check_in_step(ep, 6)


IN_STEP = [a_failure_at_each_point_of_each_call, wrong_arguments_on_one_rank]


# The rest need processes. `barrier` is a collective of the group that `make` uses.


def a_failure_at_each_point_of_creation(make, barrier):
    with Injector("create_end", in_engines=True) as counter:
        ep = make(**SIZES)
    ep.close()
    for point in range(1, counter.count):  # the first is in finding a way to tell the others
        if is_last(ep):
            with pytest.raises(Injected), Injector("create_end", point, in_engines=True):
                make(**SIZES)
        else:
            with pytest.raises(RuntimeError, match=f"rank {ep.ranks - 1} could not .*Injected"):
                make(**SIZES)
    barrier()


def a_failure_while_others_open_its_window(make, barrier):
    """The last rank fails after the others have found its file, the last that they look for."""
    with make(**SIZES) as ep:
        check_in_step(ep, 0)
    read_link, found = os.readlink, []

    def read_slowly(path):
        found.append(read_link(path))
        if len(found) == ep.ranks:
            time.sleep(0.1 if is_last(ep) else 0.4)
            if is_last(ep):
                raise Injected
        return found[-1]

    words = None if is_last(ep) else f"rank {ep.ranks - 1} could not .*Injected"
    with (
        pytest.raises(Injected if is_last(ep) else RuntimeError, match=words),
        mock.patch("os.readlink", read_slowly),
    ):
        make(**SIZES)
    barrier()


@contextlib.contextmanager
def without_descriptors():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.ExitStack() as undo:
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
        undo.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
        with contextlib.suppress(OSError):
            while True:
                undo.callback(os.close, os.dup(1))
        yield


def a_rank_that_cannot_join(make, barrier):
    with make(**SIZES) as ep:
        check_in_step(ep, 0)
    with (
        pytest.raises((OSError, RuntimeError), match=f"open files|rank {ep.ranks - 1}"),
        without_descriptors() if is_last(ep) else contextlib.nullcontext(),
    ):
        make(**SIZES, timeout=short())
    barrier()
    if not is_last(ep):
        with pytest.raises(TimeoutError, match="to join the group"):
            make(**SIZES, timeout=0.3)
    barrier()
    with make(**SIZES) as ep:
        check_in_step(ep, 1)


def a_wait_that_is_cut_short(make, barrier):
    """The others come only afterwards, and must not wait out the deadline for a rank that left."""
    for how in "Ctrl-C", "close", "engine":
        with make(**SIZES, timeout=HUNG) as ep:
            check_in_step(ep, 0)
            if is_last(ep) and how == "engine":
                ep._end.engine.poll = lambda: 1 / 0
                with pytest.raises(ZeroDivisionError):
                    check_in_step(ep, 1)
            elif is_last(ep):
                cut_short(ep, how)
            barrier()
            if not is_last(ep):
                with pytest.raises(TimeoutError, match="has left the group"):
                    check_in_step(ep, 1)
            with pytest.raises((TimeoutError, RuntimeError, ValueError), match="closed"):
                check_in_step(ep, 2)
        barrier()


def cut_short(ep, how):
    second_calls = []

    def interfere():
        while not ep._end._lock.locked():
            time.sleep(0.01)
        time.sleep(0.1)
        with contextlib.suppress(RuntimeError):
            second_calls.append(ep.dispatch(torch.ones(8, 4), IDS))
        ep.close() if how == "close" else os.kill(os.getpid(), signal.SIGINT)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    other = threading.Thread(target=interfere)
    other.start()
    with pytest.raises(ValueError if how == "close" else KeyboardInterrupt):
        check_in_step(ep, 1)
    other.join()
    assert not second_calls


OF_PROCESSES = [
    a_failure_at_each_point_of_creation,
    a_failure_while_others_open_its_window,
    a_rank_that_cannot_join,
    a_wait_that_is_cut_short,
]


def mpi_makes_progress_during_a_wait(make, communicator):
    """The sum is too large to be sent at once, so the others need rank 0 to keep at it."""
    ones, sums = torch.ones(1 << 18).numpy(), torch.zeros(1 << 18).numpy()
    with make(**SIZES, timeout=HUNG) as ep:
        request = communicator.Iallreduce(ones, sums)
        if ep.rank:
            request.Wait()
        check_in_step(ep, 0)
        request.Wait()
    assert (sums == ep.ranks).all()
