"""A quantised checkpoint as transformers expands it, which shares nothing with moekit's loader."""

from __future__ import annotations

import json
import os
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig

_OF_WEIGHTS = re.compile(r"weight_|(proj_scale\w*|\.scales?|qzeros)$")


def in_one_line(error: Exception) -> str:
    return " ".join([f"{type(error).__name__}:", *str(error).split()[:40]]).rstrip(".")


def location(name: str) -> tuple[str, dict[str, Any]]:
    """As `from_pretrained` takes it."""
    path = Path(name)
    return (str(path.parent), {"gguf_file": path.name}) if path.is_file() else (name, {})


def _expanding(config: Any) -> Any:
    """A copy that asks for floats. GGUF files are expanded without asking."""
    stated = PreTrainedConfig.get_config_dict(config.name_or_path)[0] if config.name_or_path else {}
    parts = stated, stated.get("text_config") or {}
    found = next(filter(None, (part.get("quantization_config") for part in parts)), None)
    fields = json.loads(config.to_json_string(use_diff=False))
    fields.pop("quantization_config", None)
    if found:
        fields["quantization_config"] = found | {"dequantize": True, "run_compressed": False}
    return type(config).from_dict(fields)


class Reference:
    """It keeps no weights of `model`, so that the two need not fit in memory together."""

    def __init__(self, name: str, model: Any, size: int) -> None:
        self.name, self.size = name, size
        self.model_class, self.config, self.dtype = type(model), model.config, model.dtype

    def logits(self, tokens: Tensor) -> Tensor | str:
        """On the CPU. Or else why there are none."""
        if self.size > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 1.5:
            return f"expanded, it takes {self.size / 2**30:.0f} GiB"
        name, options = location(self.name)
        try:
            model, report = self.model_class.from_pretrained(
                name,
                dtype=self.dtype,
                use_kernels=False,
                output_loading_info=True,
                **options or {"config": _expanding(self.config)},
            )
            if report["missing_keys"]:
                return f"it finds no {min(report['missing_keys'])}"
            if ignored := next(filter(_OF_WEIGHTS.search, sorted(report["unexpected_keys"])), None):
                return f"it ignores {ignored}"
            for module in model.modules():  # compressed-tensors would round the activations too
                module.quantization_enabled = False
            model.set_experts_implementation("eager")
            with torch.no_grad():
                return model.to(self.dtype)(tokens.cpu()).logits[0].float()  # type: ignore[no-any-return]
        except Exception as error:  # each quantiser has errors of its own
            return in_one_line(error)
