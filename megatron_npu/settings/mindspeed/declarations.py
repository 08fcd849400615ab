"""The flags of MindSpeed-LLM's launch scripts that we translate. Their order matters."""

from typing import Any

from megatron_npu.settings.mindspeed import (
    attention,
    corpus,
    layout,
    memory,
    overlap,
    rope,
    spellings,
)
from megatron_npu.settings.mindspeed.flag import Flag
from megatron_npu.settings.mindspeed.idle import IDLE
from megatron_npu.settings.mindspeed.refused import REFUSED
from megatron_npu.settings.options.option import flag_of


def _alias(name: str, meaning: str, target: str, type: Any = None) -> Flag:
    return Flag(
        name, meaning, f"It becomes {flag_of(target)}.", type, spellings.alias(name, target)
    )


def _in_fp32(name: str, meaning: str) -> Flag:
    here = "It becomes --moe-router-dtype fp32."
    return Flag(name, meaning, here, translate=spellings.router_in_fp32)


def _of_chunks(name: str, meaning: str, type: Any) -> Flag:
    here = "The fused loss works in chunks. Beside MTP it becomes --mtp-mem-efficient-logits."
    return Flag(name, meaning, here, type, memory.chunked_loss)


def _of_indexer(name: str, meaning: str, target: str, type: Any = None) -> Flag:
    needs = attention.needs("enable_dsa_indexer", "It needs --enable-dsa-indexer.")
    return Flag(name, meaning, f"It sets the config's `dsa_indexer_{target}`.", type, needs)


def _of_delta_net(name: str, meaning: str, here: str) -> Flag:
    return Flag(name, meaning, here, int, attention.has_a_delta_net)


def _of_masks(name: str) -> Flag:
    meaning = "Says whether context parallelism may take each document for causal."
    here = "Attention is causal within each document for either type, and no document is padded."
    return Flag(name, meaning, here, str, attention.mask_type(name))


def _of_yarn(name: str, meaning: str, field: str, type: Any = float) -> Flag:
    return Flag(name, meaning, f"It sets the config's `{field}`.", type, rope.needs_a_type)


def _of_corpus(name: str, meaning: str, type: Any = None) -> Flag:
    here = "It is passed on to `megatron-npu preprocess`."
    return Flag(name, meaning, here, type, corpus.passed_on(name))


def _of_overlap(name: str, meaning: str) -> Flag:
    here = "With sequence parallelism it becomes --tp-comm-overlap, which runs on MC2."
    return Flag(name, meaning, here, translate=overlap.tensor_parallel)


