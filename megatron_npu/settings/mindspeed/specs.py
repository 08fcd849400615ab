"""MindSpeed-LLM's layer specs, as the flags that build the same layers from Megatron's own."""

from argparse import Namespace

from megatron_npu.log import notice
from megatron_npu.settings import variants
from megatron_npu.settings.mindspeed import attention
from megatron_npu.settings.mindspeed.spellings import Given, Refusal
from megatron_npu.settings.options import get

_PACKAGE = "mindspeed_llm."
TRANSLATED = ("bailing", "deepseek", "gemma2", "minicpm", "qwen2_moe", "qwen3", "qwen3_next")
REFUSED = {
    "deepseek4": "We lack DeepSeek-V4's layers. The nearest is deepseek_spec.",
    "longcat": "We lack LongCat's layers. The nearest is deepseek_spec.",
    "mamba": "Mamba exists only as CUDA kernels. The nearest is qwen3_next_spec.",
    "minimax": "Its norm of queries and keys spans all heads. The nearest is qwen3_spec.",
}
OTHERS = "Our flags cannot express its layer. Without --spec they give the nearest."


def translate(args: Namespace, given: Given) -> None:
    if not (get(args, "spec") and args.spec[0].startswith(_PACKAGE)):
        return
    name = args.spec[0].rpartition(".")[2].removesuffix("_spec")
    if name not in TRANSLATED or args.spec[1:] != ["layer_spec"]:
        raise Refusal(REFUSED.get(name, OTHERS))
    is_latent = name in ("deepseek", "minicpm")
    if is_latent != bool(args.multi_latent_attention):
        raise Refusal(f"{'Add' if is_latent else 'Leave out'} --multi-latent-attention.")
    if name == "qwen3_next":
        attention.delta_net(args, given)
        args.attention_output_gate = True
    elif "full_attention_interval" in given:
        raise Refusal("--full-attention-interval needs qwen3_next_spec.")
    if is_latent and not args.q_lora_rank and variants.of(args) is None:
        args.mla_plain_query = True
    notice(f"Megatron's own layers take the place of {name}_spec, and compute the same.")
    args.spec = None
