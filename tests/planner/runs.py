"""Profile a model in a pool of ranks, and really run what the planner prints."""

import gc
import json
import re
import statistics

import torch

from tests.checkpoints.families import command
from tests.harness.groups import reuse_groups
from tests.harness.pretraining import printed_and_weights
from tests.training.scripts import STYLES, data_flags

TRAINING = (
    "--lr 1e-4 --tokenizer-type NullTokenizer --split 100,0,0 --log-interval 1 --eval-iters 0 "
    "--eval-interval 1000 --num-workers 0"
)


def model_flags(layers, hidden, length, vocabulary):
    return (
        f"{STYLES['llama']} --num-layers {layers} --hidden-size {hidden} --num-attention-heads 4 "
        f"--ffn-hidden-size {3 * hidden} --seq-length {length} --max-position-embeddings {length} "
        f"--vocab-size {vocabulary - 1} --hidden-dropout 0 --attention-dropout 0 {TRAINING}"
    )


def profile(folder, flags):
    reuse_groups()
    return command("profile", "--prof-path", folder, *flags.split())


def plans(folder, flags):
    return json.loads(command("plan", folder, "--json", "--devices", 2, *flags.split()))


def train(flags, steps):
    """Return the median step, on the rank that logs, and the peak of the device's memory."""
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    printed, _ = printed_and_weights(f"{flags} --train-iters {steps}", small="")
    times = [float(ms) / 1000 for ms in re.findall(r"per iteration \(ms\): (\S+)", printed)]
    return statistics.median(times[2:] or [0]), torch.cuda.max_memory_allocated() - before


def measure(pool, model, plan, steps):
    """The step's seconds, and the peak of the fullest rank."""
    results = pool.call_all(train, f"{model} {data_flags()} {plan['flags']}", steps)
    return tuple(map(max, zip(*results, strict=True)))


FULL = "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1"
TP, PP = "--tensor-model-parallel-size 2", "--pipeline-model-parallel-size 2"
LAYOUTS = [
    "",
    "--use-distributed-optimizer --micro-batch-size 4",
    f"{FULL} --micro-batch-size 2",
    f"{TP} --micro-batch-size 2",
    f"{TP} --sequence-parallel --micro-batch-size 4",
    PP,
    f"{PP} --micro-batch-size 4",
    f"{PP} --num-layer-list 3,1 --micro-batch-size 2",
    f"{PP} --num-layers-per-virtual-pipeline-stage 1 --micro-batch-size 2",
    f"{PP} --recompute-granularity full --recompute-method block --recompute-num-layers 1",
]
