"""The third stage: decide the arguments that follow from a checked command line.

Each resolver reads only what the user gave and returns its decisions, so their order does not
matter. The caller stores them in `args`, where Megatron reads them.
"""

import importlib.util
import math
import re
from argparse import Namespace
from typing import TypedDict

from megatron_npu import compat
from megatron_npu.log import notice
from megatron_npu.settings import moe, options, tokenizer
from megatron_npu.settings.check import profiles_with_the_backend
from megatron_npu.settings.mindspeed import corpus
from megatron_npu.settings.options import get
from megatron_npu.settings.options.option import flag_of


class Decisions(TypedDict, total=False):
    """Every argument that we may set for the user, but for those of `checkpoints.source`."""

    async_save: bool
    async_strategy: str
    backend_profile: bool
    barrier_with_L1_time: bool
    ckpt_format: str
    create_attention_mask_in_dataloader: bool
    eval_interval: int
    eval_iters: int
    gradient_accumulation_fusion: bool
    init_model_with_meta_device: bool
    lora_target_modules: list[str] | None
    micro_batch_size: int
    moe_router_load_balancing_type: str | list[str]
    moe_router_pre_softmax: bool
    num_distributed_optimizer_instances: int
    padded_vocab_size: int
    profile: bool
    rotary_interleaved: bool
    rotary_percent: float
    save_interval: int
    split: str
    tokenizer_model: str
    tokenizer_name_or_path: str
    tokenizer_type: str
    transformer_impl: str
    use_distributed_optimizer: bool
    use_pytorch_profiler: bool
    use_torch_fsdp2: bool


def resolve(args: Namespace) -> Decisions:
    _warn_of_idle_settings(args)
    decisions: Decisions = {}
    for resolver in RESOLVERS:
        decisions.update(resolver(args))
    return decisions


def is_sharded(args: object) -> bool:
    """Whether the run uses PyTorch's FSDP, the first or the second."""
    return bool(get(args, "use_torch_fsdp2") or get(args, "use_fsdp1"))


def uses_megatrons_fsdp(args: object) -> bool:
    return bool(get(args, "use_custom_fsdp") or get(args, "use_megatron_fsdp"))


def pads_on_the_left(args: object) -> bool:
    is_padded = options.value(args, "is_instruction_dataset")
    return is_padded and options.value(args, "tokenizer_padding_side") == "left"


def _legacy_models(args: Namespace) -> Decisions:
    if not get(args, "use_legacy_models"):
        return {}
    if (args.transformer_impl, args.ckpt_format) != ("local", "torch"):
        notice("--use-legacy-models implies --transformer-impl local and --ckpt-format torch.")
    return {"transformer_impl": "local", "ckpt_format": "torch"}


def _router(args: Namespace) -> Decisions:
    if moe.asks_for_softmax_topk(args):
        kind = moe.in_the_form_of_its_balancing(args, "none")
        return {"moe_router_load_balancing_type": kind, "moe_router_pre_softmax": True}
    if get(args, "use_legacy_models"):  # as its router works, and as Megatron demands for a top 1
        return {"moe_router_pre_softmax": args.moe_router_topk == 1}
    return {}


def _warn_of_idle_settings(args: Namespace) -> None:
    for name in ("hetero_parallel", "hetero_parallel_cp", "module_layouts"):
        if get(args, name):
            notice(
                f"{name} applies only to a module that the script wraps in "
                "megatron_npu.mixed_layout.Encoder. A GPT has none, and keeps the run's layout."
            )
    buffers = get(args, "hccl_group_buffer") or {}
    if "dp" in buffers and "dp_cp" not in buffers:
        notice("Gradients travel on the group dp_cp, which --hccl-group-buffer does not name.")
    is_core = not (get(args, "use_legacy_models") or get(args, "spec"))
    if is_core and get(args, "apply_residual_connection_post_layernorm"):
        notice(
            "Megatron's core layers ignore --apply-residual-connection-post-layernorm, so this "
            "model's residuals start before the norm. Only --use-legacy-models has the other kind."
        )
    if get(args, "pack") and not get(args, "is_instruction_dataset"):
        notice("--pack is for --is-instruction-dataset. Plain text always fills its sequences.")
    is_chat = get(args, "is_instruction_dataset")
    if get(args, "no_shuffle") and not is_chat:
        notice("As in MindSpeed, --no-shuffle is for conversations. Plain text is shuffled.")
    if get(args, "fix_sub_seq_length") and (is_chat or not get(args, "reset_attention_mask")):
        notice("As in MindSpeed, --fix-sub-seq-length is for --reset-attention-mask on plain text.")
    elif (period := get(args, "fix_sub_seq_length")) and period > (args.seq_length or period):
        notice("As in MindSpeed, a --fix-sub-seq-length above --seq-length has no effect.")
    if get(args, "fix_router"):
        notice("Under --fix-router the model does not learn to route. It is for measuring only.")
    is_raw = corpus.has_raw(args)
    for name in ("chat_template", "map_keys", "enable_thinking", "skip_bad_records"):
        if get(args, name) is not options.default(name) and not is_raw:
            notice(f"{flag_of(name)} has no effect here, since it is for a raw corpus.")
    if get(args, "sft") and get(args, "num_experts"):
        notice(
            "The padding of --sft data enters the router's losses. That of "
            "--is-instruction-dataset does not."
        )


