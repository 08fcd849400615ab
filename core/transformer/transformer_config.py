"""Our options as fields of TransformerConfig, and our checks around Megatron's."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch.nn.functional as F
from megatron.core.transformer.enums import AttnBackend
from megatron.core.transformer.transformer_config import TransformerConfig

from megatron_npu import options
from megatron_npu.backends.determinism import request_deterministic_algorithms
from megatron_npu.core.extensions.unsupported import refuse_unsupported
from megatron_npu.core.tensor_parallel.mc2 import check_mc2
from megatron_npu.core.transformer.transformer_block import check_num_layer_list
from megatron_npu.errors import OptionError
from megatron_npu.patching import Patcher
from megatron_npu.patching.patcher import wrapped


def _can_fuse_rope(config: Any) -> bool:
    return not (getattr(config, "mrope_section", None) or config.flash_decode)


def _is_plain_swiglu(config: Any) -> bool:
    altered = (
        "glu_linear_offset",
        "activation_func_clamp_value",
        "activation_func_tanh_clamp_scale",
    )
    return _is_swiglu(config) and not any(getattr(config, name, None) for name in altered)


def _is_swiglu(config: Any) -> bool:
    return config.gated_linear_unit and config.activation_func is F.silu


# Megatron's fusion switches, which are off in a plain config. Ours default to None, "on if that
# changes no result", so that an explicit False can still be told apart and honoured.
_SWITCHES: dict[str, Callable[[Any], bool]] = {
    "apply_rope_fusion": _can_fuse_rope,
    "bias_activation_fusion": _is_plain_swiglu,
    "masked_softmax_fusion": lambda config: True,
}


def post_init(original: Callable[[Any], None], self: Any) -> None:
    vars(self).update(
        options.checked({name: options.value(self, name) for name in options.OPTIONS})
    )
    refuse_unsupported(self)
    _choose_fusions(self)
    self.attention_backend = _as_attention_backend(self.attention_backend)
    if self.virtual_pipeline_model_parallel_size == 1:
        self.virtual_pipeline_model_parallel_size, self.overlap_p2p_comm = None, False
    check_num_layer_list(self)
    original(self)
    check_mc2(self)
    if self.use_deter_comp:
        request_deterministic_algorithms()


def _choose_fusions(config: Any) -> None:
    for switch, is_harmless in _SWITCHES.items():
        if getattr(config, switch) is None:
            setattr(config, switch, is_harmless(config))
    # MLA's fused RoPE is a triton kernel.
    if not options.fuses(config, "rotary") or config.multi_latent_attention:
        config.apply_rope_fusion = False
    if not options.fuses(config, "swiglu") and _is_plain_swiglu(config):
        config.bias_activation_fusion = False
    if not options.fuses(config, "softmax"):
        config.masked_softmax_fusion = False


def _as_attention_backend(backend: Any) -> Any:
    if not isinstance(backend, str):
        return backend
    if backend not in AttnBackend.__members__:
        names = ", ".join(AttnBackend.__members__)
        raise OptionError(f"attention_backend must be one of {names}, not {backend!r}.")
    return AttnBackend[backend]


def _option_fields() -> dict[str, dataclasses.Field[Any]]:
    declarations = [
        (
            option.name,
            option.type,
            dataclasses.field(
                default_factory=functools.partial(options.default, option.name),
                kw_only=True,
                # Megatron 0.16+ derives a flag from each field; ours then replaces it.
                metadata={"argparse_meta": {"arg_names": [option.flag]}},
            ),
        )
        for option in options.OPTIONS.values()
    ]
    holder = dataclasses.make_dataclass("Options", declarations)
    return {field.name: field for field in dataclasses.fields(holder)}


def _with_subclasses(cls: Any) -> Iterator[type]:
    yield cls
    for subclass in cls.__subclasses__():
        yield from _with_subclasses(subclass)


def _add_fields(patcher: Patcher) -> None:
    """Extend the dataclasses that exist. Those defined later inherit the fields by themselves."""
    stock = dict(TransformerConfig.__dataclass_fields__)
    ours = _option_fields()
    for name in _SWITCHES:
        ours[name] = copy.copy(stock[name])
        ours[name].default = None

    for cls in dict.fromkeys(_with_subclasses(TransformerConfig)):
        fields = vars(cls).get("__dataclass_fields__", {})
        # A subclass that sets its own default keeps it.
        new = {name: field for name, field in ours.items() if fields.get(name) is stock.get(name)}
        if fields and new:
            patcher.assign(cls, "__dataclass_fields__", {**fields, **new})
            if "__init__" in vars(cls):
                init = wrapped(vars(cls)["__init__"], functools.partial(_init, tuple(new)))
                patcher.assign(cls, "__init__", init)


def _init(
    names: tuple[str, ...], original: Callable[..., None], self: Any, /, *args: Any, **kwargs: Any
) -> None:
    for name in names:
        if name in _SWITCHES:
            kwargs.setdefault(name, None)
        else:
            setattr(self, name, kwargs.pop(name, options.value(self, name)))
    original(self, *args, **kwargs)


def patch(patcher: Patcher) -> None:
    config = "megatron.core.transformer.transformer_config.TransformerConfig"
    patcher.apply(
        f"{config}.__init__",
        "wrap",
        lambda: _add_fields(patcher),
        why="Our options are fields of every config, and its fusions default to on",
    )
    patcher.wrap(
        f"{config}.__post_init__",
        post_init,
        why="Check the options, and refuse the features that we lack in one message",
    )
