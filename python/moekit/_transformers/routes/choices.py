"""Seeing, and forcing, the experts that one call of a router chooses."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_TOP_K = torch.topk, Tensor.topk
_MAX = torch.max, Tensor.max
_GATHER = torch.gather, Tensor.gather
_SCATTER = torch.scatter, Tensor.scatter, Tensor.scatter_


class Choice(TorchFunctionMode):
    """A fused router calls `route` here. Any other runs its own code under this mode, which answers
    its top-k, so that the weights are still those that the code gives to the ids."""

    def __init__(self, name: str, tokens: int) -> None:
        super().__init__()
        self.name, self.tokens = name, tokens
        self.forced: Tensor | None = None
        """[tokens, k]. A token whose ids are all -1 chooses for itself."""
        self._was_forced = False
        self._columns: list[Tensor] = []
        self._is_picking, self._has_maximum, self._has_top_k = True, False, False

    @property
    def ids(self) -> Tensor:
        if not self._columns:
            raise ValueError(f"{self.name}: moekit cannot see how it chooses experts")
        ids = self._columns[0] if len(self._columns) == 1 else torch.cat(self._columns, 1)
        if self.forced is not None and self.forced.shape != ids.shape:
            raise self._mismatch(ids.shape[1])
        if self.forced is not None and not self._was_forced:
            raise self._out_of_range()
        return ids

    def _mismatch(self, top_k: int) -> ValueError:
        return ValueError(
            f"routes[{self.name!r}]: expected shape [batch, positions, {top_k}], "
            f"got {self.forced.shape[1]} ids a token"  # type: ignore[union-attr]
        )

    def _out_of_range(self) -> ValueError:
        return ValueError(f"routes[{self.name!r}]: expected ids that name this router's experts")

    def _force(self, own: Tensor, slots: slice = slice(None)) -> Tensor:
        forced = self.forced.to(own)  # type: ignore[union-attr]
        is_free, self._was_forced = (forced < 0).all(1, keepdim=True), True
        return torch.where(is_free, own.reshape(self.tokens, -1), forced[:, slots]).view(own.shape)

    def around(self, rule: Any) -> Choice:
        self._rule = rule
        return self

    def route(self, logits: Tensor, bias: Tensor | None, given: Tensor | None) -> Any:
        if logits.shape[:-1].numel() != self.tokens:
            raise ValueError(f"{self.name}: routes other tokens than its block is given")
        if self.forced is not None:
            own, _ = self._rule.route(logits.detach(), bias, given)
            if own.shape[-1] != self.forced.shape[1]:
                raise self._mismatch(own.shape[-1])
            given = self._force(own)
        ids, weights = self._rule.route(logits, bias, given)
        self._columns = [ids.flatten(0, -2).int()]
        return ids, weights

    def _answer(self, scores: Tensor, result: Any, slots: slice) -> Any:
        ids = self._force(result.indices, slots)
        if not bool(((ids >= 0) & (ids < scores.shape[-1])).all()):
            raise self._out_of_range()
        values = scores.gather(-1, ids.view(*scores.shape[:-1], -1))
        return type(result)((values.view(ids.shape), ids))

    def _top_k(self, scores: Tensor, result: Any) -> Any:
        """The last one counts. Earlier ones choose groups, mostly for another k or among fewer."""
        forced, top_k = self.forced, result.indices.shape[-1]
        self._was_forced, self._has_maximum, self._has_top_k = False, False, True
        if forced is not None and top_k == forced.shape[1] and (forced < scores.shape[-1]).all():
            result = self._answer(scores, result, slice(None))
        self._columns = [result.indices.reshape(self.tokens, top_k).int()]
        return result

    def _max(self, scores: Tensor, result: Any) -> Any:
        """PhiMoE picks one expert at a time: maxima, a gather of its score, a scatter over it."""
        slot, self._has_maximum = len(self._columns), True
        if self.forced is None or slot >= self.forced.shape[1]:
            return result
        return self._answer(scores, result, slice(slot, slot + 1))

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if func in _SCATTER:
            self._is_picking = True
        elif func in _GATHER and self._has_maximum:
            index = kwargs["index"] if "index" in kwargs else args[2]
            self._columns.append(index.reshape(self.tokens, -1).int())
            self._is_picking = self._has_maximum = False
        elif func in _TOP_K + _MAX and isinstance(result, tuple):
            if args[0].shape[:-1].numel() != self.tokens:
                return result
            if func in _TOP_K:
                return self._top_k(args[0], result)
            if self._is_picking and not self._has_top_k:
                return self._max(args[0], result)
        return result
