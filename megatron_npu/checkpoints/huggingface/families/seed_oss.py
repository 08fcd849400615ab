"""Seed-OSS."""

from typing import ClassVar

from megatron_npu.checkpoints.huggingface.families._llama_like import FIELDS, LlamaLike


class SeedOss(LlamaLike):
    """Llama with a switch for each of attention's biases, and with dropout before each residual."""

    model_type = "seed_oss"
    class_name = "SeedOssForCausalLM"
    fields = FIELDS | {
        "add_qkv_bias": "attention_bias",
        "add_dense_bias": "attention_out_bias",
        "hidden_dropout": "residual_dropout",
    }
    required_values: ClassVar = {"mlp_bias": False}


FAMILY = SeedOss(order=12)
