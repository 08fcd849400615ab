"""gpt-oss."""

from dataclasses import replace
from typing import ClassVar

from megatron_npu.checkpoints.huggingface import modules
from megatron_npu.checkpoints.huggingface.families._llama_like import (
    FIELDS,
    FIXED_ARGUMENTS,
    LlamaLike,
)
from megatron_npu.checkpoints.huggingface.links import Link
from megatron_npu.settings.architecture import Architecture


class GptOss(LlamaLike):
    """Attention with sinks, biases everywhere, and experts with a clamped GLU."""

    model_type = "gpt_oss"
    class_name = "GptOssForCausalLM"
    fixed_arguments = FIXED_ARGUMENTS | {
        "add_bias_linear": True,
        "bias_gelu_fusion": False,
        "glu_linear_offset": 1.0,
        "softmax_type": "learnable",
    }
    fields = FIELDS | {
        "activation_func_clamp_value": "swiglu_limit",
        "moe_ffn_hidden_size": "intermediate_size",
        "moe_router_topk": "num_experts_per_tok",
        "num_experts": "num_local_experts",
    }
    activations: ClassVar = {"silu": {"quick_geglu": True}}
    required_values: ClassVar = {"attention_bias": True, "swiglu_alpha": 1.702}
    known_fields = ("experts_per_token",)  # OpenAI's name for num_experts_per_tok
    windows = "by layer"

    def attention_links(self, model: Architecture) -> list[Link]:
        ours, heads = "self_attention.core_attention.softmax_offset", model["num_attention_heads"]
        return [*super().attention_links(model), Link(ours, ("self_attn.sinks",), (heads,))]

    def moe_links(self, model: Architecture) -> list[Link]:
        """Each tensor holds all experts, and has the gate's and the other channels in turn."""
        experts, hidden = model["num_experts"], model["hidden_size"]
        width = model["moe_ffn_hidden_size"]
        ours, first, second = "mlp.experts.experts.linear_", "gate_up_proj", "down_proj"
        of_an_expert = [
            Link(f"{ours}fc1.weight", (first,), (width, width), (hidden,), their_groups=width),
            Link(f"{ours}fc1.bias", (f"{first}_bias",), (width, width), their_groups=width),
            Link(f"{ours}fc2.weight", (second,), (hidden,), (width,)),
            Link(f"{ours}fc2.bias", (f"{second}_bias",), (hidden,)),
        ]
        return [
            *modules.norm(model, "pre_mlp_layernorm.", "post_attention_layernorm"),
            *modules.linear(
                "mlp.router", ("mlp.router",), outputs=(experts,), inputs=hidden, has_bias=True
            ),
            *(
                replace(
                    link,
                    theirs=(f"mlp.experts.{link.theirs[0]}",),
                    transposed=bool(link.columns),
                    index=(expert,),
                    counts=(experts,),
                    stacks_experts=True,
                )
                for link in of_an_expert
                for expert in range(experts)
            ),
        ]


FAMILY = GptOss(order=18)
