"""Our flags in Megatron's parser, and our first three stages of settings around its validation."""

import importlib
import os
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from megatron_npu import backends, compat
from megatron_npu.checkpoints import saved_arguments
from megatron_npu.errors import raise_all
from megatron_npu.patching import Patcher, overriding, shadowing
from megatron_npu.settings import parser as our_parser
from megatron_npu.settings.check import check
from megatron_npu.settings.options import get
from megatron_npu.settings.resolve import is_sharded, resolve, uses_megatrons_fsdp
from megatron_npu.settings.translate import translate
from megatron_npu.settings.unknown_flags import UnknownFlags
from megatron_npu.training import global_vars

Provider = Callable[[ArgumentParser], ArgumentParser]


def parse_args(
    original: Callable[..., Namespace],
    extra_args_provider: Provider | None = None,
    *args: Any,
    **kwargs: Any,
) -> Namespace:
    """Parse our flags too. Unknown ones end the run in one message with all other problems."""
    unknown = UnknownFlags()

    def provider(parser: ArgumentParser) -> ArgumentParser:
        our_parser.remove_our_flags(parser)
        if extra_args_provider:
            parser = extra_args_provider(parser)
        our_parser.add_flags(parser)
        return unknown.collect_from(parser)

    our_parser.read_patch_config()
    parsed = original(provider, *args, **kwargs)
    unknown.refuse(lambda: raise_all([*translate(parsed), *check(parsed)]))
    weights = (get(parsed, name) for name in ("load", "pretrained_checkpoint"))
    if not get(parsed, "num_layers") and any(map(saved_arguments.is_from_hugging_face, weights)):
        parsed.use_checkpoint_args = True  # since nothing else describes the model
    return parsed


def add_tokenizer_args(original: Provider, parser: ArgumentParser) -> ArgumentParser:
    parser = original(parser)
    our_parser.add_tokenizer_flags(parser)
    return parser


def validate_args(original: Callable[..., Any], args: Namespace, *rest: Any, **kwargs: Any) -> Any:
    """Translate, check and resolve, and then let Megatron validate. No file need exist."""
    saved_arguments.choose_layers_that_group_experts(args)
    raise_all([*translate(args), *check(args)])
    vars(args).update(resolve(args))
    with megatrons_validation("megatron.training.arguments", args, parallel=args):
        return original(args, *rest, **kwargs)


@contextmanager
def megatrons_validation(module_name: str, args: Namespace, parallel: Any) -> Iterator[None]:
    """Let through what only upstream Megatron cannot do, and then print the arguments.

    `parallel` is the part of `args` that has the parallel layout.
    """
    module = importlib.import_module(module_name)
    variable_lengths = get(args, "variable_seq_lengths")
    with (
        shadowing(module, _print_args=lambda title, args: None),  # it would print what we hide
        shadowing(args, **_hiding_what_we_add(args)),
        cuda_variables(has_fsdp=is_sharded(args) or uses_megatrons_fsdp(args)),
    ):
        yield
    if getattr(parallel, "virtual_pipeline_model_parallel_size", None) == 1:
        parallel.virtual_pipeline_model_parallel_size = None
        parallel.overlap_p2p_comm = parallel.align_param_gather = False
    if variable_lengths:  # which Megatron has reset
        args.variable_seq_lengths = parallel.variable_seq_lengths = True
        if not get(args, "num_experts"):  # old releases check the dispatcher even so
            args.moe_token_dispatcher_type = "alltoall"
    module._print_args("arguments", args)
    global_vars.prepare_when_set(args)


def _hiding_what_we_add(args: Namespace) -> dict[str, Any]:
    """Values to show to Megatron's validation, whose assertions would refuse the real ones."""
    shown: dict[str, Any] = {}
    if counts := get(args, "num_layer_list"):
        # Megatron demands equal stages unless it knows the size of the first.
        shown["decoder_first_pipeline_num_layers"] = counts[0]
    if get(args, "rotary_interleaved") and args.position_embedding_type == "rope":
        shown["apply_rope_fusion"] = False  # which 0.12 and 0.13 refuse beside it
        if get(args, "use_legacy_models"):
            shown["rotary_interleaved"] = False
    # These would need a newer Transformer Engine than we report, or one at all.
    if get(args, "delay_wgrad_compute") and args.transformer_impl == "transformer_engine":
        shown["delay_wgrad_compute"] = False
    for name in ("fine_grained_activation_offloading", "log_max_attention_logit", "qk_clip"):
        if get(args, name):
            shown[name] = False
    if get(args, "position_embedding_type") == "yarn":  # for which Megatron turns it off
        shown["apply_rope_fusion"] = args.apply_rope_fusion
    if is_sharded(args):  # we keep a tied embedding in the root's unit
        shown["untie_embeddings_and_output_weights"] = True
        if args.tensor_model_parallel_size > 1:  # and the tensor ranks' shards apart in torch_dcp
            shown["ckpt_format"] = "torch_dist"
    return shown


def cuda_variables(has_fsdp: bool) -> AbstractContextManager[None]:
    """Megatron insists on values of variables that only CUDA and NCCL read."""
    if backends.activate().name == "cuda":
        return nullcontext()
    connections = "8" if has_fsdp else "1"
    return overriding(os.environ, {"CUDA_DEVICE_MAX_CONNECTIONS": connections, "NCCL_ALGO": "Ring"})


def core_transformer_config_from_args(
    original: Callable[..., Any], args: Namespace, *rest: Any, **kwargs: Any
) -> Any:
    """Give the first YaRN the context before its extension, where it reads it."""
    config = original(args, *rest, **kwargs)
    if config.multi_latent_attention and "original_max_position_embeddings" in vars(args):
        config.max_position_embeddings = args.original_max_position_embeddings
    return config


def patch_arguments(patcher: Patcher) -> None:
    module = "megatron.training.arguments"
    patcher.wrap(
        f"{module}.parse_args",
        parse_args,
        why="Our flags, a fractional --rotary-base, and further choices such as hccl",
    )
    patcher.wrap(
        f"{module}._add_tokenizer_args",
        add_tokenizer_args,
        why="--tokenizer-type PretrainedFromHF and its flags",
    )
    patcher.wrap(
        f"{module}.validate_args",
        validate_args,
        why="Refuse what we lack in one message, and build no needless attention mask",
    )
    patcher.wrap(
        f"{module}.core_transformer_config_from_args",
        core_transformer_config_from_args,
        why="MLA's YaRN takes the extended context for the original one",
        releases=compat.HAS_THE_FIRST_YARN,
    )
