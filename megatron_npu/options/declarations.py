"""Every option of the overlay."""

import math
import os

from megatron_npu.ops.usage import KERNELS, OPERATOR_OF
from megatron_npu.options.option import Option


def _entries(value: object) -> list[str]:
    entries = value if isinstance(value, list | tuple) else str(value).split(",")
    return [str(entry).strip() for entry in entries]


def layer_counts(value: object) -> list[int]:
    entries = _entries(value)
    if not all(entry.isdecimal() and int(entry) > 0 for entry in entries):
        raise ValueError("positive whole numbers, as a list or separated by commas")
    return [int(entry) for entry in entries]


def operator_names(value: object) -> list[str]:
    """A kernel's name, as torch_npu's errors give it, stands for its operator."""
    names = [OPERATOR_OF.get(entry, entry) for entry in _entries(value) if entry]
    if not set(names) <= KERNELS.keys():
        raise ValueError(f"names among {', '.join(KERNELS)}, as a list or separated by commas")
    return names


def positive_number(value: object) -> float:
    try:
        number = float(str(value))
    except ValueError:
        number = math.nan
    if not 0 < number < math.inf:
        raise ValueError("a positive number")
    return number


def whole_number(value: object) -> int:
    if not str(value).isdecimal():
        raise ValueError("a whole number, 0 or more")
    return int(str(value))


# MindSpeed's names for Megatron's cp_comm_type.
CONTEXT_PARALLEL_ALGOS = {
    "ulysses_cp_algo": "a2a",
    "megatron_cp_algo": "p2p",
    "kvallgather_cp_algo": "all_gather",
    "hybrid_cp_algo": "a2a+p2p",
}


def context_parallel_algo(value: object) -> str:
    if str(value) not in CONTEXT_PARALLEL_ALGOS:
        raise ValueError(f"one of {', '.join(CONTEXT_PARALLEL_ALGOS)}")
    return str(value)


def folder_path(value: object) -> str:
    if not (isinstance(value, str | os.PathLike) and os.fspath(value)):
        raise ValueError("the path of a folder")
    return os.fspath(value)


def name_or_path(value: object) -> str:
    if not (isinstance(value, str | os.PathLike) and os.fspath(value)):
        raise ValueError("a folder, or a name on the Hugging Face Hub")
    return os.fspath(value)


def pairs_of_words(value: object) -> list[str]:
    if not isinstance(value, list | tuple) or len(value) % 2:
        raise ValueError("keys and values in turn, such as add_bos_token true")
    return [str(word) for word in value]


def _data_switch(name: str, help: str) -> Option:
    return Option(name, bool, default=False, in_config=False, help=help)


def _profiler_switch(name: str, what: str) -> Option:
    return Option(
        name, bool, default=False, in_config=False, help=f"With --profile, record {what}."
    )


