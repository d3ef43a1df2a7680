"""A call on arrays with data, whatever their layouts."""

from __future__ import annotations

from typing import Any

from moekit._core import native
from moekit._core.host import Host
from moekit._core.kinds import kind_of
from moekit._core.table import OPERATIONS, Arguments, Outputs


def execute(host: Host, name: str, arguments: Arguments, out: Outputs | None = None) -> Any:
    """The outputs, or the number of a detour."""
    try:
        return native.run(host, name, arguments, out)
    except native.LayoutError as error:
        refusal = str(error)
    return execute_on_copies(host, name, arguments, out, refusal)


def execute_on_copies(
    host: Host, name: str, arguments: Arguments, out: Outputs | None, refusal: str
) -> Any:
    """Copies only the arguments whose layouts C refuses, as the matrices may be gigabytes."""
    operation = OPERATIONS[name]
    left, arguments = operation.arrays(arguments), dict(arguments)
    while left:
        blamed = [n for n in left if refusal.startswith(f"{operation.labels[n]}:")]
        small = [n for n in left if not operation.parameters[n].stack]
        for each in blamed or small or list(left):
            array = left.pop(each)
            arguments[each] = kind_of(operation.labels[each], array).contiguous(array)
        try:
            return native.run(host, name, arguments, out)
        except native.LayoutError as error:
            refusal = str(error)
    raise native.LayoutError(refusal)
