"""GLM-4-0414 and GLM-Z1."""

from megatron_npu.checkpoints.huggingface import modules
from megatron_npu.checkpoints.huggingface.families.glm import Glm
from megatron_npu.checkpoints.huggingface.links import Link
from megatron_npu.settings.architecture import Architecture


class Glm4(Glm):
    """GLM with a norm after attention and after the MLP too."""

    model_type = "glm4"
    class_name = "Glm4ForCausalLM"
    fixed_arguments = Glm.fixed_arguments | {"post_norm": True}

    def layer_links(self, model: Architecture, layer: int) -> list[Link]:
        after = modules.post_norms(
            model, attention="post_self_attn_layernorm", mlp="post_mlp_layernorm"
        )
        return super().layer_links(model, layer) + after


FAMILY = Glm4(order=16)
