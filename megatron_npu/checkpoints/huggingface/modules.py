"""The links for each kind of module in Megatron's GPT, of which a family assembles its model.

Each function knows Megatron's keys and shapes, and takes Hugging Face's names for the same modules,
without `.weight` or `.bias`. Within a decoder layer, both sides' names leave out the layer's
prefix. `model` is always the result of `architecture.computed_by`.
"""

from dataclasses import replace

from megatron_npu.checkpoints.formats.stored import EMBEDDING, OUTPUT
from megatron_npu.checkpoints.huggingface.links import Link
from megatron_npu.settings.architecture import Architecture, has_gates

LM_HEAD = "lm_head.weight"


def word_embeddings(model: Architecture, theirs: str) -> list[Link]:
    """The word embedding, and the output layer unless it shares the embedding's weight."""
    rows, columns = (model["valid_vocab_size"],), (model["hidden_size"],)
    links = [Link(EMBEDDING, (f"{theirs}.weight",), rows, columns)]
    if model["untie_embeddings_and_output_weights"]:
        links.append(Link(OUTPUT, (LM_HEAD,), rows, columns))
    return links


def final_norm(model: Architecture, theirs: str) -> list[Link]:
    """The norm after the last decoder layer."""
    return norm(model, "decoder.final_layernorm.", theirs)


def norm(model: Architecture, our_prefix: str, theirs: str, width: int | None = None) -> list[Link]:
    """A norm's gain and, for LayerNorm, its bias. The default width is the hidden size.

    `our_prefix` includes its separator, because a norm that is fused into a linear layer has keys
    such as `linear_qkv.layer_norm_weight`.
    """
    kinds = ("weight", "bias") if model["normalization"] == "LayerNorm" else ("weight",)
    rows = (width or model["hidden_size"],)
    return [Link(our_prefix + kind, (f"{theirs}.{kind}",), rows) for kind in kinds]


def linear(
    ours: str,
    theirs: tuple[str, ...],
    *,
    outputs: tuple[int, ...],
    inputs: int,
    has_bias: bool,
    groups: int = 1,
    transposed: bool = False,
) -> list[Link]:
    """A linear layer's weight and bias. `outputs` has the size of each projection that it fuses."""
    weights = tuple(f"{name}.weight" for name in theirs)
    links = [Link(f"{ours}.weight", weights, outputs, (inputs,), groups, transposed)]
    if has_bias:
        biases = tuple(f"{name}.bias" for name in theirs)
        links.append(Link(f"{ours}.bias", biases, outputs, groups=groups))
    return links


def attention(
    model: Architecture,
    *,
    input_norm: str,
    qkv: tuple[str, ...],
    projection: str,
    qkv_by_head: bool = False,
    transposed: bool = False,
) -> list[Link]:
    """Multi-head or grouped-query attention, with the norm before it.

    `qkv` names three projections or one. A single one holds all queries, then all keys and then all
    values, unless `qkv_by_head` says that it is ordered head by head, as Megatron's is.
    """
    hidden, groups = model["hidden_size"], model["num_query_groups"]
    queries = model["num_attention_heads"] * model["kv_channels"]
    keys = values = groups * model["kv_channels"]
    return [
        *norm(model, "self_attention.linear_qkv.layer_norm_", input_norm),
        *linear(
            "self_attention.linear_qkv",
            qkv,
            outputs=(queries + keys + values,) if qkv_by_head else (queries, keys, values),
            inputs=hidden,
            has_bias=model["add_qkv_bias"],
            groups=1 if qkv_by_head else groups,
            transposed=transposed,
        ),
        *linear(
            "self_attention.linear_proj",
            (projection,),
            outputs=(hidden,),
            inputs=queries,
            has_bias=model["add_dense_bias"],
            transposed=transposed,
        ),
    ]


def qk_norms(model: Architecture, *, query: str, key: str) -> list[Link]:
    """The norms of each head's query and key, as `--qk-layernorm` adds them."""
    return [
        *norm(model, "self_attention.q_layernorm.", query, model["kv_channels"]),
        *norm(model, "self_attention.k_layernorm.", key, model["kv_channels"]),
    ]


def feed_forward(
    model: Architecture,
    ours: str,
    *,
    width: int,
    fc1: tuple[str, ...],
    fc2: str,
    transposed: bool = False,
) -> list[Link]:
    """The two linear layers of an MLP or of an expert. If it is gated, `fc1` has the gate first."""
    hidden, has_bias = model["hidden_size"], model["add_bias_linear"]
    return [
        *linear(
            f"{ours}.linear_fc1",
            fc1,
            outputs=(width, width) if has_gates(model) else (width,),
            inputs=hidden,
            has_bias=has_bias,
            transposed=transposed,
        ),
        *linear(
            f"{ours}.linear_fc2",
            (fc2,),
            outputs=(hidden,),
            inputs=width,
            has_bias=has_bias,
            transposed=transposed,
        ),
    ]


def shared_experts(model: Architecture, theirs: str) -> list[Link]:
    """The shared experts of an MoE layer, if it has any, which are one MLP on both sides."""
    if not (width := model["moe_shared_expert_intermediate_size"]):
        return []
    fc1, fc2 = (f"{theirs}.gate_proj", f"{theirs}.up_proj"), f"{theirs}.down_proj"
    return feed_forward(model, "mlp.shared_experts", width=width, fc1=fc1, fc2=fc2)


def post_norms(model: Architecture, *, attention: str, mlp: str) -> list[Link]:
    """The norms of each sublayer's output, as `--post-norm` adds them."""
    return norm(model, "post_attn_norm.", attention) + norm(model, "post_mlp_layernorm.", mlp)


def dense_mlp(
    model: Architecture,
    *,
    input_norm: str,
    fc1: tuple[str, ...],
    fc2: str,
    transposed: bool = False,
) -> list[Link]:
    """The MLP of a dense layer, with the norm before it."""
    width = model["ffn_hidden_size"]
    return [
        *norm(model, "mlp.linear_fc1.layer_norm_", input_norm),
        *feed_forward(model, "mlp", width=width, fc1=fc1, fc2=fc2, transposed=transposed),
    ]


def moe_mlp(
    model: Architecture, *, input_norm: str, router: str, fc1: tuple[str, ...], fc2: str
) -> list[Link]:
    """The router and the routed experts of an MoE layer, with the norm before them.

    The names in `fc1` and `fc2` have `{}` in the place of the expert's number.
    """
    experts = model["num_experts"]
    links = [
        Link("mlp.router.weight", (f"{router}.weight",), (experts,), (model["hidden_size"],)),
        *norm(model, "pre_mlp_layernorm.", input_norm),
    ]
    for expert in range(experts):
        weights = feed_forward(
            model,
            "mlp.experts.experts",
            width=model["moe_ffn_hidden_size"],
            fc1=tuple(name.format(expert) for name in fc1),
            fc2=fc2.format(expert),
        )
        links += [replace(link, index=(expert,), counts=(experts,)) for link in weights]
    return links
