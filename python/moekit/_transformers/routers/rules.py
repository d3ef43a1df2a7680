"""Finding the part of a router's graph that `route` can do, by running both on made-up logits."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate, map_arg

from moekit._ops.routing import route
from moekit._transformers import probes
from moekit._transformers.routers.tracing import UnsupportedError

_SCORES = "softmax", "sigmoid", "sqrt_softplus"
# Rows of logits around these values. The lowest make scores so small that an epsilon shows.
_CENTRES = (0.0,) * 48 + (-8.0, -16.0, -32.0, -48.0) * 4
_ORDINARY = _CENTRES.count(0.0)
_SOME_EXPERTS, _SOME_SLOTS = 64, 3


class Match(NamedTuple):
    logits: Node
    ids: Node
    weights: Node
    options: dict[str, Any]
    bias: Node | None
    """A tensor, or a submodule that adds one."""
    top_k: int | None
    """None if the ids are looked up, not chosen."""
    is_dense: bool
    """Whether the weights lie in a row of all the experts."""


# By the text of the graph, with names for nodes.
_MATCHES: dict[str, list[Any]] = {}


def name_of(node: Node) -> str:
    return getattr(node.target, "__name__", str(node.target)).rstrip("_")


def ancestors(node: Node, stop: Node | None = None) -> set[Node]:
    found, waiting = set(), [node]
    while waiting:
        if (each := waiting.pop()) not in found:
            found.add(each)
            waiting += [] if each is stop else each.all_input_nodes
    return found


def _depends_on_tokens(node: Node) -> bool:
    return next(iter(node.graph.nodes)) in ancestors(node)


def _descendants(node: Node) -> list[Node]:
    found = {node: None}
    for each in node.graph.nodes:
        if any(source in found for source in each.all_input_nodes):
            found[each] = None
    return list(found)


def _numbers(nodes: Iterable[Node]) -> list[Any]:
    found: list[Any] = []
    for node in nodes:
        map_aggregate((node.args, node.kwargs), found.append)
    return sorted({value for value in found if type(value) in (int, float) and value > 0})


def _find_ids(graph: Graph) -> tuple[Node, Node | None]:
    """The last top-k's indices and that top-k, or else the ids that scores are gathered by."""
    for node in reversed(graph.nodes):
        if name_of(node) == "topk":
            for user in node.users:
                if user.target in (operator.getitem, getattr) and user.args[1] in (1, "indices"):
                    return user, node
    for node in graph.nodes:
        if name_of(node) == "gather" and not _depends_on_tokens(node.all_input_nodes[-1]):
            return node.all_input_nodes[-1], None
    raise UnsupportedError("it does not choose by top-k")


class _Trial:
    """The values that a graph's nodes take when `logits` is made up, and so are other inputs."""

    def __init__(self, router: Any, logits: Node, ids: Node, shape: tuple[int, ...]) -> None:
        self.router, self.experts = router, shape[-1]
        self.later = _descendants(logits)
        self.logits = 1.5 * probes.normal(*shape) + torch.tensor(_CENTRES)[:, None].float()
        self.values: dict[Node, Any] = {logits: self.logits.requires_grad_().clone()}
        self.biases: dict[Node, Tensor] = {}
        if ids not in self.later:
            self.values[ids] = probes.normal(*shape).topk(_SOME_SLOTS).indices
        for node in self.later[1:]:
            try:
                self.values[node] = self._run(node)
            except Exception:  # this shape does not suit it
                self.values[node] = None

    def _made_up(self, node: Node) -> Any:
        if node.target is getattr and node.args[1] in ("dtype", "device"):
            return getattr(self.logits, str(node.args[1]))
        self.biases[node] = 0.1 * probes.normal(self.experts)
        return self.biases[node]

    def _value(self, node: Node) -> Any:
        if node not in self.values:
            self.values[node] = self._made_up(node)
        value = self.values[node]
        if value is None:
            raise ValueError(node.name)
        return value.clone() if isinstance(value, Tensor) else value  # the next step may change it

    def _run(self, node: Node) -> Any:
        args: Any = map_arg(node.args, self._value)
        kwargs: Any = map_arg(node.kwargs, self._value)
        if node.op == "call_method":
            return getattr(args[0], str(node.target))(*args[1:], **kwargs)
        if node.op == "call_module":
            module = self.router.get_submodule(node.target)
            if any(each.numel() > self.experts for each in module.parameters()):
                return None
            twin = probes.stand_in(module, lambda real: 0.1 * probes.normal(*real.shape))
            if any(isinstance(value, Tensor) for value in vars(twin).values()):
                self.biases[node] = twin(torch.zeros_like(self.logits[:1]).detach())
            return twin(*args, **kwargs)
        return node.target(*args, **kwargs) if callable(node.target) else None

    def has_rows(self, node: Node) -> bool:
        value = self.values.get(node)
        return isinstance(value, Tensor) and value.shape[:-1] == self.logits.shape[:-1]

    def leaves_some_out(self, ids: Node) -> bool:
        return self.has_rows(ids) and self.values[ids].shape[-1] < self.experts


