"""Every option of the overlay."""

from megatron_npu.ops.registry import OPERATORS
from megatron_npu.settings.options.option import Option
from megatron_npu.settings.options.parsers import (
    CONTEXT_PARALLEL_ALGOS,
    clipping_decay,
    context_parallel_algo,
    file_path,
    folder_path,
    fsdp1_settings,
    layer_counts,
    module_layouts,
    module_names,
    name_or_path,
    operator_names,
    pairs_of_words,
    positive_number,
    positive_whole_number,
    whole_number,
)
from megatron_npu.settings.options.sections import one_of


def _model_switch(name: str, help: str) -> Option:
    return Option(name, bool, default=False, defines_model=True, help=help)


def _config_switch(name: str, help: str) -> Option:
    return Option(name, bool, default=False, help=help)


def _multiplier(name: str, what: str) -> Option:
    return Option(
        name,
        float,
        default=None,
        parse=positive_number,
        defines_model=True,
        help=f"Multiply {what} by this.",
    )


def _run_switch(name: str, help: str) -> Option:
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
            help="Fused operators to run in plain PyTorch operators, "
            f"among {', '.join(OPERATORS)}.",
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
            defines_model=True,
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
            "moe_train_capacity_factor",
            float,
            default=None,
            parse=positive_number,
            help="Legacy experts take this many times their even share of tokens; 1 if unset.",
        ),
        Option(
            "expert_interval",
            int,
            default=None,
            parse=positive_whole_number,
            help="A legacy model has experts in every layer whose number this divides.",
        ),
        Option(
            "noisy_gate_policy",
            str,
            default=None,
            parse=one_of("RSample"),
            help="RSample draws a legacy top-1 router's choice from its softmax, in training.",
        ),
        _run_switch("enable_token_rearrange_opt", "Accepted. Tokens always move by index."),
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
        _model_switch(
            "post_norm", "Normalize each sublayer's output too, before the residual sum."
        ),
        _model_switch(
            "embed_layernorm", "Put a LayerNorm after the word embedding, as BLOOM does."
        ),
        _model_switch(
            "input_embeds_norm", "Multiply the embedding by the root of the hidden size."
        ),
        _multiplier("embedding_multiplier_scale", "the word embedding"),
        _multiplier("output_multiplier_scale", "the logits"),
        _model_switch("add_rmsnorm_offset", "RMSNorm's gain is 1 + w: --apply-layernorm-1p."),
        _model_switch("geglu", "Gate the MLP with GELU, which is exact without --gelu-tanh."),
        _model_switch("gelu_tanh", "Use the tanh form of GELU, as Gemma and GPT-2 do."),
        _model_switch("add_dense_bias", "Give attention's output a bias, with no others."),
        Option(
            "skip_bias_add",
            bool,
            default=True,
            flag_turns_off=True,
            defines_model=True,
            help="Add that bias after a post-norm. As in ModelLink, the bare flag turns this off.",
        ),
        Option(
            "valid_vocab_size",
            int,
            default=None,
            parse=positive_whole_number,
            defines_model=True,
            help="Tokens from this one on only pad the vocabulary, and get no probability.",
        ),
        Option(
            "lora_target_modules",
            list,
            default=None,
            parse=module_names,
            takes_words=True,
            help="Freeze the model, and train adapters on the layers whose names end in these.",
        ),
        Option("lora_r", int, default=16, parse=positive_whole_number, help="The adapters' rank."),
        Option(
            "lora_alpha",
            float,
            default=32.0,
            parse=positive_number,
            help="An adapter's output is multiplied by this over its rank.",
        ),
        Option(
            "lora_load",
            str,
            default=None,
            parse=folder_path,
            in_config=False,
            help="The adapter to resume, where --load names its base.",
        ),
        Option(
            "lora_modules_to_save",
            list,
            default=None,
            parse=module_names,
            takes_words=True,
            in_config=False,
            help="Refused: only the adapters are trained.",
        ),
        Option(
            "lora_register_forward_hook",
            list,
            default=None,
            parse=module_names,
            takes_words=True,
            in_config=False,
            help="Accepted. LoRA works with recomputation as it is.",
        ),
        Option(
            "fsdp2_config_path",
            str,
            default=None,
            parse=file_path,
            help="With --use-torch-fsdp2, a YAML file that says how to shard.",
        ),
        Option(
            "use_fsdp1",
            dict,
            default=None,
            parse=fsdp1_settings,
            word_is_optional=True,
            help="Shard with PyTorch's FSDP1. Takes settings such as param_dtype=fp32.",
        ),
        Option(
            "scale_grad",
            bool,
            default=True,
            help="Under FSDP, divide gradients by the tokens, as --calculate-per-token-loss asks.",
        ),
        _run_switch(
            "get_dist_model_load_from_pt",
            "Start from the weights of the torch-format checkpoint in --load, whatever we save.",
        ),
        Option(
            "adaptive_clip_grad_norm",
            float,
            default=None,
            parse=clipping_decay,
            word_is_optional=True,
            help="Clip gradients by running statistics of their norm. Takes the decay, 0.99.",
        ),
        _run_switch(
            "enable_high_availability",
            "Keep each optimizer shard on two ranks, and save the last step when one is lost.",
        ),
        _run_switch(
            "enable_optimizer_state_local_copy",
            "With that, also keep the optimizer's state of the step before.",
        ),
        _config_switch("clip_grad_async", "Clip gradients without waiting for their norm."),
        _config_switch("ae_float32", "Keep a 16-bit model's child `ae`, and its inputs, in fp32."),
        Option("infer_fa", bool, default=True, help="Use the fused attention for decoding."),
        _config_switch("hetero_parallel", "Give each encoder its layout from module_layouts."),
        _config_switch("hetero_parallel_cp", "The same, with an encoder's CP by all-to-all."),
        Option(
            "module_layouts",
            dict,
            default=None,
            parse=module_layouts,
            help='Each module\'s layout, as JSON: {"image_encoder": {"tp": 1, "cp": 2}}.',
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
        _run_switch("tokenizer_not_use_fast", "Ask Transformers for the tokenizer in Python."),
        Option(
            "tokenizer_padding_side",
            str,
            default="right",
            choices=("right", "left"),
            in_config=False,
            help="The side on which instruction data is padded.",
        ),
        _run_switch("is_instruction_dataset", "Train on conversations, and not on their prompts."),
        _run_switch(
            "variable_seq_lengths",
            "Pad instruction data to a multiple of 32, and have pipeline stages exchange shapes.",
        ),
        _run_switch("no_shared_storage", "Build the datasets' indices on each node."),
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
