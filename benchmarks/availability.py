"""Time a step with --enable-high-availability against Megatron's plain replicas, on 2 CPU ranks."""

import contextlib
import statistics
import tempfile

ROUNDS, STEPS = 8, 10
REPLICAS = "--use-distributed-optimizer --num-distributed-optimizer-instances 2"
SIDES = {
    "plain replicas": REPLICAS,
    "high availability": "--enable-high-availability",
    "with the local copy": "--enable-high-availability --enable-optimizer-state-local-copy",
}


def measure():
    import megatron_npu

    megatron_npu.exec_adaptation()
    from tests.harness.ranks import adapted_ranks
    from tests.planner import runs

    model, seconds = runs.model_flags(4, 256, 256, 4096), {name: [] for name in SIDES}
    with contextlib.closing(adapted_ranks(2)) as pool:
        for _ in range(ROUNDS):  # in turn, so that a change in the machine's load falls on all
            for name, flags in SIDES.items():
                with tempfile.TemporaryDirectory() as folder:
                    flags += f" --micro-batch-size 2 --global-batch-size 8 --save {folder}"
                    plan = {"flags": f"{flags} --save-interval 1000"}
                    seconds[name].append(runs.measure(pool, model, plan, STEPS)[0])
    print("\nA step on 2 CPU ranks: the median, and the median and range of each round's ratio")
    for name, times in seconds.items():
        ratios = [
            ours / plain for ours, plain in zip(times, seconds["plain replicas"], strict=True)
        ]
        spread = f"{min(ratios):.3f} to {max(ratios):.3f}"
        print(
            f"{name:22}{statistics.median(times):7.3f} s{statistics.median(ratios):8.3f}  {spread}"
        )


if __name__ == "__main__":
    measure()
