"""The first generation of Gemma."""

from typing import ClassVar

from megatron_npu.checkpoints.huggingface.families._llama_like import (
    ATTENTION_BIAS,
    FIELDS,
    FIXED_ARGUMENTS,
    LlamaLike,
)
from megatron_npu.checkpoints.huggingface.family import EXACT_GELU, TANH_GELU


class Gemma(LlamaLike):
    """Llama with GeGLU, a scaled embedding and norms whose gain is 1 + w, under the same names."""

    model_type = "gemma"
    class_name = "GemmaForCausalLM"
    fixed_arguments = FIXED_ARGUMENTS | {
        "geglu": True,
        "input_embeds_norm": True,
        "apply_layernorm_1p": True,
    }
    fields = FIELDS | ATTENTION_BIAS
    activations: ClassVar = {
        "gelu_pytorch_tanh": TANH_GELU,
        "gelu_new": TANH_GELU,
        "gelu": EXACT_GELU,
    }
    required_values: ClassVar[dict[str, object]] = {"use_bidirectional_attention": False}
    known_fields: ClassVar[tuple[str, ...]] = ("hidden_activation",)  # which Transformers ignores


FAMILY = Gemma(order=6)
