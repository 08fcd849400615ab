"""Every option of the overlay."""

from megatron_npu.options.option import Option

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
    )
}
