"""Every option of the overlay."""

from megatron_npu.ops.registry import OPERATORS
from megatron_npu.settings.options.hccl_groups import buffer_sizes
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
    record_keys,
    true_false_or_none,
    whole_number,
    whole_number_or_off,
)
from megatron_npu.settings.options.sections import one_of


def _model_switch(name: str, help: str) -> Option:
    return Option(name, bool, default=False, defines_model=True, help=help)


def _config_switch(name: str, help: str) -> Option:
    return Option(name, bool, default=False, help=help)


def _model_number(name: str, help: str) -> Option:
    return Option(name, float, default=None, parse=positive_number, defines_model=True, help=help)


def _multiplier(name: str, what: str) -> Option:
    return _model_number(name, f"Multiply {what} by this.")


def _recomputation(kind: str, what: str) -> tuple[Option, Option]:
    switch = _config_switch(
        f"recompute_{kind}",
        f"Drop the output of {what} in each layer, and compute it again in the backward pass. That "
        "takes no GEMM.",
    )
    return switch, Option(
        f"{switch.name}_num_layers",
        int,
        default=None,
        parse=whole_number,
        help=f"Limit {switch.flag} to this many layers of each stage, counted after those that "
        "--recompute-method block or --recompute-mlp-num-layers recomputes.",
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
            help="0 runs Megatron in plain PyTorch operators, 1 adds the fused operators, and 2 "
            "also allows --use-mc2.",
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
            help="Fuse a GPT's output layer with its loss, so that the logits are never held "
            "whole.",
        ),
        Option(
            "disable_ops",
            list,
            default=None,
            parse=operator_names,
            variable="MEGATRON_NPU_DISABLE_OPS",
            help="Switch these fused operators off, and run plain PyTorch in their place. Separate "
            f"the names by commas: {', '.join(OPERATORS)}.",
        ),
        Option(
            "use_mc2",
            bool,
            default=False,
            help="Fuse the GEMM of each sequence-parallel linear layer with its all-gather "
            "or reduce-scatter, which Ascend calls MC2. Unlike --tp-comm-overlap, it also does so "
            "for MoE models and on Atlas A3.",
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
            help="MindSpeed's limit on how far back attention looks. It has no effect, and "
            "is refused unless it covers the sequence or the --sliding-window.",
        ),
        Option(
            "next_tockens",
            int,
            default=None,
            parse=whole_number,
            in_config=False,
            help="MindSpeed's limit on how far ahead attention looks. It has no effect, as "
            "causal attention sees no later key.",
        ),
        Option(
            "shape_order",
            str,
            default="SBH",
            choices=("SBH", "BSH", "BSND", "BNSD"),
            in_config=False,
            help="MindSpeed's tensor layout for the attention kernel. It has no effect, as "
            "attention chooses the layout itself.",
        ),
        Option(
            "square_alibi_mask",
            bool,
            default=False,
            in_config=False,
            help="MindSpeed's square form of ALiBi. It needs --fill-neg-inf, and then "
            "computes the same as plain ALiBi.",
        ),
        Option(
            "fill_neg_inf",
            bool,
            default=False,
            in_config=False,
            help="MindSpeed's causal mask inside ALiBi's bias. It has no effect, as masks "
            "always apply on top of ALiBi.",
        ),
        Option(
            "use_partial_rope",
            bool,
            default=False,
            in_config=False,
            help="Use ChatGLM's RoPE, which is --rotary-percent 0.5 --rotary-interleaved.",
        ),
        Option(
            "moe_permutation_async_comm",
            bool,
            default=False,
            help="Overlap an MoE layer's all-gathers with the sorting of its tokens.",
        ),
        _config_switch(
            "fix_router",
            "Send the tokens to the experts in turn, with the router's largest weights. That is "
            "for measuring speed and memory, since such a model does not learn to route.",
        ),
        _config_switch(
            "init_norm_weight_in_fp32", "In a 16-bit model, keep the norms' parameters in fp32."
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
            help="In a legacy MoE model, an expert takes up to this many times its even "
            "share of the tokens; 1 if unset.",
        ),
        Option(
            "expert_interval",
            int,
            default=None,
            parse=positive_whole_number,
            help="In a legacy model, make every Nth layer an MoE layer.",
        ),
        Option(
            "noisy_gate_policy",
            str,
            default=None,
            parse=one_of("RSample"),
            help="With RSample, a legacy model's top-1 router draws each token's expert from "
            "its softmax during training.",
        ),
        _run_switch(
            "enable_token_rearrange_opt",
            "ModelLink's faster way to send tokens to experts. It has no effect, as "
            "tokens are always moved by index.",
        ),
        Option(
            "num_layer_list",
            list,
            default=None,
            parse=layer_counts,
            help="The number of layers of each pipeline stage, such as 3,4,4,2.",
        ),
        _config_switch(
            "swap_optimizer",
            "Keep the distributed optimizer's main weights and moments in pinned host memory, and "
            "pass them through the device in each step.",
        ),
        _config_switch(
            "reuse_fp32_param",
            "Have the distributed optimizer keep only the 16 bits that each bf16 weight lacks of "
            "its fp32 main weight.",
        ),
        *_recomputation("norm", "the norms"),
        *_recomputation("activation_function", "the MLP's activation function"),
        Option(
            "recompute_mlp_num_layers",
            int,
            default=None,
            parse=whole_number,
            help="Recompute the MLP or the MoE layer in this many first layers of each stage.",
        ),
        _config_switch(
            "enable_recompute_layers_per_pp_rank",
            "Count the recomputed layers for each pipeline rank, and not for each virtual stage.",
        ),
        _config_switch(
            "mtp_mem_efficient_logits",
            "Use the fused loss with multi-token prediction too, so that no logits are held whole.",
        ),
        Option(
            "hccl_group_buffer",
            dict,
            default=None,
            parse=buffer_sizes,
            in_config=False,
            help="The size of HCCL's buffer for each process group, in MB, such as "
            "dp_cp:100;tp:300. A communicator holds twice that. Other groups take HCCL_BUFFSIZE, "
            "by default 200.",
        ),
        Option(
            "use_deter_comp",
            bool,
            default=False,
            help="Use deterministic algorithms and collectives, so that runs repeat bit for bit.",
        ),
        _model_switch(
            "post_norm",
            "Also normalize the outputs of attention and of the MLP, before they are "
            "added to the residual.",
        ),
        _model_switch(
            "embed_layernorm", "Put a LayerNorm after the word embedding, as BLOOM does."
        ),
        _model_switch(
            "input_embeds_norm", "Multiply the embedding by the square root of the hidden size."
        ),
        _multiplier("embedding_multiplier_scale", "the word embedding"),
        _multiplier("output_multiplier_scale", "the logits"),
        _model_number("output_logit_softcapping", "Turn each logit x into c * tanh(x / c)."),
        _model_number(
            "sliding_window_rotary_base",
            "The layers with a sliding window use this base for RoPE, and no scaling, as Gemma "
            "3's do.",
        ),
        _model_number(
            "mla_norm_epsilon", "The epsilon of MLA's two norms, if it is not --norm-epsilon."
        ),
        _model_switch(
            "mla_plain_query",
            "Without --q-lora-rank, give MLA's queries no norm, as in DeepSeek-V2-Lite. From 0.19 "
            "Megatron's --qk-layernorm puts a second norm before their projection.",
        ),
        Option(
            "moe_router_group_score_topk",
            int,
            default=None,
            parse=positive_whole_number,
            defines_model=True,
            help="Score a group of experts by the sum of this many of its best. Megatron takes "
            "--moe-router-topk / --moe-router-group-topk of them.",
        ),
        _model_switch(
            "add_rmsnorm_offset", "Make RMSNorm's gain 1 + w, as --apply-layernorm-1p does."
        ),
        _model_switch("geglu", "Gate the MLP with GELU, which is exact without --gelu-tanh."),
        _model_switch("gelu_tanh", "Use the tanh form of GELU, as Gemma and GPT-2 do."),
        _model_switch(
            "add_dense_bias",
            "Give attention's output projection a bias, even with --disable-bias-linear.",
        ),
        Option(
            "skip_bias_add",
            bool,
            default=True,
            flag_turns_off=True,
            defines_model=True,
            help="With --post-norm, add the bias of --add-dense-bias after the norm, and not "
            "before it. As in ModelLink, passing --skip-bias-add turns this off.",
        ),
        Option(
            "valid_vocab_size",
            int,
            default=None,
            parse=positive_whole_number,
            defines_model=True,
            help="The number of real tokens. The ids above them only pad the vocabulary, and "
            "are left out of the softmax.",
        ),
        Option(
            "lora_target_modules",
            list,
            default=None,
            parse=module_names,
            takes_words=True,
            help="Freeze the model, and train LoRA adapters on the layers whose names end in "
            "these words, such as linear_qkv.",
        ),
        Option(
            "lora_r",
            int,
            default=16,
            parse=positive_whole_number,
            help="The rank of the LoRA adapters.",
        ),
        Option(
            "lora_alpha",
            float,
            default=32.0,
            parse=positive_number,
            help="A LoRA adapter's output is multiplied by this number over --lora-r.",
        ),
        Option(
            "lora_load",
            str,
            default=None,
            parse=folder_path,
            in_config=False,
            help="The folder of the LoRA adapter to resume, if --load names its base model.",
        ),
        Option(
            "lora_modules_to_save",
            list,
            default=None,
            parse=module_names,
            takes_words=True,
            in_config=False,
            help="MindSpeed's list of modules to train in full beside LoRA. It is refused: "
            "only the adapters are trained.",
        ),
        Option(
            "lora_register_forward_hook",
            list,
            default=None,
            parse=module_names,
            takes_words=True,
            in_config=False,
            help="MindSpeed's hooks that let LoRA work with recomputation. It has no effect, "
            "as LoRA needs none here.",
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
            help="Under FSDP with --calculate-per-token-loss, divide the gradients by the "
            "number of tokens.",
        ),
        _run_switch(
            "enable_mg2hf_convert",
            "When training ends, export its last checkpoint to Hugging Face's format, into a "
            "folder mg2hf_iterationN.",
        ),
        Option(
            "hf_save_dir",
            str,
            default=None,
            parse=folder_path,
            in_config=False,
            help="Where --enable-mg2hf-convert makes that folder, if not in --save.",
        ),
        _run_switch(
            "get_dist_model_load_from_pt",
            "Start from the weights of the torch-format checkpoint in --load, even if "
            "this run saves another format.",
        ),
        Option(
            "adaptive_clip_grad_norm",
            float,
            default=None,
            parse=clipping_decay,
            word_is_optional=True,
            help="Clip gradients at a threshold that follows the running mean and variance "
            "of their norm. The optional value is the decay, 0.99 by default.",
        ),
        _run_switch(
            "enable_high_availability",
            "Keep each optimizer shard on two ranks, so that a job which loses a rank "
            "can restart from its last finished step.",
        ),
        _run_switch(
            "enable_optimizer_state_local_copy",
            "With --enable-high-availability, also keep the previous step's optimizer "
            "state, to repair a memory error during the update.",
        ),
        _config_switch(
            "clip_grad_async", "Clip gradients on the device, without a host sync for their norm."
        ),
        _config_switch(
            "ae_float32",
            "In a 16-bit model, keep the autoencoder (the child module `ae`) and its "
            "inputs in fp32.",
        ),
        Option(
            "infer_fa",
            bool,
            default=True,
            help="Use the fused attention kernel over the KV cache when generating.",
        ),
        _config_switch(
            "hetero_parallel",
            "Give each megatron_npu.mixed_layout.Encoder its own parallel layout, from "
            "--module-layouts.",
        ),
        _config_switch(
            "hetero_parallel_cp",
            "Like --hetero-parallel, and the encoders' context parallelism uses "
            "all-to-all (Ulysses).",
        ),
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
            help="The tokenizer of --tokenizer-type PretrainedFromHF: a folder, or a name on "
            "the Hugging Face Hub.",
        ),
        Option(
            "tokenizer_kwargs",
            list,
            default=None,
            parse=pairs_of_words,
            in_config=False,
            takes_words=True,
            help="Keyword arguments for AutoTokenizer.from_pretrained, as KEY VALUE KEY VALUE ...",
        ),
        _run_switch("tokenizer_not_use_fast", "Load the tokenizer with use_fast=False."),
        Option(
            "tokenizer_padding_side",
            str,
            default="right",
            choices=("right", "left"),
            in_config=False,
            help="The side on which instruction data is padded.",
        ),
        _run_switch(
            "is_instruction_dataset",
            "The data is conversations, and the loss covers only the assistant's turns.",
        ),
        _run_switch(
            "variable_seq_lengths",
            "Pad each micro-batch of instruction data only as far as it needs, and not to "
            "--seq-length.",
        ),
        Option(
            "pad_to_multiple_of",
            int,
            default=32,
            parse=positive_whole_number,
            in_config=False,
            help="With --variable-seq-lengths, pad to a multiple of this, and of 2 x TP x CP.",
        ),
        _run_switch(
            "pack", "Fill each sequence with whole conversations, which do not see each other."
        ),
        _run_switch("no_shuffle", "Read the conversations in the order of their file."),
        Option(
            "fix_sub_seq_length",
            int,
            default=None,
            parse=whole_number_or_off,
            in_config=False,
            help="With --reset-attention-mask on plain text, cut attention after every so many "
            "tokens, and not at the ends of documents. That is for measuring speed. Above "
            "--seq-length it has no effect.",
        ),
        _run_switch(
            "padded_samples",
            "Fill an epoch of conversations up to whole global batches, with its first samples.",
        ),
        Option(
            "chat_template",
            str,
            default=None,
            parse=file_path,
            in_config=False,
            help="For raw conversations, a file with a Jinja template in the place of the "
            "tokenizer's.",
        ),
        Option(
            "map_keys",
            dict,
            default=None,
            parse=record_keys,
            in_config=False,
            help='For raw conversations, the names of their fields, as in {"prompt": "question", '
            '"response": "answer"}.',
        ),
        Option(
            "enable_thinking",
            bool,
            default=None,
            parse=true_false_or_none,
            in_config=False,
            word_is_optional=True,
            help="Passed to the chat template, as true or false. With false, no reasoning is "
            "learned.",
        ),
        _run_switch(
            "skip_bad_records", "Leave out the bad records of a raw file, and count them by cause."
        ),
        _run_switch(
            "no_shared_storage",
            "Build the datasets' indices on each node, for nodes that share no file system.",
        ),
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