def _profiling(args: Namespace) -> Decisions:
    """Move `--profile` to an argument of ours, so that Megatron starts no profiler as well."""
    if not profiles_with_the_backend(args):
        return {}
    return {"backend_profile": True, "profile": False, "use_pytorch_profiler": False}


def _loader_mask(args: Namespace) -> Decisions:
    """Our attention is causal without a mask, so the loader builds one only if it says more."""
    is_needed = bool(get(args, "reset_attention_mask") or pads_on_the_left(args))
    is_packed = get(args, "pack") and get(args, "is_instruction_dataset")
    return {"create_attention_mask_in_dataloader": is_needed and not is_packed}


def _fine_tuning(args: Namespace) -> Decisions:
    """Fill in what Megatron would demand of a run on conversations, so that it needs few flags."""
    if not get(args, "is_instruction_dataset"):
        return {}
    steps = args.train_iters or args.train_samples or 1  # so that only the end saves and evaluates
    decisions: Decisions = {}
    if args.micro_batch_size is None:
        decisions["micro_batch_size"] = 1
    if args.save and args.save_interval is None:
        decisions["save_interval"] = steps
    if args.eval_interval is None:
        decisions["eval_interval"] = steps
    if args.split is None and any(map(corpus.is_raw, args.data_path or ())):
        decisions["split"] = "100,0,0"
    if args.eval_iters and _holds_nothing_out(args, decisions.get("split", args.split)):
        notice("No data is held out, so nothing is evaluated. --split would hold some out.")
        decisions["eval_iters"] = 0
    return decisions


def _holds_nothing_out(args: Namespace, split: str | None) -> bool:
    if split is not None:
        return not any(map(float, re.findall(r"[.0-9]+", split)[1:]))
    return bool(args.train_data_path) and not (args.valid_data_path or args.test_data_path)


def _partial_rope(args: Namespace) -> Decisions:
    if not get(args, "use_partial_rope"):
        return {}
    return {"rotary_percent": 0.5, "rotary_interleaved": True}


def _tokenizer(args: Namespace) -> Decisions:
    """So a checkpoint's arguments name a tokenizer that upstream Megatron can load."""
    if (name := get(args, "tokenizer_name_or_path")) is None:
        return {}
    return {
        "tokenizer_type": tokenizer.MEGATRONS,
        "tokenizer_model": name,
        "tokenizer_name_or_path": name,
    }


def pad_vocabulary(args: Namespace) -> Decisions:
    """A published model's vocabulary is neither its tokenizer's size nor always a round number."""
    valid = get(args, "valid_vocab_size")
    if not valid or get(args, "padded_vocab_size") is not None:
        return {}
    ranks = args.tensor_model_parallel_size
    multiple = 1 if valid % ranks == 0 else ranks * args.make_vocab_size_divisible_by
    return {"padded_vocab_size": math.ceil(valid / multiple) * multiple}


def _high_availability(args: Namespace) -> Decisions:
    if not get(args, "enable_high_availability"):
        return {}
    return {
        "use_distributed_optimizer": True,
        "num_distributed_optimizer_instances": 2,
        "barrier_with_L1_time": False,  # with which the update would wait for every rank
    }


def _fsdp(args: Namespace) -> Decisions:
    if not is_sharded(args):
        if not get(args, "init_model_with_meta_device") or uses_megatrons_fsdp(args):
            return {}
        notice("Without FSDP a rank holds all its weights, so they are built on its device.")
        return {"init_model_with_meta_device": False}
    if get(args, "gradient_accumulation_fusion"):
        notice("FSDP owns the gradients, so gradient accumulation fusion is off.")
    if args.ckpt_format != "torch_dcp" and args.save:
        notice("FSDP saves --ckpt-format torch_dcp, which `megatron-npu convert` reads.")
    return {
        "use_torch_fsdp2": True,  # for FSDP1 too: it is Megatron's way to our wrapper
        "gradient_accumulation_fusion": False,
        "ckpt_format": "torch_dcp",
    }


def _async_save(args: Namespace) -> Decisions:
    """From 0.17 on Megatron saves in the background through a package of NVIDIA's."""
    asks_for_the_package = get(args, "async_save") and get(args, "async_strategy") == "nvrx"
    if not asks_for_the_package or importlib.util.find_spec("nvidia_resiliency_ext"):
        return {}
    if compat.HAS_OWN_ASYNC_SAVE:
        notice("--async-save uses Megatron's own writer, as --async-strategy mcore does.")
        return {"async_strategy": "mcore"}
    notice("--async-save is off, so training waits for each save. It works up to Megatron 0.19.")
    return {"async_save": False}


def _lora(args: Namespace) -> Decisions:
    """A word of the flag may hold several names, separated by commas."""
    option = options.OPTIONS["lora_target_modules"]
    return {"lora_target_modules": option.check(get(args, option.name))}


RESOLVERS = (
    _legacy_models,
    _router,
    _profiling,
    _loader_mask,
    _fine_tuning,
    _partial_rope,
    _tokenizer,
    pad_vocabulary,
    _high_availability,
    _fsdp,
    _async_save,
    _lora,
)
