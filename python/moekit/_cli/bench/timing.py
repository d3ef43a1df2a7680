"""Timing. Each contender has one call for each set of inputs, and rotates through them."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeAlias

import torch

Call: TypeAlias = Callable[[], Any]
Contenders: TypeAlias = dict[str, list[Call]]

_ROTATION_BYTES = 256 << 20
_MOST_SETS = 32
_SAMPLES = 9
_RUNS = 3
ROUNDS = 10


def input_sets(bytes_a_call: int) -> int:
    """Enough to defeat the caches, except at small sizes, which stay cached in a model too."""
    return max(2, min(_MOST_SETS, -(-_ROTATION_BYTES // bytes_a_call)))


def _on_gpu(contenders: Contenders) -> dict[str, float]:
    """Device time, from replays of CUDA graphs, so that Python's time is left out. Contenders take
    turns, as a card slows down when it reaches its power limit."""
    stream, pool, graphs = torch.cuda.Stream(), torch.cuda.graph_pool_handle(), {}
    for name, calls in contenders.items():
        count, graph = max(len(calls), 8), torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            calls[0]()
        torch.cuda.synchronize()
        with torch.cuda.graph(graph, pool, stream):
            kept = [calls[i % len(calls)]() for i in range(count)]  # so that outputs rotate too
        del kept
        graphs[name] = graph, count

    def lap(graph: torch.cuda.CUDAGraph, count: int) -> float:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        graph.replay()  # keeps the device busy while the timed replay is submitted
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end) * 1000 / count)

    turns = [{name: lap(*each) for name, each in graphs.items()} for _ in range(_SAMPLES)]
    return {name: statistics.median(turn[name] for turn in turns) for name in contenders}


def _lap(device: str, calls: Sequence[Call], rounds: int = 1) -> float:
    start = time.perf_counter()
    for _ in range(rounds):
        for call in calls:
            call()
    torch.get_device_module(device).synchronize()
    return (time.perf_counter() - start) / (rounds * len(calls))


def _by_the_clock(device: str, contenders: Contenders) -> dict[str, float]:
    """Python's time included. Contenders take turns, so that they share any noise."""
    rounds = {
        name: max(1, int(0.005 / (min(_lap(device, calls), _lap(device, calls)) * len(calls))))
        for name, calls in contenders.items()
    }
    turns = [
        {name: _lap(device, calls, rounds[name]) for name, calls in contenders.items()}
        for _ in range(_SAMPLES)
    ]
    return {name: 1e6 * statistics.median(turn[name] for turn in turns) for name in contenders}


def whole_runs(device: str, calls: dict[str, Call]) -> dict[str, float]:
    """Wall-clock seconds of long calls, which take turns. Compilers use the first two laps."""
    turns = [{name: _lap(device, [call]) for name, call in calls.items()} for _ in range(2 + _RUNS)]
    return {name: statistics.median(turn[name] for turn in turns[2:]) for name in calls}


def microseconds(device: str, contenders: Contenders, eager: bool = False) -> dict[str, float]:
    return _by_the_clock(device, contenders) if eager or device == "cpu" else _on_gpu(contenders)


def side_by_side(device: str, calls: Sequence[Call]) -> Call:
    """One call that makes each of these ROUNDS times, all at once, and lists their results."""

    def repeat(call: Call) -> Any:
        for _ in range(ROUNDS - 1):
            call()
        return call()

    def on_threads() -> list[Any]:
        with ThreadPoolExecutor(len(calls)) as pool:
            return list(pool.map(repeat, calls))

    if device == "cpu":
        return on_threads
    graphs, results = [(torch.cuda.CUDAGraph(), torch.cuda.Stream()) for _ in calls], []
    for call, (graph, stream) in zip(calls, graphs, strict=True):
        with torch.cuda.graph(graph, stream=stream):
            results.append(repeat(call))

    def on_streams() -> list[Any]:
        for graph, stream in graphs:
            with torch.cuda.stream(stream):
                graph.replay()
        torch.cuda.synchronize()
        return results

    return on_streams
