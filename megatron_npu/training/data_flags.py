"""The flags of instruction data."""

from typing import Any

from megatron_npu.errors import OptionError, UnsupportedError
from megatron_npu.settings import options

_FOR_DOCUMENTS = ("mock_data", "eod_mask_loss", "reset_attention_mask", "reset_position_ids", "sft")


def check_data_flags(backend: str, args: Any) -> None:
    if options.value(args, "is_instruction_dataset"):
        for name in filter(vars(args).get, _FOR_DOCUMENTS):
            raise OptionError(
                f"--{name.replace('_', '-')} does not apply to --is-instruction-dataset, whose "
                "samples are single conversations. Leave it out."
            )
    is_interleaved = (getattr(args, "virtual_pipeline_model_parallel_size", None) or 1) > 1
    if backend == "npu" and is_interleaved and options.value(args, "variable_seq_lengths"):
        raise UnsupportedError(
            "--variable-seq-lengths has the stages exchange shapes in a batch, which HCCL does not "
            "support with virtual stages. Leave one of the two out."
        )


def pads_on_the_left(args: Any) -> bool:
    is_padded = options.value(args, "is_instruction_dataset")
    return is_padded and options.value(args, "tokenizer_padding_side") == "left"
