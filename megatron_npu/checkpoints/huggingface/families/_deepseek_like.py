"""What DeepSeek's models and GLM-4.5 share: their MoE layers, and multi-token prediction (MTP)."""

from megatron_npu.checkpoints.huggingface import modules
from megatron_npu.checkpoints.huggingface.families._llama_like import LlamaLike
from megatron_npu.checkpoints.huggingface.family import Config, ParsedConfig, refuse
from megatron_npu.checkpoints.huggingface.links import Link
from megatron_npu.settings.architecture import Architecture, is_moe_layer

MOE_FIELDS = {
    "num_experts": "n_routed_experts",
    "moe_router_topk": "num_experts_per_tok",
    "moe_ffn_hidden_size": "moe_intermediate_size",
    "moe_router_topk_scaling_factor": "routed_scaling_factor",
}
_MTP_FIELD = "num_nextn_predict_layers"


class DeepSeekLike(LlamaLike):
    """Some dense layers, and then layers with routed experts in groups and with shared ones."""

    # A group is scored by the sum of this many of its best experts.
    experts_that_score_a_group: int

    def read_config(self, config: ParsedConfig) -> Architecture:
        arguments = super().read_config(config) | self.read_groups(config)
        layers, dense = arguments["num_layers"], config.first_k_dense_replace
        if not (config.n_routed_experts and config.num_experts_per_tok) or dense >= layers:
            refuse("first_k_dense_replace or n_routed_experts", "a model without experts")
        if dense > 0:
            arguments["moe_layer_freq"] = [int(layer >= dense) for layer in range(layers)]
        if shared := config.n_shared_experts:
            arguments["moe_shared_expert_intermediate_size"] = shared * config.moe_intermediate_size
        return arguments | {"moe_router_dtype": "fp32"}

    def read_groups(self, config: ParsedConfig) -> Architecture:
        """Return the arguments that limit a token to some groups of experts, if the model does."""
        groups, chosen = config.n_group or 1, config.topk_group or 1
        if chosen >= groups:
            return {}
        arguments = {"moe_router_num_groups": groups, "moe_router_group_topk": chosen}
        if self.experts_that_score_a_group != config.num_experts_per_tok // chosen:  # Megatron's
            arguments["moe_router_group_score_topk"] = self.experts_that_score_a_group
        return arguments

    def write_config(self, arguments: Architecture, config: Config) -> None:
        super().write_config(arguments, config)
        if not arguments["num_experts"]:
            config["n_routed_experts"] = 0
            return
        layers = range(arguments["num_layers"])
        shared = arguments["moe_shared_expert_intermediate_size"] or 0
        config |= {
            "first_k_dense_replace": sum(not is_moe_layer(arguments, layer) for layer in layers),
            "n_shared_experts": shared // arguments["moe_ffn_hidden_size"],
            "n_group": arguments["moe_router_num_groups"] or 1,
            "topk_group": arguments["moe_router_group_topk"] or 1,
            "routed_scaling_factor": float(arguments["moe_router_topk_scaling_factor"] or 1),
        }

    def moe_links(self, model: Architecture) -> list[Link]:
        links = modules.moe_mlp(
            model,
            input_norm="post_attention_layernorm",
            router="mlp.gate",
            fc1=("mlp.experts.{}.gate_proj", "mlp.experts.{}.up_proj"),
            fc2="mlp.experts.{}.down_proj",
        )
        if model["moe_router_enable_expert_bias"]:
            theirs = ("mlp.gate.e_score_correction_bias",)
            links.append(Link("mlp.router.expert_bias", theirs, (model["num_experts"],)))
        return links + modules.shared_experts(model, "mlp.shared_experts")


class DeepSeekV3Like(DeepSeekLike):
    """With sigmoid scores, a bias for the choice of experts, and MTP layers after the others."""

    experts_that_score_a_group = 2

    def read_config(self, config: ParsedConfig) -> Architecture:
        # Megatron makes the chosen experts' weights sum to one, unless there is only one.
        if bool(config.norm_topk_prob) != ((config.num_experts_per_tok or 2) > 1):
            refuse("norm_topk_prob", config.norm_topk_prob)
        arguments = super().read_config(config)
        if layers := getattr(config, _MTP_FIELD, None) or getattr(config, "num_mtp_layers", None):
            arguments["mtp_num_layers"] = layers
        routing = {"moe_router_score_function": "sigmoid", "moe_router_enable_expert_bias": True}
        return arguments | routing

    def write_config(self, arguments: Architecture, config: Config) -> None:
        super().write_config(arguments, config)
        config.pop("num_mtp_layers", None)
        config[_MTP_FIELD] = arguments["mtp_num_layers"] or 0
        config["norm_topk_prob"] = arguments.get("moe_router_topk", 2) > 1

    def prediction_links(self, model: Architecture) -> list[Link]:
        hidden = model["hidden_size"]
        return [
            *modules.norm(model, "enorm.", "enorm"),
            *modules.norm(model, "hnorm.", "hnorm"),
            Link("eh_proj.weight", ("eh_proj.weight",), (hidden,), (2 * hidden,)),
            *modules.norm(model, "final_layernorm.", "shared_head.norm"),
        ]

    def copies(self, model: Architecture) -> dict[str, str]:
        embedding = "model.embed_tokens.weight"
        head = modules.LM_HEAD if model["untie_embeddings_and_output_weights"] else embedding
        copies = {}
        for depth in range(model["mtp_num_layers"] or 0):
            prefix = self.layer_prefix.format(model["num_layers"] + depth)
            copies[f"{prefix}embed_tokens.weight"] = embedding
            copies[f"{prefix}shared_head.head.weight"] = head
        return copies
