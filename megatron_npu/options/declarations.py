"""Every option of the overlay."""

from megatron_npu.options.option import Option


def layer_counts(value: object) -> list[int]:
    entries = value if isinstance(value, list | tuple) else str(value).split(",")
    if not all(str(entry).strip().isdecimal() and int(entry) > 0 for entry in entries):
        raise ValueError("positive whole numbers, as a list or separated by commas")
    return [int(entry) for entry in entries]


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
            "use_mc2",
            bool,
            default=False,
            help="Fuse the products of the sequence-parallel linear layers with their collectives.",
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
    )
}
