"""MindSpeed's flags that change no result, and that save no memory which we do not save anyway."""

from megatron_npu.settings.mindspeed.flag import Flag

_SAME = "Results are the same without it."
_KERNEL = "The kernel runs whenever the input is within its limits."
_LOADS_DIRECTLY = "--load reads a Hugging Face folder as it is, and writes no converted copy."
_ALWAYS = "That always happens."

IDLE = (
    # Data and checkpoints.
    Flag(
        "output_prefix",
        "Says where a raw corpus's tokens go.",
        "They go beside the corpus, or under --data-cache-path.",
        str,
    ),
    Flag(
        "overwrite_cache",
        "Tokenizes a raw corpus anew.",
        "That happens whenever the corpus, the tokenizer or a flag has changed.",
    ),
    Flag("full_shuffle_instruction_dataset", "Shuffles the conversations in each epoch.", _ALWAYS),
    Flag(
        "enable_share_memory",
        "Passes the documents' lengths between the stages in shared memory.",
        "Each rank reads them from its own batch.",
    ),
    Flag("enable_hf2mg_convert", "Converts Hugging Face weights at start-up.", _LOADS_DIRECTLY),
    Flag("mg_save_dir", "Names the folder for the converted weights.", _LOADS_DIRECTLY, str),
    Flag(
        "model_type_hf",
        "Names the family of the Hugging Face weights to convert.",
        "It is read from their config.json.",
        str,
    ),
    Flag(
        "hf_cfg_dir",
        "Names a folder with the config.json for an export.",
        "An export writes its own, from the checkpoint's arguments.",
        str,
    ),
    Flag(
        "only_convert_last_checkpoint",
        "Has --enable-mg2hf-convert export only at the end.",
        "It always does, and `megatron-npu convert` exports any other checkpoint.",
    ),
    Flag("lora_ckpt_filter", "Saves only LoRA's adapters.", _ALWAYS),
    Flag("lora_fusion", "Merges LoRA's GEMMs, and overlaps their collectives.", _SAME),
    # Memory.
    Flag(
        "moe_zero_memory_num_layers",
        "Limits level1 of --moe-zero-memory to some layers.",
        "All MoE layers are recomputed.",
        int,
    ),
    Flag(
        "moe_unperm2_mem_optim",
        "Weights the experts' rows before their second GEMM, so that its output is not kept.",
        _ALWAYS,
    ),
    Flag(
        "recompute_in_advance",
        "Recomputes layers while a stage waits for its gradient.",
        "Results are the same without it, and it saves no memory.",
    ),
    Flag(
        "swap_optimizer_times",
        "Sets the number of slices in which --swap-optimizer brings its state to the device.",
        "The slices have a small, fixed size.",
        int,
    ),
    # Communication.
    Flag(
        "coc_fused_kernel",
        "Has --use-ascend-coc run a GEMM and its collective as one kernel.",
        "MC2 always does.",
    ),
    Flag("use_cp_send_recv_overlap", "Overlaps a ring's sends with attention.", _ALWAYS),
    Flag("cp_window_size", "Splits a ring into two levels.", _SAME, int),
    Flag(
        "kv_head_repeat_before_uly_alltoall",
        "Repeats the key heads where Ulysses has more ranks than heads.",
        _ALWAYS,
    ),
    Flag("mla_up_proj_tp_overlap", "Overlaps MLA's all-gathers with its GEMMs.", _SAME),
    Flag("moe_allgather_overlap_comm", "Overlaps the allgather dispatcher's collectives.", _SAME),
    Flag("moe_zerc", "Sends a token once to a rank that has several of its experts.", _SAME),
    Flag("hccl_op_mode", "Chooses the engine on which each group's collectives run.", _SAME, str),
    # Kernels.
    Flag("use_fused_ring_attention_update", "Merges a ring's softmaxes in one kernel.", _KERNEL),
    Flag("use_fused_moe_token_permute_and_unpermute", "Sorts tokens in one kernel.", _KERNEL),
    Flag("use_sparse_flash_attn", "Runs sparse attention on its kernel.", _KERNEL),
    Flag("use_fused_lightning_indexer", "Runs the indexer on its kernel.", _KERNEL),
    Flag("use_fused_lightning_indexer_loss", "Runs the indexer's loss on its kernel.", _KERNEL),
    Flag("use_triton_gdn", "Runs the gated delta net on Triton kernels.", _SAME),
    Flag("use_triton_swiglu_limit", "Runs the clamped SwiGLU on a Triton kernel.", _SAME),
    Flag("mamba_chunk_size", "Sets the length of the gated delta net's chunks.", _SAME, int),
    Flag("mla_fa_without_pad", "Passes MLA's values to the kernel without padding.", _SAME),
    Flag("mla_mm_split", "Splits each of MLA's up-projections into two GEMMs.", _SAME),
    Flag(
        "enable_mla_absorb",
        "Absorbs MLA's up-projection of the keys into the queries.",
        "Sparse attention always does, and dense attention is cheaper without it.",
    ),
    Flag("no_enable_linear_qkv", "Splits the projection of Q, K and V into three GEMMs.", _SAME),
    Flag("rmsnorm_weight_in_fp32", "Computes a gain of 1 + w in fp32.", _ALWAYS),
)
