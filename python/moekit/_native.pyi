from collections.abc import Callable
from typing import Any

VERSION: str
CPU_VARIANT: str
MOEKIT_MAX_EXPERTS: int

class LayoutError(ValueError): ...

def table() -> tuple[list[tuple[str, list[tuple[Any, ...]], bool]], list[str]]: ...
def run(
    host: tuple[Any, ...], name: str, arguments: tuple[Any, ...], out: tuple[Any, ...] | None, /
) -> Any: ...
def are_plain(host: tuple[Any, ...], /, *arrays: Any) -> bool: ...
def describe(
    name: str,
    arguments: tuple[Any, ...],
    symbol_type: type | None,
    minimum: Callable[[Any, Any], Any],
    /,
) -> tuple[list[tuple[tuple[Any, ...], str, int]], bytes]: ...
def xla_handler(on_gpu: bool, /) -> object: ...
def ep_measure(options: tuple[object, ...], rank: int, ranks: int) -> tuple[int, int, int, int]: ...
def ep_create(
    options: tuple[object, ...],
    rank: int,
    ranks: int,
    device_type: int,
    device: int,
    engine: object,
) -> int: ...
def ep_buffer(group: int, which: int) -> tuple[int, tuple[int, int], int]: ...
