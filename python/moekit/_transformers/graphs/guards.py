"""All that a trace took for granted, which is checked each time that its result is used."""

from __future__ import annotations

from typing import Any

from moekit._torch import shortcuts

Path = tuple[str, ...]
ABSENT = object()
_ZERO = "deepspeed.runtime.zero", "deepspeed.utils.nvtx"
_LEAVE_RESULTS = *_ZERO, "torch.distributed.fsdp", "transformers.utils.output_capturing"


def _comes_from(hook: Any, packages: tuple[str, ...]) -> bool:
    return str(getattr(hook, "__module__", "")).startswith(packages)


def has_hooks(module: Any) -> bool:
    """ZeRO-3 hooks every module, but has nothing to do for one without parameters."""
    hooks = shortcuts.hooks_of(module)
    if not hooks:
        return False
    return not all(_comes_from(hook, _ZERO) for hook in hooks) or bool([*module.parameters()])


def may_be_changed_by_hooks(module: Any) -> bool:
    """Those that collect a model's outputs, or gather its shards, leave results as they are."""
    return not all(_comes_from(hook, _LEAVE_RESULTS) for hook in shortcuts.hooks_of(module))


def _differs(value: Any, expected: Any) -> bool:
    if (
        type(value) is list and type(expected) is tuple
    ):  # a partial's args, in PyTorch 2.10's dynamo
        value = tuple(value)
    return type(value) is not type(expected) or bool(value != expected)


class Guards:
    """Paths start at the traced module and name no instance, so they also serve its copies."""

    def __init__(self) -> None:
        self._own: dict[Path, tuple[dict[str, Any], dict[str, Any]]] = {}
        self._hooks: dict[Path, bool] = {}
        self._outer: list[tuple[Any, str, Any]] = []

    def value(self, path: Path, name: str, value: Any) -> None:
        self._own.setdefault(path, ({}, {}))[0][name] = value

    def method(self, path: Path, name: str, function: Any) -> None:
        """One that the class defines, and the instance does not hide."""
        self._own.setdefault(path, ({}, {}))[1][name] = function

    def forward(self, path: Path, module: Any) -> None:
        """Whichever one a call of the module reaches now."""
        if "forward" in vars(module):
            self.value(path, "forward", module.forward)
        else:
            self.method(path, "forward", type(module).forward)

    def hooks(self, path: Path, are_there: bool) -> None:
        self._own.setdefault(path, ({}, {}))
        self._hooks[path] = are_there

    def outer(self, holder: Any, name: str, value: Any) -> None:
        """A global, or an attribute of a class or of a Python module."""
        if not any(other is holder and its == name for other, its, _ in self._outer):
            self._outer.append((holder, name, value))

    def hold_for(self, module: Any) -> bool:
        """It runs for each decoded token, so what is unchanged is told by identity."""
        for path, (values, methods) in self._own.items():
            part = module
            for name in path:
                part = getattr(part, name, ABSENT)
            for name, value in values.items():
                now = getattr(part, name, ABSENT)
                if now is not value and _differs(now, value):
                    return False
            for name, function in methods.items():
                if getattr(type(part), name, None) is not function or name in part.__dict__:
                    return False
            if path in self._hooks and has_hooks(part) != self._hooks[path]:
                return False
        for holder, name, value in self._outer:
            now = getattr(holder, name, ABSENT)
            if now is not value and _differs(now, value):
                return False
        return True