def _groups(trial: _Trial, topk: Node) -> dict[str, Any]:
    """An earlier top-k chooses groups, and one before that gives each group its score."""
    core = ancestors(topk) - {topk}
    earlier = [node for node in trial.later if node in core and name_of(node) == "topk"]
    if not earlier:
        return {}
    kept = [trial.values[node].indices.shape[-1] for node in earlier]
    return {
        "groups": trial.values[earlier[-1].all_input_nodes[0]].shape[-1],
        "top_groups": kept[-1],
        "group_score": f"top{kept[0]}" if len(kept) > 1 else "max",
    }


def _weighings(trial: _Trial, core: set[Node]) -> Iterator[dict[str, Any]]:
    numbers = _numbers(core.intersection(trial.later[1:]))
    scales = dict.fromkeys([1.0, *map(float, numbers), *(1 / number for number in numbers)])
    sums = [{"epsilon": number} for number in numbers if number < 1e-2]
    for score, sum_rule, scale in product(_SCORES, [*sums, {}, {"normalize": False}], scales):
        yield {"score": score, "scale": scale, **sum_rule}


def _agree(ours: Tensor, theirs: Tensor, logits: Tensor) -> bool:
    if ours.shape != theirs.shape or not ours.allclose(theirs.float(), rtol=2e-5, atol=1e-7):
        return False
    pull = probes.normal(*ours.shape)
    gradients = [
        torch.autograd.grad(each, logits, pull, retain_graph=True)[0][..., :_ORDINARY, :]
        for each in (ours, theirs.float())
    ]
    return gradients[0].allclose(gradients[1], rtol=1e-3, atol=1e-5 * float(ours.detach().max()))


def _match(trial: _Trial, ids: Node, topk: Node | None) -> Match | None:
    logits, their_ids = trial.later[0], trial.values[ids]
    top_k = their_ids.shape[-1]
    groups = _groups(trial, topk) if topk else {}
    biases = [None] + [
        node
        for node in trial.biases
        if topk
        and node in ancestors(topk)
        and (node in trial.later or not _depends_on_tokens(node))
    ]
    for weights in reversed(_descendants(topk or ids)):
        theirs, core = trial.values.get(weights), ancestors(weights, logits)
        # An id may only pick a score: what is done for one expert alone could escape the trial.
        picks = all(name_of(user) in ("gather", "scatter") for user in ids.users if user in core)
        if not (picks and trial.has_rows(weights) and theirs.requires_grad):  # type: ignore[union-attr]
            continue
        is_dense = theirs.shape[-1] != top_k  # type: ignore[union-attr]
        for options in _weighings(trial, core):
            ours = route(trial.logits, top_k, ids=their_ids, **options)[1]
            ours = spread(trial.logits, their_ids, ours) if is_dense else ours
            if not _agree(ours, theirs, trial.logits):  # type: ignore[arg-type]
                continue
            if topk is None:
                return Match(logits, ids, weights, options, None, None, is_dense)
            for bias in biases:
                values = None if bias is None else trial.biases[bias]
                chosen = route(trial.logits, top_k, bias=values, **options, **groups)[0]
                if torch.equal(chosen.long().sort().values, their_ids.sort().values):
                    return Match(logits, ids, weights, options | groups, bias, top_k, is_dense)
    return None


def spread(logits: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """The weights in a row of all the experts. No expert, whose weight is 0, adds to the first."""
    return torch.zeros_like(logits).scatter_add(-1, ids.clamp(min=0), weights.to(logits.dtype))


def _numbers_of_experts(router: Any, graph: Graph) -> list[int]:
    """Only groups and submodules fix it."""
    counts = [number for number in _numbers(graph.nodes) if type(number) is int]
    counts += [each.shape[-1] for child in router.children() for each in child.parameters()]
    return list(dict.fromkeys([_SOME_EXPERTS, *(count for count in counts if 1 < count <= 4096)]))


def _search(router: Any, graph: Graph) -> Match:
    """Takes the latest logits that serve, and the latest weights."""
    ids, topk = _find_ids(graph)
    scored = ancestors(topk) - {topk} if topk else ancestors(next(iter(ids.users))) - ancestors(ids)
    candidates = [
        node for node in reversed(graph.nodes) if node in scored and _depends_on_tokens(node)
    ]
    counts = _numbers_of_experts(router, graph)
    for batch, logits in product([(), (1,)], candidates):
        trials = (_Trial(router, logits, ids, (*batch, len(_CENTRES), count)) for count in counts)
        trial = next((each for each in trials if each.leaves_some_out(ids)), None)
        with suppress(ValueError):  # sizes that `route` refuses
            if trial and (match := _match(trial, ids, topk)):
                return match
    raise UnsupportedError("`route` cannot express its rule")


def find(router: Any, graph: Graph) -> Match:
    """A search takes up to 0.2 s, and a model's routers mostly have one graph."""
    if known := _MATCHES.get(text := str(graph)):
        nodes = {node.name: node for node in graph.nodes}
        return Match(*(nodes[part] if isinstance(part, str) else part for part in known))
    with probes.plain_cpu():
        match = _search(router, graph)
    if all(node.op != "call_module" for node in _descendants(match.logits)[1:]):
        _MATCHES[text] = [part.name if isinstance(part, Node) else part for part in match]
    return match