OPTIONS = {
    option.name: option
    for option in (
        Option(
            "optimization_level",
            int,
            default=2,
            choices=(0, 1, 2),
            help="0 runs Megatron in plain PyTorch operators; 1 adds fused operators; "
            "2 also allows the features that have their own flags.",
        ),
        Option("use_fused_rmsnorm", bool, default=True, help="Use the fused RMSNorm."),
        Option(
            "use_fused_swiglu",
            bool,
            default=True,
            help="Use the fused SwiGLU. Megatron's --no-bias-swiglu-fusion turns it off too.",
        ),
        Option(
            "use_fused_rotary_pos_emb",
            bool,
            default=True,
            help="Use the fused RoPE. Megatron's --no-rope-fusion turns it off too.",
        ),
        Option(
            "use_fused_cross_entropy",
            bool,
            default=True,
            help="Run a GPT's output layer and loss as one, without holding all the logits.",
        ),
        Option(
            "disable_ops",
            list,
            default=None,
            parse=operator_names,
            variable="MEGATRON_NPU_DISABLE_OPS",
            help=f"Fused operators to run in plain PyTorch operators, among {', '.join(KERNELS)}.",
        ),
        Option(
            "use_mc2",
            bool,
            default=False,
            help="Fuse the products of the sequence-parallel linear layers with their collectives.",
        ),
        Option(
            "context_parallel_algo",
            str,
            default=None,
            parse=context_parallel_algo,
            help="Another name for --cp-comm-type: "
            + ", ".join(f"{ours} is {theirs}" for ours, theirs in CONTEXT_PARALLEL_ALGOS.items())
            + ".",
        ),
        Option(
            "sliding_window",
            int,
            default=None,
            parse=whole_number,
            help="Each query sees itself and this many keys before it: a window_size of (N, 0).",
        ),
        Option(
            "pre_tockens",
            int,
            default=None,
            parse=whole_number,
            in_config=False,
            help="Accepted if it spans the sequence or the --sliding-window.",
        ),
        Option(
            "next_tockens",
            int,
            default=None,
            parse=whole_number,
            in_config=False,
            help="Accepted. Causal attention sees no later key, whatever this is.",
        ),
        Option(
            "shape_order",
            str,
            default="SBH",
            choices=("SBH", "BSH", "BSND", "BNSD"),
            in_config=False,
            help="Accepted. Attention chooses its kernel's layout itself.",
        ),
        Option(
            "square_alibi_mask",
            bool,
            default=False,
            in_config=False,
            help="Accepted with --fill-neg-inf, where it is the same ALiBi as without.",
        ),
        Option(
            "fill_neg_inf",
            bool,
            default=False,
            in_config=False,
            help="Accepted. Masks always apply on top of ALiBi.",
        ),
        Option(
            "use_partial_rope",
            bool,
            default=False,
            in_config=False,
            help="ChatGLM's RoPE: --rotary-percent 0.5 --rotary-interleaved.",
        ),
        Option(
            "moe_permutation_async_comm",
            bool,
            default=False,
            help="Overlap the token dispatcher's gathers with its sorting.",
        ),
        Option(
            "input_jitter",
            bool,
            default=True,
            flag_turns_off=True,
            help="Apply the router's --moe-input-jitter-eps. As in ModelLink, --input-jitter turns "
            "this off, and so does --no-input-jitter.",
        ),
        Option(
            "num_layer_list",
            list,
            default=None,
            parse=layer_counts,
            help="The number of layers of each pipeline stage, such as 3,4,4,2.",
        ),
        Option(
            "use_deter_comp",
            bool,
            default=False,
            help="Use deterministic algorithms and collectives, so that runs repeat bit for bit.",
        ),
        Option(
            "tokenizer_name_or_path",
            str,
            default=None,
            parse=name_or_path,
            in_config=False,
            help="For --tokenizer-type PretrainedFromHF: a folder, or a name on the Hub.",
        ),
        Option(
            "tokenizer_kwargs",
            list,
            default=None,
            parse=pairs_of_words,
            in_config=False,
            takes_words=True,
            help="Keys and values in turn, for AutoTokenizer.from_pretrained.",
        ),
        _data_switch("tokenizer_not_use_fast", "Ask Transformers for the tokenizer in Python."),
        Option(
            "tokenizer_padding_side",
            str,
            default="right",
            choices=("right", "left"),
            in_config=False,
            help="The side on which instruction data is padded.",
        ),
        _data_switch("is_instruction_dataset", "Train on conversations, and not on their prompts."),
        _data_switch(
            "variable_seq_lengths",
            "Pad instruction data to a multiple of 32, and have pipeline stages exchange shapes.",
        ),
        _data_switch("no_shared_storage", "Build the datasets' indices on each node."),
        Option(
            "peak_tflops",
            float,
            default=None,
            parse=positive_number,
            in_config=False,
            help="The device's peak TFLOP/s, for the MFU of --log-throughput on an unknown chip.",
        ),
        Option(
            "profile_level",
            str,
            default="level0",
            choices=("level0", "level1", "level2"),
            in_config=False,
            help="With --profile, how much the Ascend profiler collects on the device.",
        ),
        _profiler_switch("profile_with_cpu", "the host's operators too"),
        _profiler_switch("profile_with_stack", "call stacks"),
        _profiler_switch("profile_with_memory", "allocations"),
        _profiler_switch("profile_record_shapes", "the shapes of operands"),
        Option(
            "profile_save_path",
            str,
            default="./profile_dir",
            parse=folder_path,
            in_config=False,
            help="With --profile, the folder for the traces.",
        ),
    )
}
