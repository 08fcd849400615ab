"""BERT's layer specs, which look for Transformer Engine as they are imported."""

from megatron_npu.core.extensions import transformer_engine
from megatron_npu.layers.norms import Norm
from megatron_npu.patching import Patcher
from megatron_npu.releases import Releases


def patch(patcher: Patcher) -> None:
    patcher.supply(
        "megatron.core.models.bert.bert_layer_specs",
        transformer_engine.IS_INSTALLED,
        if_used=transformer_engine.names_for_specs(),
        why="TE specs build our layers",
        releases=Releases(before="0.20"),
    )


def patch_local_spec(patcher: Patcher) -> None:
    """The local spec is a constant, which holds the classes that Megatron had at import."""

    def change() -> None:
        from megatron.core.models.bert.bert_layer_specs import bert_layer_local_spec
        from megatron.core.transformer.dot_product_attention import DotProductAttention

        layer = bert_layer_local_spec.submodules
        patcher.assign(layer, "input_layernorm", Norm)
        patcher.assign(layer, "pre_mlp_layernorm", Norm)
        patcher.assign(layer.self_attention.submodules, "core_attention", DotProductAttention)

    patcher.apply(
        "megatron.core.models.bert.bert_layer_specs.bert_layer_local_spec",
        "replace",
        change,
        why="Fused norms and attention, as the other local specs have",
    )