_TRANSLATED = (
    _alias("moe_intermediate_size", "Sets an expert's width.", "moe_ffn_hidden_size", int),
    _alias("shared_expert_gate", "Gates the shared experts' output.", "moe_shared_expert_gate"),
    _alias("partial_rotary_factor", "Turns a part of each head.", "rotary_percent", float),
    _alias("use_glm_rope", "Pairs neighbouring channels in RoPE.", "rotary_interleaved"),
    _alias("npu_deterministic", "Makes runs repeat bit for bit.", "use_deter_comp"),
    _alias("swiglu_limit", "Clamps SwiGLU's inputs.", "activation_func_clamp_value", float),
    _alias("o2_gradient", "Accumulates gradients in bf16.", "grad_reduce_in_bf16"),
    _of_chunks("loss_compute_mode", "Computes the loss whole or in chunks.", str),
    _of_chunks("loss_chunk_size", "Sets the size of those chunks.", int),
    _of_chunks("output_layer_slice_num", "Runs the output layer in slices.", int),
    Flag(
        "gemm_gradient_accumulation_fusion",
        "Adds the experts' weight gradients straight to the gradient buffer.",
        "It turns gradient accumulation fusion on, for all layers.",
        translate=memory.accumulated_in_place,
    ),
    Flag(
        "o2_optimizer",
        "Keeps Adam's moments in bf16.",
        "It becomes --use-precision-aware-optimizer with bf16 moments.",
        translate=memory.moments_in_bf16,
    ),
    Flag(
        "query_pre_attn_scalar",
        "Divides attention's scores by the square root of this number.",
        "It sets the config's `softmax_scale`.",
        float,
        spellings.softmax_scale,
    ),
    Flag(
        "interleave_sliding_window",
        "Gives every other layer a window of this many keys.",
        "From Megatron 0.15 it becomes --sliding-window and --window-attn-skip-freq 2.",
        int,
        attention.every_other_window,
    ),
    Flag(
        "enable_dsa_indexer",
        "Adds the indexer of DeepSeek's sparse attention.",
        "From Megatron 0.19 it becomes --experimental-attention-variant dsa with the sparse loss, "
        "and with MindSpeed's defaults for the indexer's flags.",
        translate=attention.sparse,
    ),
    _of_indexer("index_topk", "Sets how many keys a query keeps.", "topk", int),
    _of_indexer("index_n_heads", "Sets the number of the indexer's heads.", "n_heads", int),
    _of_indexer("index_head_dim", "Sets their size.", "head_dim", int),
    _of_indexer("indexer_loss_coeff", "Weights the indexer's loss.", "loss_coeff", float),
    _of_indexer("index_topk_freq", "Has this many layers share their keys.", "topk_freq", int),
    _of_indexer("index_skip_topk_offset", "Says where that starts.", "skip_topk_offset", int),
    _of_indexer("apply_rope_no_in_complex", "Gives the indexer MLA's RoPE.", "rope_interleaved"),
    _of_indexer("no_use_sparse_c8_indexer", "Skips the Hadamard rotation.", "rotate_activation"),
    Flag(
        "index_share_for_mtp_iteration",
        "Has all MTP layers attend to the keys that the first has chosen.",
        "It is refused for more than one such layer.",
        translate=attention.share_among_predictions,
    ),
    _of_delta_net(
        "full_attention_interval",
        "Gives all but every Nth layer a gated delta net.",
        "With qwen3_next_spec it becomes --linear-attention-freq.",
    ),
    _of_delta_net(
        "mamba_d_conv",
        "Sets the width of that net's convolution.",
        "It becomes --linear-conv-kernel-dim.",
    ),
    _of_delta_net("mamba_expand", "Widens a Mamba layer.", "A gated delta net takes only 1."),
    _of_masks("attention_mask_type"),
    _of_masks("cp_attention_mask_type"),
    Flag(
        "sparse_mode",
        "Tells the attention kernel the form of its mask.",
        "Attention chooses the mode that gives the same mask. Those above 4 are refused.",
        int,
        attention.sparse_mode,
    ),
    Flag(
        "moe_tp_extend_ep",
        "Gives the tensor-parallel ranks experts of their own.",
        "It multiplies --expert-model-parallel-size by their number, and sets "
        "--expert-tensor-parallel-size 1.",
        translate=layout.experts_over_tensor_ranks,
    ),
    Flag(
        "ulysses_degree_in_cp",
        "Sets how many ranks of hybrid_cp_algo trade heads.",
        "It becomes --hierarchical-context-parallel-sizes.",
        int,
        layout.ulysses_degree,
    ),
    Flag(
        "disable_gloo_group",
        "Makes no process groups over Gloo.",
        "It becomes --disable-gloo-process-groups, unless the distributed optimizer saves in the "
        "torch format.",
        translate=layout.without_gloo,
    ),
    Flag(
        "first_k_dense_replace",
        "Makes this many first layers of an MoE model dense, or none for -1.",
        "It becomes a --moe-layer-freq with zeros for those layers.",
        int,
        spellings.first_layers_dense,
    ),
    Flag(
        "noop_layers",
        "Lists the empty layers that even out the pipeline stages.",
        "It becomes a smaller --num-layers and a --num-layer-list or, with virtual stages and "
        "from Megatron 0.13, a --pipeline-model-parallel-layout.",
        spellings.indices,
        spellings.without_empty_layers,
    ),
    Flag(
        "n_shared_experts",
        "Sets the number of shared experts, through which every token passes.",
        "It becomes their total width, as --moe-shared-expert-intermediate-size.",
        int,
        spellings.shared_experts,
    ),
    Flag(
        "norm_topk_prob",
        "Makes the weights of a token's chosen experts sum to one.",
        "That is Megatron's default, so it only turns --moe-router-pre-softmax off.",
        translate=spellings.normalized_weights,
    ),
    Flag(
        "seq_aux",
        "Computes the load-balancing loss for each sequence.",
        "It becomes --moe-router-load-balancing-type seq_aux_loss.",
        translate=spellings.loss_per_sequence,
    ),
    _in_fp32("router_gating_in_fp32", "Computes the router's logits in fp32."),
    _in_fp32("topk_softmax_in_fp32", "Computes the router's softmax and top k in fp32."),
    _in_fp32("moe_revert_type_after_topk", "Keeps the router's scores in fp32 for the top k."),
    Flag(
        "rope_scaling_type",
        "Chooses the kind of RoPE scaling to which --rope-scaling-factor applies.",
        "`llama3` becomes --use-rope-scaling. `yarn` is for MLA: the factor becomes "
        "--rotary-scaling-factor, and before Megatron 0.14 the two mscales must be equal. Other "
        "kinds are refused.",
        str,
        rope.scaling,
    ),
    _of_yarn(
        "rope_scaling_original_max_position_embeddings",
        "Gives the context length that the model had before RoPE scaling extended it.",
        "original_max_position_embeddings",
        int,
    ),
    Flag(
        "original_max_position_embeddings",
        "Gives that length for Llama 3's scaling.",
        "There it must be 8192.",
        int,
        rope.original_context,
    ),
    Flag("low_freq_factor", "Shapes Llama 3's scaling.", "It must be 1.", float, rope.llama3_shape),
    Flag("high_freq_factor", "Shapes it too.", "It must be 4.", float, rope.llama3_shape),
    _of_yarn("beta_fast", "Bounds YaRN's ramp at high frequencies.", "beta_fast"),
    _of_yarn("beta_slow", "Bounds YaRN's ramp at low frequencies.", "beta_slow"),
    _of_yarn("rope_scaling_mscale", "Sets YaRN's correction of RoPE's magnitude.", "mscale"),
    _of_yarn(
        "rope_scaling_mscale_all_dim",
        "Sets YaRN's correction of the attention scores' magnitude.",
        "mscale_all_dim",
    ),
    Flag(
        "stage",
        "Chooses the kind of post-training.",
        f"`sft` becomes --is-instruction-dataset. Others are refused. {corpus.HOSTS}",
        str,
        corpus.stage,
    ),
    Flag(
        "handler_name",
        "Tokenizes a raw corpus at start-up.",
        "GeneralPretrainHandler, and the instruction handlers for Alpaca's, ShareGPT's and "
        "OpenAI's forms, run `megatron-npu preprocess` once. Other handlers are refused.",
        str,
        corpus.accept,
    ),
    _of_corpus("workers", "Sets the number of processes that tokenize a raw corpus.", int),
    _of_corpus("json_keys", "Names the one field of a raw corpus that is tokenized.", str),
    _of_corpus("append_eod", "Ends each document of a raw corpus with the EOS token."),
    Flag(
        "prompt_type",
        "Names one of MindSpeed's chat templates.",
        "The tokenizer's own template takes its place, or that of --chat-template. Raw "
        "conversations are refused if there is neither.",
        str,
        corpus.prompt_type,
    ),
    Flag(
        "neat_pack",
        "Keeps packed conversations from seeing each other.",
        "It becomes --pack, which always does.",
        translate=lambda args, given: setattr(args, "pack", True),
    ),
    Flag(
        "no_pad_to_seq_lengths",
        "Pads a micro-batch only to its longest conversation.",
        "It becomes --variable-seq-lengths, except beside virtual stages on an NPU.",
        translate=corpus.variable_lengths,
    ),
    Flag(
        "swap_attention",
        "Keeps attention's activations in host memory until the backward pass.",
        "From Megatron 0.16 it becomes --fine-grained-activation-offloading of qkv_linear, "
        "core_attn and attn_proj. Without full recomputation, --recompute-num-layers becomes "
        "--recompute-mlp-num-layers.",
        translate=memory.swapped_attention,
    ),
    Flag(
        "moe_zero_memory",
        "Drops most of an MoE layer's activations, at level0 or level1.",
        "At either level the MoE layers are recomputed, which keeps less.",
        str,
        memory.zero_memory,
    ),
    Flag(
        "recompute_mla_up_proj",
        "Recomputes MLA's up-projections.",
        "It adds mla_up_proj to --recompute-modules, unless whole layers are recomputed.",
        translate=memory.recomputed_up_projections,
    ),
    Flag(
        "mla_swap_core_attn_out",
        "Keeps the output of MLA's attention in host memory.",
        "From Megatron 0.16 it becomes --fine-grained-activation-offloading of core_attn and "
        "attn_proj.",
        translate=memory.swapped_attention_output,
    ),
    Flag(
        "moe_fb_overlap",
        "Overlaps an MoE layer's all-to-all with another micro-batch's forward or backward pass.",
        "It becomes --overlap-moe-expert-parallel-comm and --delay-wgrad-compute. Where Megatron "
        "cannot run those, a notice says why, and it counts as --moe-alltoall-overlap-comm.",
        translate=overlap.between_micro_batches,
    ),
    Flag(
        "moe_alltoall_overlap_comm",
        "Overlaps an MoE layer's all-to-all with the experts' GEMMs.",
        "It becomes --moe-shared-expert-overlap and, from Megatron 0.18, "
        "--overlap-dispatch-backward-with-experts-wgrad.",
        translate=overlap.within_a_layer,
    ),
    _of_overlap("use_ascend_mc2", "Fuses tensor-parallel GEMMs with their collectives."),
    _of_overlap("use_ascend_coc", "Overlaps tensor-parallel GEMMs with their collectives."),
)

FLAGS = (*_TRANSLATED, *IDLE, *REFUSED)

# Those that are options of ours under the same name.
IMPLEMENTED = (
    "add_rmsnorm_offset",
    "context_parallel_algo",
    "enable_mg2hf_convert",
    "enable_thinking",
    "enable_recompute_layers_per_pp_rank",
    "fix_router",
    "fix_sub_seq_length",
    "hf_save_dir",
    "init_norm_weight_in_fp32",
    "map_keys",
    "moe_permutation_async_comm",
    "mtp_mem_efficient_logits",
    "no_shared_storage",
    "no_shuffle",
    "output_logit_softcapping",
    "pack",
    "pad_to_multiple_of",
    "padded_samples",
    "tokenizer_name_or_path",
    "use_fused_rmsnorm",
    "use_fused_rotary_pos_emb",
    "use_fused_swiglu",
)
