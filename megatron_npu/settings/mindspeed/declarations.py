"""The flags that MindSpeed-LLM's launch scripts use and Megatron lacks; order matters."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from megatron_npu import compat
from megatron_npu.settings.mindspeed import corpus, memory, overlap, rope, spellings
from megatron_npu.settings.options.option import flag_of


@dataclass(frozen=True)
class Flag:
    name: str
    meaning: str
    here: str  # what becomes of it, or the nearest alternative
    type: Callable[[str], Any] | None = None  # None for a switch
    translate: Callable[[Any, dict[str, Any]], None] | None = None
    is_refused: bool = False

    @property
    def spelling(self) -> str:
        return flag_of(self.name)

    @property
    def status(self) -> str:
        return "Translated" if self.translate else "Refused" if self.is_refused else "No effect"

    @property
    def help(self) -> str:
        return f"{self.meaning} {self.status} here. {self.here}"


def _refused(name: str, meaning: str, here: str, type: Any = None) -> Flag:
    return Flag(name, meaning, here, type, is_refused=True)


def _of_yarn(name: str, meaning: str, field: str, type: Any = float) -> Flag:
    return Flag(name, meaning, f"It sets the config's `{field}`.", type, rope.needs_a_type)


def _of_corpus(name: str, meaning: str, type: Any = None) -> Flag:
    here = "It is passed on to `megatron-npu preprocess`."
    return Flag(name, meaning, here, type, corpus.passed_on(name))


def _of_overlap(name: str, meaning: str) -> Flag:
    here = "With sequence parallelism it becomes --tp-comm-overlap, which runs on MC2."
    return Flag(name, meaning, here, translate=overlap.tensor_parallel)


_SAME = "Results are the same without it."
_LOADS_DIRECTLY = "--load reads a Hugging Face folder as it is, and writes no converted copy."
_NO_DSA = "megatron_npu has no sparse attention. Leave its flags out to train with dense MLA."

FLAGS = (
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
    Flag(
        "router_gating_in_fp32",
        "Computes the router's logits in fp32.",
        "It becomes --moe-router-dtype fp32.",
        translate=lambda args, given: setattr(args, "moe_router_dtype", "fp32"),
    ),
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
    Flag(
        "prompt_type",
        "Names one of MindSpeed's chat templates.",
        "The tokenizer's own template takes its place, or that of --chat-template. Raw "
        "conversations are refused if there is neither.",
        str,
        corpus.prompt_type,
    ),
    _refused(
        "prompt_type_path",
        "Names a file of MindSpeed's chat templates.",
        "Give --chat-template a Jinja template.",
        str,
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
        "full_shuffle_instruction_dataset",
        "Shuffles the conversations anew in each epoch.",
        "That always happens.",
    ),
    _refused("is_pairwise_dataset", "Says that the data has pairs of answers.", corpus.HOSTS),
    _refused("dpo_loss_type", "Chooses DPO's loss.", corpus.HOSTS, str),
    Flag(
        "gemm_gradient_accumulation_fusion",
        "Adds the experts' weight gradients straight to the gradient buffer.",
        "That always happens, unless --no-gradient-accumulation-fusion turns it off.",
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
        "moe_zero_memory_num_layers",
        "Limits level1 of --moe-zero-memory to some layers.",
        "All MoE layers are recomputed.",
        int,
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
    Flag(
        "coc_fused_kernel",
        "Has --use-ascend-coc run a GEMM and its collective as one kernel.",
        "MC2 always does.",
    ),
    Flag(
        "mla_fa_without_pad",
        "Passes MLA's values to the attention kernel without padding them to the keys' width.",
        _SAME,
    ),
    Flag("enable_hf2mg_convert", "Converts Hugging Face weights at start-up.", _LOADS_DIRECTLY),
    Flag(
        "mg_save_dir",
        "Names the folder for the weights converted at start-up.",
        _LOADS_DIRECTLY,
        str,
    ),
    Flag(
        "model_type_hf",
        "Names the family of the Hugging Face weights to convert.",
        "It is read from their config.json.",
        str,
    ),
    Flag(
        "only_convert_last_checkpoint",
        "Has --enable-mg2hf-convert export only at the end.",
        "It always does, and `megatron-npu convert` exports any other checkpoint.",
    ),
    _refused("enable_dsa_indexer", "Adds the indexer of DeepSeek's sparse attention.", _NO_DSA),
    _refused("index_topk", "Sets how many keys sparse attention keeps for a query.", _NO_DSA, int),
    _refused(
        "indexer_loss_coeff", "Weights the loss of sparse attention's indexer.", _NO_DSA, float
    ),
    _refused("use_sparse_flash_attn", "Runs sparse attention on its fused kernel.", _NO_DSA),
)

# Values of Megatron's own flags. A module's name counts by its package.
REFUSED_VALUES = {
    "--spec": {
        "mindspeed_llm": "Names one of MindSpeed's layer specs. Leave it out: flags such as "
        "--qk-layernorm and --multi-latent-attention define the layer."
    },
    "--moe-router-load-balancing-type": {
        "pai_megatron_aux_loss": "Routes by a softmax over all experts, with a balancing loss. The "
        "nearest is aux_loss with --moe-router-pre-softmax.",
        "sparsemixer_topk": "Chooses Phi-MoE's router. The nearest is aux_loss.",
    },
    "--moe-router-score-function": {
        "sqrtsoftplus": "Needs Megatron 0.18 or later. Before that, the nearest is sigmoid."
    },
    "--position-embedding-type": {"deepseek4": "Chooses DeepSeek-V4's RoPE. The nearest is rope."},
    "--tokenizer-type": {
        "MagistralTokenizer": "Chooses Mistral's own tokenizer. Use PretrainedFromHF."
    },
}
NATIVE_VALUES = {"sqrtsoftplus": compat.HAS_SQRTSOFTPLUS}

# Those that are options of ours under the same name.
IMPLEMENTED = (
    "add_rmsnorm_offset",
    "context_parallel_algo",
    "enable_mg2hf_convert",
    "enable_thinking",
    "enable_recompute_layers_per_pp_rank",
    "hf_save_dir",
    "map_keys",
    "moe_permutation_async_comm",
    "mtp_mem_efficient_logits",
    "no_shared_storage",
    "output_logit_softcapping",
    "pack",
    "pad_to_multiple_of",
    "padded_samples",
    "tokenizer_name_or_path",
    "use_fused_rmsnorm",
    "use_fused_rotary_pos_emb",
    "use_fused_swiglu",
)
