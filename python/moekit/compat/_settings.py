"""A framework's next version may add a setting that changes what its experts compute."""

from __future__ import annotations

import dataclasses
from collections.abc import Container
from typing import Any


def unknown_settings(config: Any, known: Container[str]) -> list[str]:
    """The other fields of a dataclass, where they are not at their defaults."""
    return [
        field.name
        for field in dataclasses.fields(config)
        if field.name not in known and getattr(config, field.name) != _default(field)
    ]


def _default(field: dataclasses.Field[Any]) -> Any:
    factory = field.default_factory
    return field.default if factory is dataclasses.MISSING else factory()
