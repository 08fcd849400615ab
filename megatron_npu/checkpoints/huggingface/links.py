"""How one tensor of Megatron's is made of Hugging Face's, and taken apart again."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_npu.checkpoints.model import EMBEDDING
from megatron_npu.settings.architecture import Architecture

OUTPUT = "output_layer.weight"


@dataclass(frozen=True)
class Names:
    """A family's names for its modules. Those of a layer follow `layer`, with its number."""

    embedding: str = "model.embed_tokens"
    final_norm: str = "model.norm"
    layer: str = "model.layers.{}."
    attention_norm: str = "input_layernorm"
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    projection: str = "self_attn.o_proj"
    mlp_norm: str = "post_attention_layernorm"
    fc1: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")
    fc2: str = "mlp.down_proj"
    router: str = ""
    positions: str = ""
    embedding_norm: str = ""
    # One tensor for queries, keys and values holds them head by head, and not one after another.
    qkv_by_head: bool = False
    # Weights are [inputs, outputs].
    transposed: bool = False


class Link(NamedTuple):
    ours: str
    theirs: tuple[str, ...]
    rows: tuple[int, ...]  # of each part, as Megatron orients it
    columns: tuple[int, ...] = ()
    groups: int = 1  # Megatron takes rows from each part in turn, this many times
    transposed: bool = False
    place: tuple[int, ...] = ()  # the layer and the expert
    counts: tuple[int, ...] = ()

    @property
    def shape(self) -> tuple[int, ...]:
        return sum(self.rows), *self.columns

    @property
    def their_shapes(self) -> list[tuple[int, ...]]:
        rows = self.rows if len(self.theirs) > 1 else [sum(self.rows)]
        return [(n, *self.columns)[:: -1 if self.transposed else 1] for n in rows]

    def join(self, tensors: Sequence[Tensor]) -> Tensor:
        parts: Sequence[Tensor] = [x.t() if self.transposed else x for x in tensors]
        if len(self.rows) == 1:
            return parts[0]
        parts = parts if len(parts) > 1 else parts[0].split(self.rows)
        return torch.cat([x.unflatten(0, (self.groups, -1)) for x in parts], 1).flatten(0, 1)

    def split(self, tensor: Tensor) -> list[Tensor]:
        pieces = tensor.unflatten(0, (self.groups, -1)).split(
            [n // self.groups for n in self.rows], 1
        )
        parts = [piece.flatten(0, 1) for piece in pieces]
        parts = [torch.cat(parts)] if len(parts) > len(self.theirs) else parts
        return [(x.t() if self.transposed else x).contiguous() for x in parts]


def links(names: Names, model: Architecture) -> Iterator[Link]:
    """`model` is in the spelling of `architecture.computed_by`."""
    hidden, vocabulary = (model["hidden_size"],), (model["valid_vocab_size"],)
    yield Link(EMBEDDING, (f"{names.embedding}.weight",), vocabulary, hidden)
    if model["untie_embeddings_and_output_weights"]:
        yield Link(OUTPUT, ("lm_head.weight",), vocabulary, hidden)
    if names.positions:
        ours, rows = "embedding.position_embeddings.weight", (model["max_position_embeddings"],)
        yield Link(ours, (f"{names.positions}.weight",), rows, hidden)
    if names.embedding_norm:
        yield from _norm(model, "embedding.word_embeddings.norm.", names.embedding_norm)
    yield from _norm(model, "decoder.final_layernorm.", names.final_norm)
    for layer in range(model["num_layers"]):
        for link in (*_attention(names, model), *_mlp(names, model)):
            yield link._replace(
                ours=f"decoder.layers.{link.ours}",
                theirs=tuple(names.layer.format(layer) + name for name in link.theirs),
                place=(layer, *link.place),
                counts=(model["num_layers"], *link.counts),
            )


def _norm(model: Architecture, ours: str, theirs: str, width: str = "hidden_size") -> list[Link]:
    kinds = ("weight", "bias") if model["normalization"] == "LayerNorm" else ("weight",)
    return [Link(ours + kind, (f"{theirs}.{kind}",), (model[width],)) for kind in kinds]


def _linear(names: Names, module: Link, has_bias: bool) -> Iterator[Link]:
    def of(kind: str) -> Link:
        theirs = tuple(f"{name}.{kind}" for name in module.theirs)
        return module._replace(ours=f"{module.ours}.{kind}", theirs=theirs)

    yield of("weight")._replace(transposed=names.transposed)
    if has_bias:
        yield of("bias")._replace(columns=())


def _attention(names: Names, model: Architecture) -> Iterator[Link]:
    hidden, groups = model["hidden_size"], model["num_query_groups"]
    queries, keys = (
        heads * model["kv_channels"] for heads in (model["num_attention_heads"], groups)
    )
    qkv = Link("self_attention.linear_qkv", names.qkv, (queries, keys, keys), (hidden,), groups)
    if names.qkv_by_head:  # as Megatron's
        qkv = qkv._replace(rows=(queries + 2 * keys,), groups=1)
    projection = Link("self_attention.linear_proj", (names.projection,), (hidden,), (queries,))
    yield from _norm(model, f"{qkv.ours}.layer_norm_", names.attention_norm)
    yield from _linear(names, qkv, model["add_qkv_bias"])
    yield from _linear(names, projection, model["add_dense_bias"])
    for x in "qk" if model["qk_layernorm"] else "":
        yield from _norm(
            model, f"self_attention.{x}_layernorm.", f"self_attn.{x}_norm", "kv_channels"
        )


def _mlp(names: Names, model: Architecture) -> Iterator[Link]:
    hidden, experts = model["hidden_size"], model["num_experts"]
    width = model["moe_ffn_hidden_size" if experts else "ffn_hidden_size"]
    modules = [
        Link("mlp.linear_fc1", names.fc1, (width,) * len(names.fc1), (hidden,)),
        Link("mlp.linear_fc2", (names.fc2,), (hidden,), (width,)),
    ]
    if experts:
        yield Link("mlp.router.weight", (f"{names.router}.weight",), (experts,), (hidden,))
        modules = [
            module._replace(
                ours=module.ours.replace("mlp.", "mlp.experts.experts."),
                theirs=tuple(name.format(expert) for name in module.theirs),
                place=(expert,),
                counts=(experts,),
            )
            for expert in range(experts)
            for module in modules
        ]
    norm = "pre_mlp_layernorm." if experts else "mlp.linear_fc1.layer_norm_"
    yield from _norm(model, norm, names.mlp_norm)
    for module in modules:
        yield from _linear(names, module, model["add_bias_linear"])
