"""Values that a user may give to each flag and option. Those that a version takes are its promise.

Add to these freely. Taking one away fails the test of the interface, as its record still has it.
"""

_OPERATORS = (
    "attention decoding rms_norm layer_norm swiglu gelu rotary softmax adamw grouped_matmul "
    "permutation mc2 npu_fusion_attention npu_rms_norm npu_rotary_mul npu_swiglu swiglu,rotary"
)
_ALGORITHMS = "ulysses_cp_algo megatron_cp_algo kvallgather_cp_algo hybrid_cp_algo"
_FSDP1 = {
    "sharding_strategy": "fsdp sdp no hybrid hybrid_zero2",
    "param_dtype": "bf16 fp16 fp32 tf32",
    "reduce_dtype": "fp32 bf16 fp16",
    "forward_prefetch": "false true",
    "backward_prefetch": "backward_pre backward_post",
}
_NUMBERS = ["1", "2", "0.5"]

# For flags that a small number does not suit, or does not exhaust.
_WORDS = {
    "--adaptive-clip-grad-norm": ["0.5", "0"],
    "--context-parallel-algo": _ALGORITHMS.split(),
    "--disable-ops": _OPERATORS.split(),
    "--first-k-dense-replace": ["1", "-1"],
    "--fsdp2-config-path": ["fsdp2.yaml"],
    "--grad-norm-tolerance": ["0", "0.5", "2"],
    "--handler-name": ["GeneralPretrainHandler"],
    "--lora-register-forward-hook": ["word_embeddings input_layernorm"],
    "--lora-target-modules": ["linear_qkv", "linear_qkv dense", "linear_fc1,linear_fc2"],
    "--memory": ["4MiB", "500MB", "1.5GiB", "64GB", "1TiB"],
    "--memory-error": ["0:1", "1:200"],
    "--module-layouts": ['{"image_encoder":{"tp":1,"cp":2,"pp":1}}'],
    "--next-tockens": ["0", "1"],
    "--noisy-gate-policy": ["RSample"],
    "--noop-layers": ["3", "0,3"],
    "--num-layer-list": ["1,3"],
    "--patch-config": ["model.json"],
    "--pre-tockens": ["65536"],
    "--prof-mbs-list": ["1", "1 2 4"],
    "--prof-repeat-times": ["1", "5 3"],
    "--prof-warmup-times": ["0", "1"],
    "--recompute-num-layers": ["0", "1"],
    "--rope-scaling-type": ["llama3", "yarn"],
    "--rotary-base": ["1e6", "500000.0", "100.5"],
    "--sliding-window": ["0", "8"],
    "--tokenizer-kwargs": ["add_bos_token True", "add_bos_token True pad_token <pad>"],
    "--tolerance": ["0", "0.5", "2"],
    "--use-fsdp1": [f"{key}={word}" for key, words in _FSDP1.items() for word in words.split()],
    "--valid-vocab-size": ["255"],
}


def words_for(flag, action):
    """What may follow `flag` on a command line."""
    if flag in _WORDS:
        return _WORDS[flag]
    if action.choices:
        return [str(choice) for choice in action.choices]
    is_text = action.type in (None, str) or getattr(action.type, "__name__", "") == "Path"
    if is_text or flag.endswith(("-path", "-load", "-template")):
        return ["text", "two words"]
    return _NUMBERS


# Beside the words above, what code and files may give to an option.
_VALUES = {
    "adaptive_clip_grad_norm": [True, False, 0.5, {}, {"clip_grad_ema_decay": 0.9}],
    "disable_ops": [[], ["swiglu", "rotary"]],
    "lora_register_forward_hook": [["word_embeddings"]],
    "lora_target_modules": [["linear_qkv", "dense"]],
    "module_layouts": [{"image_encoder": {"tp": 1, "cp": 2}}],
    "num_layer_list": [[1, 3]],
    "tokenizer_kwargs": [["add_bos_token", "True"]],
    "use_fsdp1": [True, False, {}, {"sharding_strategy": "hybrid", "forward_prefetch": True}],
}


