"""Time a step with --enable-high-availability against Megatron's plain replicas, on 2 CPU ranks.

Within one run, every second step bypasses our wrappers, so that a change in the machine's load
falls on both kinds of step.
"""

import contextlib
import statistics
import tempfile
import time
from unittest import mock

STEPS = 200
SIDES = {"high availability": "", "with the local copy": "--enable-optimizer-state-local-copy"}


def alternating_seconds(flags):
    """Train once, and return the seconds of the guarded steps and those of the plain ones."""
    from megatron.training import training

    from megatron_npu.patching import shadowing
    from tests.harness.pretraining import printed_and_weights

    seconds, train = [], training.train

    def alternating_train(*args, **kwargs):
        guarded = training.train_step

        def train_step(*args, **kwargs):
            optimizer, is_plain = args[3], len(seconds) % 2
            names = ("step", "step_with_ready_grads") if is_plain else ()
            with shadowing(optimizer, **{n: getattr(optimizer, n).__wrapped__ for n in names}):
                start = time.perf_counter()
                result = (guarded.__wrapped__ if is_plain else guarded)(*args, **kwargs)
                seconds.append(time.perf_counter() - start)
            return result

        with shadowing(training, train_step=train_step):
            return train(*args, **kwargs)

    with mock.patch.object(training, "train", alternating_train):
        printed_and_weights(flags, small="")
    return seconds[4::2], seconds[5::2]


def measure():
    """Print the median step of each side, and the median ratio of neighbouring steps."""
    import megatron_npu

    megatron_npu.exec_adaptation()
    from tests.harness.ranks import adapted_ranks
    from tests.planner.runs import model_flags
    from tests.training.scripts import data_flags

    model = f"{model_flags(4, 256, 256, 4096)} {data_flags()} --train-iters {STEPS}"
    model += " --micro-batch-size 2 --global-batch-size 8 --save-interval 1000"
    print(
        "\nA step on 2 CPU ranks, against plain replicas: medians, and that of neighbours' ratios"
    )
    with contextlib.closing(adapted_ranks(2)) as pool:
        for name, flags in SIDES.items():
            with tempfile.TemporaryDirectory() as folder:
                flags = f"{model} --enable-high-availability {flags} --save {folder}"
                ours, plain = pool.call("benchmarks.availability:alternating_seconds", flags)
            ratio = statistics.median(a / b for a, b in zip(ours, plain, strict=True))
            medians = f"{statistics.median(ours):.3f} s against {statistics.median(plain):.3f} s"
            print(f"{name:22}{medians}{ratio:8.3f}", flush=True)


if __name__ == "__main__":
    measure()
