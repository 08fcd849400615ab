"""The flags of attention that no config has a field for."""

import math
from typing import Any

from megatron_npu.errors import OptionError, UnsupportedError
from megatron_npu.log import notice
from megatron_npu.settings import options
from megatron_npu.training.data_flags import pads_on_the_left


def check_attention_flags(args: Any) -> None:
    _choose_loader_mask(args)
    if options.value(args, "use_partial_rope"):
        if getattr(args, "rotary_percent", 1) not in (0.5, 1):
            raise OptionError("--use-partial-rope means --rotary-percent 0.5. Leave one out.")
        args.rotary_percent, args.rotary_interleaved = 0.5, True
    if options.value(args, "square_alibi_mask") and not options.value(args, "fill_neg_inf"):
        raise UnsupportedError(
            "--square-alibi-mask alone would let each token see those after it. Add "
            "--fill-neg-inf, or leave it out."
        )
    reach = options.value(args, "pre_tockens")
    window = options.value(args, "sliding_window")
    if reach is not None and reach < min((args.seq_length or 0) - 1, window or math.inf):
        raise UnsupportedError(
            f"--pre-tockens {reach} would skip blocks of keys that the mask shows. For a window, "
            f"pass --sliding-window {reach}; otherwise leave it out."
        )


def _choose_loader_mask(args: Any) -> None:
    """Our attention is causal without a mask, so the loader builds one only if it says more."""
    is_reset = getattr(args, "reset_attention_mask", False)
    args.create_attention_mask_in_dataloader = is_reset or pads_on_the_left(args)
    is_pipelined = getattr(args, "pipeline_model_parallel_size", 1) > 1
    if args.create_attention_mask_in_dataloader and is_pipelined:
        notice(
            "the batch's attention mask works only on the stages to which the script gives it. "
            "megatron_npu.pretrain_gpt gives it to all; NVIDIA's scripts skip the middle ones."
        )
