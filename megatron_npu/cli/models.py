"""The flags that name a model and its layout, for the commands that run one."""

import argparse
import contextlib
import logging
import sys
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from megatron_npu import exec_adaptation
from megatron_npu.cli.values import positive
from megatron_npu.log import is_first_rank

if TYPE_CHECKING:
    from megatron_npu.generation import Generator


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("checkpoint", type=Path, help="a checkpoint, a Hugging Face folder or an adapter")
    add("--batch-size", type=positive, default=8, help="records to run at once (default: 8)")
    add(
        "--dtype",
        choices=("float32", "bfloat16", "float16"),
        help="the precision to compute in (default: the checkpoint's, and float32 on the CPU)",
    )
    for parallelism in ("tensor", "pipeline"):
        add(
            f"--{parallelism}-model-parallel-size",
            type=int,
            default=1,
            metavar="N",
            help=f"under torchrun, the number of {parallelism}-parallel ranks (default: 1)",
        )
    add("--tokenizer-name-or-path", help="a tokenizer to use in place of the checkpoint's")
    add("--trust-remote-code", action="store_true", help="run the code that a tokenizer ships")


@contextlib.contextmanager
def adapted() -> Iterator[Callable[[str], None]]:
    """Adapt Megatron, and yield the only way to stdout. It writes on the first rank."""
    output = sys.stdout

    def write(text: str) -> None:
        if is_first_rank():
            print(text, end="", file=output, flush=True)

    with contextlib.redirect_stdout(sys.stderr):  # Megatron prints its warnings
        # Megatron and PyTorch warn of deprecated calls, which this command's user cannot change.
        warnings.filterwarnings("ignore", module=r"(megatron|torch)\.")
        logging.getLogger("megatron").setLevel(logging.ERROR)
        exec_adaptation()
        yield write


@contextlib.contextmanager
def loaded(args: argparse.Namespace) -> Iterator["Generator"]:
    """Load the model, inside `adapted`, and destroy its process group at the end."""
    import torch

    from megatron_npu.generation import Generator

    yield Generator.from_pretrained(
        args.checkpoint,
        dtype=getattr(torch, args.dtype) if args.dtype else None,
        tensor_model_parallel_size=args.tensor_model_parallel_size,
        pipeline_model_parallel_size=args.pipeline_model_parallel_size,
        tokenizer_name_or_path=args.tokenizer_name_or_path,
        trust_remote_code=args.trust_remote_code,
    )
    torch.distributed.destroy_process_group()
