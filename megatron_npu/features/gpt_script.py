"""What `-m megatron_npu.pretrain_gpt` runs: a GPT's model, data and loss, for `pretrain`."""

import dataclasses
import functools
import importlib
from collections.abc import Iterator
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig, MockGPTDataset
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.rerun_state_machine import get_rerun_state_machine
from megatron.core.transformer.spec_utils import import_module
from torch import Tensor

from megatron_npu import compat
from megatron_npu.data.instruction_dataset import InstructionDataset
from megatron_npu.errors import SetupError
from megatron_npu.ops.transfer import to_device
from megatron_npu.patching.targets import is_installed
from megatron_npu.settings.exclusions import OUR_SCRIPT
from megatron_npu.settings.options import get

if not is_installed("megatron.training"):
    raise SetupError(
        "megatron.training is not installed. megatron-core's wheels have it from 0.17: run `pip "
        "install --no-deps --ignore-requires-python megatron-core==0.21.0`. For an older release, "
        "put a Megatron-LM checkout on PYTHONPATH."
    )

from megatron.training import arguments, get_args, get_tokenizer
from megatron.training.utils import get_blend_and_blend_per_split

from megatron_npu.features.micro_batch import own_positions

# Fields of the dataset's config whose flags are named otherwise.
_DATASET_FLAGS = {
    "create_attention_mask": "create_attention_mask_in_dataloader",
    "defer_npy_index_mmap": "dataloader_defer_npy_index_mmap",
    "fast_cache_load": "dataloader_fast_cache_load",
    "path_to_cache": "data_cache_path",
    "random_seed": "seed",
    "sequence_length": "seq_length",
}
_INPUTS = ("tokens", "position_ids", "attention_mask", "labels", "loss_mask")


def pretrain_gpt() -> None:
    """Train as the command line says."""
    vars(datasets)["is_distributed"] = True  # Megatron then calls it on every rank
    defaults = {"tokenizer_type": "GPT2BPETokenizer", "megatron_npu_is_our_script": True}
    compat.pretrain(datasets, build_model, forward_step, defaults, OUR_SCRIPT.enforce)


def build_model(pre_process: bool = True, post_process: bool = True, **placement: Any) -> Any:
    """Build this stage's part of the GPT that the arguments describe."""
    args = get_args()
    OUR_SCRIPT.enforce(args)
    config = placement.pop("config", None) or arguments.core_transformer_config_from_args(args)
    if args.use_legacy_models:
        legacy = importlib.import_module("megatron.legacy.model")
        return legacy.GPTModel(config, pre_process=pre_process, post_process=post_process)
    if args.spec is not None:
        spec = import_module(args.spec)
    else:
        use_te = args.transformer_impl == "transformer_engine"
        qk_l2_norm = bool(get(args, "qk_l2_norm"))
        spec = compat.decoder_block_spec(config, use_te, qk_l2_norm, placement.get("vp_stage"))
    if args.mtp_num_layers:
        placement["mtp_block_spec"] = _mtp_spec(config, spec, placement.get("vp_stage"))
    return GPTModel(
        config,
        spec,
        args.padded_vocab_size,
        args.max_position_embeddings,
        pre_process=pre_process,
        post_process=post_process,
        fp16_lm_cross_entropy=args.fp16_lm_cross_entropy,
        share_embeddings_and_output_weights=not args.untie_embeddings_and_output_weights,
        position_embedding_type=args.position_embedding_type,
        rotary_percent=args.rotary_percent,
        rotary_base=args.rotary_base,
        rope_scaling=args.use_rope_scaling,
        rope_scaling_factor=args.rope_scaling_factor,
        seq_len_interpolation_factor=args.rotary_seq_len_interpolation_factor,
        **placement,
    )


def _mtp_spec(config: Any, spec: Any, vp_stage: int | None) -> Any:
    use_te = get_args().transformer_impl == "transformer_engine"
    if not getattr(spec, "layer_specs", True):  # a stage of nothing but the prediction layers
        spec = gpt_layer_specs.get_gpt_decoder_layer_specs(config, use_te)[-1]
    block_spec = gpt_layer_specs.get_gpt_mtp_block_spec
    return block_spec(config, spec, use_te, **compat.stage_keywords(block_spec, vp_stage))


def datasets(sample_counts: list[int], vp_stage: int | None = None) -> Any:
    """Build the training, validation and test sets.

    Every rank reads its own batch, so none is broadcast and every stage has the mask.
    """
    args = get_args()
    flags = {
        field.name: _DATASET_FLAGS.get(field.name, field.name)
        for field in dataclasses.fields(GPTDatasetConfig)
        if field.init
    }
    settings = {name: getattr(args, flag) for name, flag in flags.items() if hasattr(args, flag)}
    settings["blend"], settings["blend_per_split"] = get_blend_and_blend_per_split(args)
    config = GPTDatasetConfig(**settings, tokenizer=get_tokenizer())
    kind = MockGPTDataset if args.mock_data else GPTDataset
    if args.is_instruction_dataset:
        kind = InstructionDataset
    return BlendedMegatronDatasetBuilder(kind, sample_counts, lambda: True, config).build()


def forward_step(
    batches: Iterator[dict[str, Tensor]], model: Any, return_schedule_plan: bool = False
) -> tuple[Any, Any]:
    """Return one micro-batch's loss for each token, and the function that reduces them.

    The combined 1F1B schedule asks for a plan in the place of the losses, and runs it itself.
    """
    tokens, positions, mask, labels, loss_mask = (
        None if x is None else to_device(own_positions(x)) for x in map(next(batches).get, _INPUTS)
    )
    run = model.build_schedule_plan if return_schedule_plan else model
    output = run(tokens, positions, mask, labels=labels, loss_mask=loss_mask)
    return output, functools.partial(_loss, loss_mask)


def _loss(loss_mask: Any, token_losses: Tensor) -> tuple[Tensor, Tensor, dict[str, Any]]:
    total, tokens = (token_losses.float() * loss_mask).sum(), loss_mask.sum()
    if get_args().check_for_nan_in_loss_and_grad:
        for is_bad, what in ((torch.isnan, "NaN"), (torch.isinf, "infinite")):
            validate = get_rerun_state_machine().validate_result
            validate(total, is_bad, message=f"the loss is {what}", fatal=True)
    report: Any = torch.stack([total.detach(), tokens])
    if compat.SCRIPT_REDUCES_THE_LOGGED_LOSS:
        replicas = parallel_state.get_data_parallel_group(with_context_parallel=True)
        torch.distributed.all_reduce(report, group=replicas)
        report = tuple(report)
    group = parallel_state.get_context_parallel_group()
    if compat.SCHEDULE_SCALES_THE_LOSS_FOR_CP and group.size() > 1:
        torch.distributed.all_reduce(tokens, group=group)
    return total, tokens.int(), {"lm loss": report}
