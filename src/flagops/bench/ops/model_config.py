"""A model's sizes and dtype, from its config.json. No weights are read, and none of its code."""

from __future__ import annotations

import torch

from flagops.bench import models
from flagops.cases import Model
from flagops.checks import quoted
from flagops.files import Field, read_json
from flagops.registry.load import DTYPES

_FILE = "config.json"
_LARGEST = 1 << 24
# Case builders loop over the layers, and compute a table as wide as a head.
_MOST_LAYERS, _WIDEST_HEAD = 1 << 10, 1 << 12


class _Config:
    """Architectures differ in their names for a size. A multimodal one nests its text model."""

    def __init__(self, file: Field) -> None:
        file.of(dict)
        self._file = file
        self._fields: dict[str, Field] = {}
        top = file.entries()
        for part in (file, *(top[key] for key in ("llm_config", "text_config") if key in top)):
            self._fields |= {k: v for k, v in part.entries().items() if v.value is not None}

    def find(self, *names: str) -> Field | None:
        return next((self._fields[name] for name in names if name in self._fields), None)

    def text(self, *names: str) -> str:
        return field.of(str).lower() if (field := self.find(*names)) else ""

    def size(self, *names: str, default: int | None = None, most: int = _LARGEST) -> int:
        field = self.find(*names)
        if field is None or (default is not None and field.value == 0):
            if default is None:
                self._file.fail(f"{names[0]}: expected this size, which the config lacks")
            field = Field(default, f"{self._file.place}: {names[0]}")
            if default == 0:
                return 0
        if not 1 <= field.of(int) <= most:
            field.fail(f"expected a size from 1 to {most:,}, got {quoted(field.value)}")
        return field.value


def _rotary(config: _Config, head_size: int) -> tuple[int, bool]:
    """How much of a head turns, if not all of it, and whether positions have several axes."""
    section = config.find("rope_parameters", "rope_scaling")
    rope = section.entries() if section else {}
    field = config.find("partial_rotary_factor", "rotary_pct") or rope.get("partial_rotary_factor")
    share = 1 if field is None or field.value is None else field.of(float, int)
    if field and not 0 <= share <= 1:
        field.fail(f"expected a share from 0 to 1, got {quoted(share)}")
    return int(head_size * share) % head_size, "mrope_section" in rope


def _model(config: _Config) -> Model:
    size = config.size
    hidden, heads = size("hidden_size", "n_embd", "d_model"), size("num_attention_heads", "n_head")
    latent = size("kv_lora_rank", default=0)
    head_name = "qk_rope_head_dim" if latent else "head_dim"
    head_size = size(head_name, default=max(hidden // heads, 1), most=_WIDEST_HEAD)
    activation = config.text("hidden_activation", "hidden_act", "activation_function") or "silu"
    plain = "gelu" in activation or activation.startswith("relu")
    gated = not plain or "gemma" in config.text("model_type")
    experts = size("num_experts", "num_local_experts", "n_routed_experts", default=0)
    widths = ("intermediate_size", "ffn_hidden_size", "ffn_dim", "n_inner", "moe_intermediate_size")
    intermediate = size(*widths, default=None if gated else 4 * hidden)
    rotary_dim, multimodal_rotary = _rotary(config, head_size)
    return Model(
        vocab=size("vocab_size"),
        hidden=hidden,
        intermediate=intermediate,
        heads=heads,
        kv_heads=1 if latent else size("num_key_value_heads", default=heads),
        head_size=head_size,
        layers=size("num_hidden_layers", "n_layer", "num_layers", most=_MOST_LAYERS),
        activation=activation,
        gated=gated,
        clamps=config.find("swiglu_limit") is not None,
        rotary_dim=rotary_dim,
        multimodal_rotary=multimodal_rotary,
        latent=latent,
        experts=experts,
        top_k=experts and size("num_experts_per_tok", "experts_per_token", most=experts),
        expert_width=experts and size("moe_intermediate_size", default=intermediate),
        expert_groups=size("n_group", default=1),
        kept_groups=size("topk_group", default=1),
    )


def read(model: str, dtype: torch.dtype | None = None) -> tuple[Model, torch.dtype | None]:
    """`model` is a folder, a file or a hub name. `dtype` overrides the config's, if it has one."""
    path = models.located(model, [_FILE])
    config = _Config(read_json(path / _FILE if path.is_dir() else path))
    sizes, field = _model(config), config.find("dtype", "torch_dtype")
    return sizes, DTYPES[field.choice(DTYPES)] if dtype is None and field else dtype
