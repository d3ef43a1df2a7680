"""Making the name "moekit" known to transformers, whichever of the two is imported first."""

from __future__ import annotations

import importlib
import sys
from contextlib import suppress
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_MODELS = "transformers.modeling_utils"


def register() -> None:
    importlib.import_module("moekit._transformers.selection")


def _try_to_register() -> None:
    # A transformers or PyTorch that is too old for `patch` must still import. `patch` says why.
    with suppress(Exception):
        register()


class _Finder:
    def find_spec(self, name: str, *place: Any) -> ModuleSpec | None:
        if name != _MODELS:
            return None
        others = (finder for finder in sys.meta_path if not isinstance(finder, _Finder))
        spec = next(filter(None, (finder.find_spec(name, *place) for finder in others)), None)
        if spec is not None:
            loader: Any = spec.loader
            execute = loader.exec_module

            def execute_and_register(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == _MODELS:
                    _try_to_register()

            loader.exec_module = execute_and_register
        return spec


def register_once_imported() -> None:
    if _MODELS in sys.modules:
        _try_to_register()
    else:
        sys.meta_path.insert(0, _Finder())
