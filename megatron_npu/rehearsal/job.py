"""What a rehearsal needs to know about a job before it plays any rank."""

import math
from argparse import Namespace
from dataclasses import dataclass

from megatron.core import num_microbatches_calculator
from megatron.core.parallel_state import RankGenerator

from megatron_npu.data.megatron_tokenizer import vocabulary_size
from megatron_npu.errors import OptionError
from megatron_npu.rehearsal import made_up
from megatron_npu.rehearsal.request import Request
from megatron_npu.settings.options import get

_ALWAYS_RUN = 8  # micro-batches


@dataclass(frozen=True)
class Job:
    """A validated job.

    Attributes:
        ranks: the first rank of each pipeline stage.
        vocabulary: the padded size.
        micro_batches: in a step of the job.
        rehearsed_micro_batches: enough to reach the schedule's steady state, and to repeat it once.
        period: the forward passes, counted over all virtual stages, that make one such repetition.
        repeats: how many of those the job's step has beyond the rehearsed one.
    """

    ranks: list[int]
    vocabulary: int
    micro_batches: int
    rehearsed_micro_batches: int
    period: range
    repeats: int


def job_of(args: Namespace, request: Request) -> Job:
    """Describe the job with these validated arguments, or refuse one that takes no step."""
    if get(args, "skip_train") or get(args, "ckpt_convert_format"):
        raise OptionError("This job trains no step, so there is nothing to rehearse.")
    made_up.check(args, request)
    samples = final_batch_size(args)
    if samples % samples_at_once(args) and not get(args, "decrease_batch_size_if_needed"):
        raise OptionError(
            f"The global batch size, {samples}, must be divisible by --micro-batch-size times the "
            f"{args.data_parallel_size} data-parallel ranks of {request.devices} devices."
        )
    count = samples // samples_at_once(args)
    return Job(_first_ranks(args), _padded_vocabulary(args), count, *_shortened(args, count))


def _shortened(args: Namespace, count: int) -> tuple[int, range, int]:
    """Return the last three fields of a `Job` whose step has `count` micro-batches."""
    stages = args.pipeline_model_parallel_size
    chunks = args.virtual_pipeline_model_parallel_size or 1
    # Once it has warmed up, the schedule repeats itself with each group of micro-batches.
    if chunks == 1:
        group, warm_up_passes, groups_needed = 1, stages - 1, 1
    else:
        group = get(args, "microbatch_group_size_per_vp_stage") or stages
        warm_up_passes = 2 * (stages - 1) + (chunks - 1) * group
        groups_needed = 2  # the buffers for overlapped sends are full only after the first
    passes_of_a_group = group * chunks
    # The passes that enter and leave the steady state differ from those within it.
    leading = math.ceil((max(warm_up_passes, passes_of_a_group) + 2) / chunks)
    least = max(leading + groups_needed * group, _ALWAYS_RUN)
    repeats = 0 if count % group else max(count - least, 0) // group
    rehearsed = count - repeats * group
    last_pass = rehearsed * chunks - 1
    period = range(last_pass - passes_of_a_group, last_pass) if repeats else range(0)
    return rehearsed, period, repeats


def final_batch_size(args: Namespace) -> int:
    """Return the global batch size at which a growing one ends."""
    if not (schedule := get(args, "step_batch_size_schedule")):
        return args.global_batch_size
    calculator = num_microbatches_calculator.StepBatchsizeNumMicroBatchesCalculator
    return calculator._parse_schedule(schedule, None)[-1][1]


def samples_at_once(args: Namespace) -> int:
    """Return the samples in one micro-batch of all data-parallel ranks."""
    return args.micro_batch_size * args.data_parallel_size


def _first_ranks(args: Namespace) -> list[int]:
    ranks = RankGenerator(
        tp=args.tensor_model_parallel_size,
        ep=1,
        dp=args.data_parallel_size,
        pp=args.pipeline_model_parallel_size,
        cp=args.context_parallel_size,
        order="tp-cp-ep-pp-dp" if get(args, "use_tp_pp_dp_mapping") else "tp-cp-ep-dp-pp",
    )
    return ranks.get_ranks("pp")[0]


def _padded_vocabulary(args: Namespace) -> int:
    if given := get(args, "padded_vocab_size"):
        return given
    size = args.vocab_size
    if not size or args.tokenizer_type == "NullTokenizer":  # which may add a token to that size
        size = _size_of_the_tokenizer(args)
    multiple = args.make_vocab_size_divisible_by * args.tensor_model_parallel_size
    return math.ceil(size / multiple) * multiple


def _size_of_the_tokenizer(args: Namespace) -> int:
    unknown = "The vocabulary's size is unknown. Give --vocab-size or --padded-vocab-size"
    if not (args.vocab_size or args.tokenizer_model or args.vocab_file):
        raise OptionError(f"{unknown}.")
    try:
        return vocabulary_size(args)
    except Exception as error:  # each tokenizer's library has its own
        cause = str(error).strip().partition("\n")[0] or repr(error)
        raise OptionError(f"{unknown}, since the tokenizer does not load: {cause}") from None
