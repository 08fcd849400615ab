"""What a rehearsal makes up, because it reads no file and computes no value."""

import functools
from argparse import Namespace
from collections.abc import Callable
from typing import Any

import numpy
import torch
from megatron.core.datasets.gpt_dataset import GPTDataset
from megatron.core.transformer.moe.moe_utils import get_capacity
from megatron.core.transformer.moe.router import TopKRouter
from torch import Tensor

from megatron_npu.backends.redirect import assign
from megatron_npu.errors import OptionError
from megatron_npu.features.documents import is_packed
from megatron_npu.patching.patcher import wrapped
from megatron_npu.rehearsal.device import values
from megatron_npu.rehearsal.request import Request
from megatron_npu.settings.mindspeed.corpus import BLENDS
from megatron_npu.settings.options import get

STEPS = 2
# Arguments that name a file or a service, or that would end or interrupt the first steps.
_UNSET = (
    *BLENDS,
    *("data_args_path", "per_split_data_args_path", "data_cache_path"),
    *("per_dataset_sequences_path", "phase_transition_iterations"),
    *("load", "save", "pretrained_checkpoint", "lora_load", "ckpt_step"),
    *("non_persistent_ckpt_type", "non_persistent_save_interval"),
    *("tokenizer_model", "tokenizer_name_or_path", "vocab_file", "merge_file"),
    *("tensorboard_dir", "wandb_project", "config_logger_dir", "run_workload_inspector_server"),
    *("exit_interval", "exit_duration_in_mins", "rampup_batch_size", "step_batch_size_schedule"),
    *("moe_routing_trace_path", "result_rejected_tracker_filename", "flight_recorder_dump_path"),
    *("dump_param_to_param_group_map", "logits_save_directory", "logits_save_dir"),
    *("save_params_interval", "save_activations_interval", "save_tokens_per_expert_interval"),
    *("save_wgrads_interval", "save_dgrads_interval", "triton_autotune_record_path"),
)
_SWITCHED_OFF = (
    *("is_instruction_dataset", "full_validation", "multiple_validation_sets", "finetune"),
    *("dataloader_fast_cache_load", "dataloader_defer_npy_index_mmap"),
    *("async_save", "exit_on_missing_checkpoint", "auto_detect_ckpt_format"),
    *("backend_profile", "profile", "record_memory_history", "log_progress", "log_throughput"),
    *("enable_one_logger", "enable_ft_package", "adlr_autoresume", "no_shared_storage"),
    *("enable_mg2hf_convert", "hf_save_dir"),
)


def check(args: Namespace, request: Request) -> None:
    """Refuse a skew or a document length that cannot apply to this job."""
    has_documents = args.reset_attention_mask or args.reset_position_ids or is_packed(args)
    if request.document_length and not has_documents:
        raise OptionError(
            "--document-length has no effect without --pack, --reset-attention-mask or "
            "--reset-position-ids. Leave it out."
        )
    if request.routing_skew == 1:
        return
    ranks = args.expert_model_parallel_size
    if not args.num_experts or ranks == 1:
        raise OptionError("--routing-skew needs experts on several ranks. Leave it out.")
    most = min(ranks, args.num_experts / args.moe_router_topk)
    if request.routing_skew > most:
        raise OptionError(f"--routing-skew is at most {most:g} for this job's experts.")


def replace_files(args: Namespace, vocabulary: int, scratch: str) -> None:
    """Change validated arguments so that the job reads no file, and writes only in `scratch`."""
    args.reset_attention_mask |= is_packed(args)  # which attends in the same way
    for names, value in ((_UNSET, None), (_SWITCHED_OFF, False)):
        vars(args).update({name: value for name in names if get(args, name)})
    args.mock_data, args.split, args.num_workers = True, "1,0,0", 0
    args.tokenizer_type, args.vocab_size, args.padded_vocab_size = "NullTokenizer", 2, vocabulary
    args.eval_iters, args.eval_interval = 0, 10 * STEPS
    if not args.train_samples:
        args.train_iters = max(args.train_iters or 0, STEPS + 1)
    if args.lr is None:
        args.lr = args.min_lr
    if get(args, "enable_high_availability"):  # which insists on a place for its rescue
        args.save, args.save_interval = scratch, 10 * STEPS


def make_up_documents(length: int) -> None:
    """Have each sample be made of documents of this length."""

    def sample(original: Callable[..., Any], self: GPTDataset, index: int) -> Any:
        text, *others = original(self, index)
        is_last = numpy.arange(1, len(text) + 1) % length == 0
        return numpy.where(is_last, self.config.tokenizer.eod, 0), *others

    query = wrapped(GPTDataset._query_document_sample_shuffle_indices, sample)
    assign(GPTDataset, _query_document_sample_shuffle_indices=query)


def make_up_routing(skew: float) -> None:
    """Have each router run as it does, and then give its choice of experts a content."""

    def routing(original: Callable[..., Any], self: TopKRouter, *args: Any, **kwargs: Any) -> Any:
        weights, chosen = original(self, *args, **kwargs)
        values.copy(chosen, routing_map(self.config, len(chosen), skew))
        return weights, chosen

    assign(TopKRouter, routing=wrapped(TopKRouter.routing, routing))


def routing_map(config: Any, tokens: int, skew: float) -> Tensor:
    """Return which experts each token goes to. The first rank's get `skew` times their share."""
    experts, choices = config.num_moe_experts, tokens * config.moe_router_topk
    local = experts // config.expert_model_parallel_size
    own = min(round(skew * choices * local / experts), local * tokens, choices)
    counts = _shared_evenly(own, local) + _shared_evenly(choices - own, experts - local)
    if (factor := config.moe_expert_capacity_factor) is not None:
        capacity = min(get_capacity(choices, experts, factor), tokens)
        is_padded = config.moe_pad_expert_input_to_capacity
        counts = [capacity if is_padded else min(count, capacity) for count in counts]
    return _dealt(tokens, tuple(counts))


def _shared_evenly(total: int, parts: int) -> list[int]:
    return [total // parts + (part < total % parts) for part in range(parts)]


@functools.lru_cache(maxsize=4)
def _dealt(tokens: int, counts: tuple[int, ...]) -> Tensor:
    """Deal the tokens out in turn, so that none goes to an expert twice."""
    experts = numpy.repeat(numpy.arange(len(counts)), counts)
    chosen = numpy.zeros((tokens, len(counts)), dtype=bool)
    chosen[numpy.arange(len(experts)) % tokens, experts] = True
    return torch.from_numpy(chosen)
