"""Making moekit known to transformers, PEFT and PyTorch, whichever is imported first."""

from __future__ import annotations

import importlib
import sys
from contextlib import suppress
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_MODELS = "transformers.modeling_utils"
_FOLLOWERS = {
    "torch": "moekit._transformers.routes.ids",
    _MODELS: "moekit._transformers.selection",
    "peft.tuners.tuners_utils": "moekit._transformers.adapters.injection",
    "peft.tuners.lora.layer": "moekit._transformers.adapters.wrapper",
}


def register() -> None:
    importlib.import_module(_FOLLOWERS[_MODELS])


def _try_to_follow(name: str) -> None:
    # A transformers or PyTorch that is too old for `patch` must still import. `patch` says why.
    with suppress(Exception):
        importlib.import_module(_FOLLOWERS[name])


class _Finder:
    def find_spec(self, name: str, *place: Any) -> ModuleSpec | None:
        if name not in _FOLLOWERS:
            return None
        others = (finder for finder in sys.meta_path if not isinstance(finder, _Finder))
        spec = next(filter(None, (finder.find_spec(name, *place) for finder in others)), None)
        if spec is not None:
            loader: Any = spec.loader
            execute = loader.exec_module

            def execute_and_follow(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name:
                    _try_to_follow(name)

            loader.exec_module = execute_and_follow
        return spec


def register_once_imported() -> None:
    for name in _FOLLOWERS.keys() & sys.modules.keys():
        _try_to_follow(name)
    if _FOLLOWERS.keys() - sys.modules.keys():
        sys.meta_path.insert(0, _Finder())