def values_for(option):
    if option.choices:
        return list(option.choices)
    by_type = {bool: [True, False], int: [1, 2], float: [1, 0.5], str: ["text"]}
    values = by_type.get(option.type, []) + _VALUES.get(option.name, [])
    unset = [None] if option.default is None else []
    words = [word for word in _WORDS.get(option.flag, []) if " " not in word]
    return values + words + unset


_MOE = "--num-experts 4 --moe-ffn-hidden-size 32 --disable-bias-linear"
_YARN = (
    "--multi-latent-attention --q-lora-rank 32 --kv-lora-rank 16 --qk-head-dim 16 --v-head-dim 16 "
    "--qk-pos-emb-head-dim 16 --position-embedding-type rope --rope-scaling-type yarn "
    "--rope-scaling-factor 4 --rope-scaling-original-max-position-embeddings 8"
)
_STAGES = "--num-layers 4 --pipeline-model-parallel-size 2"
_AVAILABILITY = "--enable-high-availability --save run --save-interval 4"
_TOKENIZER = "--tokenizer-type PretrainedFromHF --tokenizer-name-or-path text"
_LEGACY = f"--use-legacy-models {_MOE} --moe-router-topk 1"

# The flags that a flag needs beside it to pass validation.
COMPANY = {
    "--beta-fast": _YARN,
    "--beta-slow": _YARN,
    "--enable-high-availability": _AVAILABILITY,
    "--enable-optimizer-state-local-copy": _AVAILABILITY,
    "--expert-interval": _LEGACY,
    "--first-k-dense-replace": _MOE,
    "--fsdp2-config-path": "--use-torch-fsdp2",
    "--moe-router-load-balancing-type": _MOE,
    "--moe-token-dispatcher-type": _MOE,
    "--moe-train-capacity-factor": _LEGACY,
    "--n-shared-experts": _MOE,
    "--noisy-gate-policy": _LEGACY,
    "--noop-layers": _STAGES,
    "--norm-topk-prob": _MOE,
    "--num-layer-list": _STAGES,
    "--rope-scaling-mscale": _YARN,
    "--rope-scaling-mscale-all-dim": _YARN,
    "--rope-scaling-original-max-position-embeddings": _YARN,
    "--rope-scaling-type llama3": "--position-embedding-type rope",
    "--rope-scaling-type yarn": _YARN,
    "--seq-aux": _MOE,
    "--square-alibi-mask": "--fill-neg-inf",
    "--tokenizer-name-or-path": _TOKENIZER,
    "--tokenizer-type": _TOKENIZER,
}
FILES = {"fsdp2.yaml": "sharding_size: 2", "model.json": '{"patch": {}}'}

FSDP2_FILES = [
    "",
    *(f"sharding_size: {size}" for size in ("auto", 1, 2)),
    *(f"{key}_modules: [decoder.layers.0]" for key in ("ignored", "recompute")),
    "sub_modules_to_wrap: ['decoder.layers.{*}', torch.nn.Linear]",
    "use_reentrant: false",
    *(f"reshard_after_forward: {value}" for value in ("true", "false", 2)),
    *(
        f"{key}_dtype: {dtype}"
        for key in ("param", "reduce", "output")
        for dtype in ("fp16", "bf16", "fp32")
    ),
    *(
        f"{key}: {value}"
        for key in ("cast_forward_inputs", "offload_to_cpu", "pin_memory")
        for value in ("true", "false")
    ),
    *(f"num_to_{key}_prefetch: {n}" for key in ("forward", "backward") for n in (0, 2)),
]
_SECTIONS = ("predictor", "ae", "text_encoder", "image_encoder", "text_decoder")
MODEL_FILES = [
    "patch: {}",
    "model_id: gpt",
    *(f"{section}: {{}}" for section in _SECTIONS),
    "patch: {bridge_patch: false, muon_optimizer: false}",
    "{patch: {ae_float32: true}, ae: {dtype: bf16}}",
    "{patch: {infer_fa: true}, generation_config: {kv_cache: true}}",
    "image_encoder: {tp: 1, cp: 2, pp: 1}",
]
