"""A profile with round made-up figures, of the size of Llama 3 405B's."""

from megatron_npu.planner.profile import (
    COLLECTIVES,
    Block,
    Hardware,
    Link,
    Model,
    Optimizer,
    Point,
    Profile,
)


def synthetic_profile(layers=("dense",) * 126, hidden=16384, length=8192):
    def block(parameters, tp, sp, batch, kept, experts=0):
        seconds = 2 * parameters * length * batch / tp / 150e12 * (1 + tp / 30 + 0.1 / batch)
        output = 2 * hidden * length * batch // (tp if sp else 1)
        kept = output + kept * hidden * length * batch // tp
        return Block(
            seconds,
            2 * seconds,
            (parameters + experts) // tp,
            experts // tp,
            0,
            output,
            kept,
            kept // 4,
        )

    def point(*how):
        vocabulary, square = 8 * hidden**2, hidden**2
        sizes = {
            "embedding": (vocabulary, 0),
            "norm": (hidden, 0),
            "head": (vocabulary, 4),
            "dense": (12 * square, 30),
        }
        blocks = {name: block(count, *how, kept) for name, (count, kept) in sizes.items()}
        blocks["moe"] = block(8 * square, *how, 40, experts=64 * square)
        return Point(how[0], how[1], 1, how[2], blocks, 0)

    sizes = [1 << 12, 1 << 26]
    return Profile(
        Model(
            "made up",
            list(layers),
            hidden,
            length,
            8 * ("moe" in layers),
            2,
            "alltoall",
            False,
            2,
            4,
        ),
        Hardware("no device", "cpu", False, 8, 8, "", ""),
        Optimizer(3e-11, 1e-11, 0),
        {
            "within": Link(
                8, sizes, {name: [1e-4 + size / 1e11 for size in sizes] for name in COLLECTIVES}
            )
        },
        [
            point(tp, sp, batch)
            for tp in (1, 2, 4, 8)
            for sp in {False, tp > 1}
            for batch in (1, 2, 4, 8)
        ],
    )
