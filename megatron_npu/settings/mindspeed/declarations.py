"""The flags that MindSpeed-LLM's launch scripts use and Megatron lacks; order matters."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from megatron_npu import compat
from megatron_npu.settings.mindspeed import corpus, rope, spellings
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


def _refused(name: str, meaning: str, here: str, type: Any = None) -> Flag:
    return Flag(name, meaning, here, type, is_refused=True)


def _of_yarn(name: str, meaning: str, field: str, type: Any = float) -> Flag:
    return Flag(name, meaning, f"The config's `{field}`.", type, rope.needs_a_type)


def _of_corpus(name: str, meaning: str, type: Any = None) -> Flag:
    return Flag(name, meaning, "Passed on to `preprocess`.", type, corpus.passed_on(name))


_SAME = "Results are the same."
_CONVERT = "Run `megatron-npu convert` once, and name its output with --load."
_NO_DSA = "Nothing here has sparse attention. Leave its flags out to train with dense MLA."

FLAGS = (
    Flag(
        "first_k_dense_replace",
        "Keeps the first layers dense, or none for -1.",
        "A --moe-layer-freq with zeros for them.",
        int,
        spellings.first_layers_dense,
    ),
    Flag(
        "noop_layers",
        "Names empty layers that pad the pipeline's stages.",
        "A smaller --num-layers, and a --num-layer-list. With virtual stages, from Megatron 0.13, "
        "a --pipeline-model-parallel-layout.",
        spellings.indices,
        spellings.without_empty_layers,
    ),
    Flag(
        "n_shared_experts",
        "Counts the experts that every token takes.",
        "That many experts' width as --moe-shared-expert-intermediate-size.",
        int,
        spellings.shared_experts,
    ),
    Flag(
        "norm_topk_prob",
        "Makes the chosen experts' weights sum to one.",
        "Megatron's default. It turns --moe-router-pre-softmax off.",
        translate=spellings.normalized_weights,
    ),
    Flag(
        "seq_aux",
        "Computes the balancing loss for each sequence.",
        "--moe-router-load-balancing-type seq_aux_loss.",
        translate=spellings.loss_per_sequence,
    ),
    Flag(
        "router_gating_in_fp32",
        "Computes the router's logits in fp32.",
        "--moe-router-dtype fp32.",
        translate=lambda args, given: setattr(args, "moe_router_dtype", "fp32"),
    ),
    Flag(
        "rope_scaling_type",
        "Says what --rope-scaling-factor means.",
        "`llama3` is --use-rope-scaling. `yarn`, for MLA, makes it --rotary-scaling-factor, and "
        "before Megatron 0.14 needs equal mscales. Others are refused.",
        str,
        rope.scaling,
    ),
    _of_yarn(
        "rope_scaling_original_max_position_embeddings",
        "Gives the context before its extension.",
        "original_max_position_embeddings",
        int,
    ),
    _of_yarn("beta_fast", "Bounds YaRN's ramp at high frequencies.", "beta_fast"),
    _of_yarn("beta_slow", "Bounds YaRN's ramp at low frequencies.", "beta_slow"),
    _of_yarn("rope_scaling_mscale", "Corrects YaRN's magnitude.", "mscale"),
    _of_yarn("rope_scaling_mscale_all_dim", "Corrects it in all dimensions.", "mscale_all_dim"),
    Flag(
        "handler_name",
        "Tokenizes a raw corpus at start-up.",
        "GeneralPretrainHandler runs `megatron-npu preprocess` once. Others are refused.",
        str,
        corpus.accept,
    ),
    _of_corpus("workers", "Counts the processes that do so.", int),
    _of_corpus("json_keys", "Names the one field that they read.", str),
    _of_corpus("append_eod", "Has them end each document with the EOS."),
    Flag(
        "swap_optimizer",
        "Parks the optimizer's state on the host.",
        f"{_SAME} It stays on the device, at 12 bytes a parameter over the data-parallel ranks.",
    ),
    Flag(
        "reuse_fp32_param",
        "Lets bf16 weights share storage with their main copies.",
        f"{_SAME} It takes 2 more bytes a parameter, over the data-parallel ranks.",
    ),
    Flag(
        "gemm_gradient_accumulation_fusion",
        "Adds the experts' gradients straight to the buffer.",
        "That is on unless --no-gradient-accumulation-fusion turns it off.",
    ),
    Flag("moe_alltoall_overlap_comm", "Hides the experts' exchange behind their work.", _SAME),
    Flag("moe_fb_overlap", "Hides it behind another micro-batch's pass.", _SAME),
    Flag("use_ascend_coc", "Overlaps products with their collectives.", f"{_SAME} See --use-mc2."),
    Flag("coc_fused_kernel", "Does that in one kernel.", f"{_SAME} See --use-mc2."),
    Flag("mla_fa_without_pad", "Leaves MLA's values unpadded.", "Attention decides that itself."),
    Flag("mtp_mem_efficient_logits", "Saves memory in multi-token prediction.", _SAME),
    _refused("enable_hf2mg_convert", "Converts Hugging Face weights at start-up.", _CONVERT),
    _refused("model_type_hf", "Names their family.", "`convert` reads it from config.json.", str),
    _refused("enable_dsa_indexer", "Adds the indexer of DeepSeek's sparse attention.", _NO_DSA),
    _refused("index_topk", "Counts the keys that the indexer keeps.", _NO_DSA, int),
    _refused("indexer_loss_coeff", "Weighs the indexer's loss.", _NO_DSA, float),
    _refused("use_sparse_flash_attn", "Runs the sparse attention's kernel.", _NO_DSA),
)

# Values of Megatron's own flags. A module's name counts by its package.
REFUSED_VALUES = {
    "--spec": {
        "mindspeed_llm": "Names a layer of MindSpeed's. Leave it out: flags such as --qk-layernorm "
        "and --multi-latent-attention define the layer."
    },
    "--moe-router-load-balancing-type": {
        "pai_megatron_aux_loss": "Routes by a softmax over all experts, with a balancing loss. The "
        "nearest is aux_loss with --moe-router-pre-softmax.",
        "sparsemixer_topk": "Is Phi-MoE's router. The nearest is aux_loss.",
    },
    "--moe-router-score-function": {
        "sqrtsoftplus": "Came to Megatron in 0.18. Before that, the nearest is sigmoid."
    },
    "--position-embedding-type": {"deepseek4": "Is DeepSeek-V4's RoPE. The nearest is rope."},
    "--tokenizer-type": {"MagistralTokenizer": "Is Mistral's own. Use PretrainedFromHF."},
}
NATIVE_VALUES = {"sqrtsoftplus": compat.HAS_SQRTSOFTPLUS}

# Those that are options of ours under the same name.
IMPLEMENTED = (
    "add_rmsnorm_offset",
    "context_parallel_algo",
    "moe_permutation_async_comm",
    "no_shared_storage",
    "tokenizer_name_or_path",
    "use_fused_rmsnorm",
    "use_fused_rotary_pos_emb",
    "use_fused_swiglu",
)
