"""The MoE models of Qwen1.5 and Qwen2."""

from megatron_npu.checkpoints.huggingface import modules
from megatron_npu.checkpoints.huggingface.families._llama_like import FIELDS, FIXED_ARGUMENTS
from megatron_npu.checkpoints.huggingface.families._qwen import MOE_FIELDS, QwenMoe
from megatron_npu.checkpoints.huggingface.links import Link
from megatron_npu.settings.architecture import Architecture


class Qwen2Moe(QwenMoe):
    """Qwen2 with experts, and with a shared one whose output has a gate."""

    model_type = "qwen2_moe"
    class_name = "Qwen2MoeForCausalLM"
    fixed_arguments = FIXED_ARGUMENTS | {"add_qkv_bias": True, "moe_shared_expert_gate": True}
    fields = (
        FIELDS
        | MOE_FIELDS
        | {
            "add_qkv_bias": "qkv_bias",
            "moe_shared_expert_intermediate_size": "shared_expert_intermediate_size",
        }
    )

    def moe_links(self, model: Architecture) -> list[Link]:
        ours, theirs = "mlp.shared_experts.gate_weight", "mlp.shared_expert_gate.weight"
        gate = Link(ours, (theirs,), (1,), (model["hidden_size"],))
        return [
            *super().moe_links(model),
            *modules.shared_experts(model, "mlp.shared_expert"),
            gate,
        ]


FAMILY = Qwen2Moe(order=11)
