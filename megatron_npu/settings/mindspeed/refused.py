"""MindSpeed's flags, and its values of Megatron's flags, for features that we lack."""

from megatron_npu import compat
from megatron_npu.settings.mindspeed.corpus import HOSTS
from megatron_npu.settings.mindspeed.flag import Flag

# For each feature: what its flags are for, the nearest alternative, and their names.
_FEATURES = (
    (
        "For a file of MindSpeed's chat templates.",
        "Give --chat-template a Jinja template.",
        "prompt_type_path",
    ),
    ("For DPO.", HOSTS, "is_pairwise_dataset dpo_loss_type"),
    (
        "For cutting each batch of conversations to its longest.",
        "The nearest is --no-pad-to-seq-lengths.",
        "cut_max_seqlen",
    ),
    (
        "For LongCat's layers.",
        "The nearest model is DeepSeek-V3.",
        "num_zero_experts enable_mla_scale_kv_lora enable_mla_scale_q_lora",
    ),
    (
        "For DeepSeek-V4's layers.",
        "The nearest model is DeepSeek-V3.2, with --enable-dsa-indexer.",
        "o_lora_rank o_groups sliding_window_size n_hash_layers enable_mhc use_triton_mhc hc_mult "
        "rope_factor compress_rope_theta compress_ratios kv_compress max_batch_size "
        "original_seq_len mtp_spec",
    ),
    (
        "For DualPipeV.",
        "The nearest is --num-layers-per-virtual-pipeline-stage with --moe-fb-overlap.",
        "schedules_method",
    ),
    (
        "For 2D tensor parallelism.",
        "Use --tensor-model-parallel-size alone, with --sequence-parallel.",
        "tp_2d tp_x tp_y",
    ),
    (
        "For quantized training.",
        "Atlas A2 and A3 have no fp8 or fp4, so train in bf16.",
        "fp8_reuse_quantized_weight qat_scheme",
    ),
    (
        "For LongRoPE or dynamic RoPE.",
        "The nearest is --position-embedding-type yarn.",
        "longrope_freqs_type long_factor short_factor long_mscale short_mscale dynamic_factor",
    ),
    (
        "For DeepSeek-V2's losses that balance devices and communication.",
        "The nearest is --moe-router-load-balancing-type seq_aux_loss alone.",
        "moe_device_level_aux_loss_coeff moe_comm_aux_loss_coeff",
    ),
    (
        "For Hunyuan's layers that share keys and values.",
        "The nearest is --group-query-attention.",
        "cla_share_factor share_kvstates",
    ),
    (
        "For the layers of Phi-MoE, MiniCPM or PLM.",
        "Without it you get the nearest model, which is another one.",
        "add_output_layer_bias scale_depth fc_type",
    ),
    (
        "For LU-LoRA.",
        "The nearest is plain LoRA, with --lora-target-modules.",
        "lu_lora_lr lu_lora_lr_ratio lu_lora_final_layer_index",
    ),
    (
        "For MindIO's repair of memory errors.",
        "--enable-high-availability repairs those without it.",
        "enable_hbmfault_repair",
    ),
)
REFUSED = tuple(
    Flag(name, meaning, nearest, is_refused=True)
    for meaning, nearest, names in _FEATURES
    for name in names.split()
)

REFUSED_VALUES = {
    "--context-parallel-algo": {
        "mamba_cp_algo": "Is for Mamba, which we lack. The nearest is a gated delta net.",
        "adaptive_cp_algo": "Schedules a ring by its mask. The nearest is megatron_cp_algo.",
        "hybrid_adaptive_cp_algo": "Schedules a ring by its mask. The nearest is hybrid_cp_algo.",
    },
    "--moe-router-load-balancing-type": {
        "group_limited_greedy": "Chooses DeepSeek-V2's router. The nearest is seq_aux_loss with "
        "--moe-router-pre-softmax and --moe-router-group-score-topk 1.",
        "sparsemixer_topk": "Chooses Phi-MoE's router. The nearest is aux_loss.",
    },
    "--moe-router-score-function": {
        "sqrtsoftplus": "Needs Megatron 0.18 or later. Before that, the nearest is sigmoid."
    },
    "--position-embedding-type": {"deepseek4": "Chooses DeepSeek-V4's RoPE. The nearest is rope."},
    "--tokenizer-type": {
        "MagistralTokenizer": "Chooses Mistral's own tokenizer. Use PretrainedFromHF, with "
        "--tokenizer-name-or-path."
    },
}
NATIVE_VALUES = {"sqrtsoftplus": compat.HAS_SQRTSOFTPLUS}
