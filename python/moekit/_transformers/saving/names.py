"""Between a model's names for its tensors and those of its family's checkpoints."""

from __future__ import annotations

from copy import deepcopy
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    PrefixChange,
    WeightConverter,
    WeightRenaming,
    rename_source_key,
    revert_weight_conversion,
)

_ROLES = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}


class Names:
    def __init__(self, model: Any) -> None:
        # All of the family's, where the model remembers only those that its floats went through.
        self.transforms = [
            each
            for each in get_model_conversion_mapping(model, add_legacy=False)
            if not isinstance(each, PrefixChange)
        ]
        self.model = model
        self.renamings = [each for each in self.transforms if isinstance(each, WeightRenaming)]
        self.converters = [each for each in self.transforms if isinstance(each, WeightConverter)]

    @cached_property
    def own(self) -> dict[str, Any]:
        return dict.fromkeys(self.model.state_dict())

    def saved(self, name: str) -> str:
        """The name of a tensor that is only renamed."""
        renaming: Any = SimpleNamespace(_weight_conversions=self.renamings, config=None)
        return str(*revert_weight_conversion(renaming, {name: torch.empty(0)}))

    def _place(self, saved: str) -> tuple[str, str | None]:
        return rename_source_key(saved, self.renamings, self.converters)

    def of_experts(self, stack: str, role: str) -> tuple[str, bool]:
        """One expert's matrix, with {} for its number, and whether transformers would stack it."""
        module = self.saved(f"{stack.rpartition('.')[0]}.0.").removesuffix(".0.")
        usual, other = (f"{module}.{{}}.{name}.weight" for name in (role, _ROLES[role]))
        for name in usual, other:
            if self._place(name.format(0))[0] == stack:
                return name, True
        return usual, False

    def to_model(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """A checkpoint's floats, as `from_pretrained` would rename and join them."""
        state, joining = {}, dict[str, Any]()
        for name in sorted(tensors, key=lambda name: (len(name), name)):  # expert 9 before 10
            place, pattern = self._place(name)
            if place not in self.own:
                state[name] = tensors[name]
            elif pattern is None:
                state[place] = tensors[name]
            else:
                if place not in joining:
                    found = (each for each in self.converters if pattern in each.source_patterns)
                    joining[place] = deepcopy(next(found))
                joining[place].add_tensor(place, name, pattern, tensors[name])
        for place, converter in joining.items():
            joined = converter.convert(place, model=self.model, config=self.model.config)
            state |= {name: t[0] if isinstance(t, list) else t for name, t in joined.items()}
        return state
