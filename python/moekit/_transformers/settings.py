"""What moekit knows of one experts module, kept where transformers looks for its implementation."""

from __future__ import annotations

from typing import Any

from moekit._transformers.gates import activation_of
from moekit._transformers.graphs.proxies import UnsupportedError
from moekit._transformers.graphs.tracing import Finding, Trace, can_look, is_out_of_date
from moekit._transformers.layers import is_llama4
from moekit._transformers.packed import is_packed

NAME = "moekit"
_FLAGS = "has_gate", "has_bias", "has_post_expert_norm", "is_transposed"


class Form:
    """How the experts are to be called, for as long as they stay as they are."""

    def __init__(
        self, experts: Any, settings: Settings, activation: dict[str, Any] | None, why_not: str = ""
    ) -> None:
        self.first = "gate_up_proj" if getattr(experts, "has_gate", True) else "up_proj"
        self.has_bias = getattr(experts, "has_bias", False)
        self.has_norm = getattr(experts, "has_post_expert_norm", False)
        self.batch_invariant, self.weights_on_input = settings.batch_invariant, is_llama4(experts)
        self.needs_own_products = (
            self.batch_invariant or self.weights_on_input or is_packed(experts)
        )
        # The options of `activate`, `grouped_mm` and `expert_ffn`, or None where one cannot serve.
        self.activation, self.why_not = activation, why_not
        transposed = getattr(experts, "is_transposed", True)
        self.product = {
            "transposed": experts.down_proj.transposed if is_packed(experts) else transposed,
            "batch_invariant": self.batch_invariant,
            "quantize_tokens": settings.quantize_tokens,
        }
        self.whole: dict[str, Any] | None = None
        if activation is not None and not self.has_norm:
            options = activation | self.product | {"weights_on_input": self.weights_on_input}
            self.whole = {name: value for name, value in options.items() if value is not False}


class Settings:
    def __init__(self, experts: Any, batch_invariant: bool, quantize_tokens: bool) -> None:
        self.batch_invariant, self.quantize_tokens = batch_invariant, quantize_tokens
        self.finding: Finding[Form] | None = None
        self.form(experts)

    def _look(self, trace: Trace) -> Form:
        for name in _FLAGS:
            getattr(trace.view, name, None)
        try:
            return Form(trace.module, self, activation_of(trace))
        except UnsupportedError as reason:
            return Form(trace.module, self, None, str(reason))

    def form(self, experts: Any) -> Form:
        if is_out_of_date(self.finding, experts):
            if not can_look():
                return Form(experts, self, None)
            self.finding = Finding(experts, self._look)
        return self.finding.result  # type: ignore[union-attr, return-value]

    def __setstate__(self, state: dict[str, Any]) -> None:
        """0.1.0 stored the form itself."""
        self.batch_invariant, self.finding = state["batch_invariant"], state.get("finding")
        self.quantize_tokens = state.get("product", state)["quantize_tokens"]


class OwnConfig:
    """One module's view of a config that other layers and models may share.

    All is the shared config's, but for the experts implementation while `is_chosen`.
    """

    __slots__ = "is_chosen", "settings", "shared"

    def __init__(self, shared: Any, settings: Settings, is_chosen: bool = True) -> None:
        self.shared, self.settings, self.is_chosen = shared, settings, is_chosen

    @property
    def _experts_implementation(self) -> Any:
        return NAME if self.is_chosen else self.shared._experts_implementation

    def __reduce__(self) -> tuple[Any, ...]:
        return OwnConfig, (self.shared, self.settings, self.is_chosen)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name in OwnConfig.__slots__:
            raise AttributeError(name)
        return getattr(self.shared, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in OwnConfig.__slots__:
            object.__setattr__(self, name, value)
        else:
            setattr(self.shared, name, value)


def shared_config(experts: Any) -> Any:
    config = experts.config
    return config.shared if isinstance(config, OwnConfig) else config


def settings_of(experts: Any) -> Settings | None:
    config = experts.config
    return config.settings if isinstance(config, OwnConfig) else None


def switch_on(
    experts: Any, batch_invariant: bool = False, quantize_tokens: bool = False
) -> Settings:
    settings = Settings(experts, batch_invariant, quantize_tokens)
    experts.config = OwnConfig(shared_config(experts), settings)
    return settings


def switch_off(experts: Any) -> None:
    experts.config = config = shared_config(experts)
    if config._experts_implementation == NAME:
        config._experts_implementation_internal = "grouped_mm"
