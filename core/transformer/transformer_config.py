"""TransformerConfig, with our options as further fields and our checks around Megatron's."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

from megatron.core.transformer.transformer_config import TransformerConfig

from megatron_npu.patching import Patcher, shadowing
from megatron_npu.patching.patcher import wrapped
from megatron_npu.settings import options
from megatron_npu.settings.config import check_config
from megatron_npu.settings.fusions import SWITCHES


def post_init(original: Callable[[Any], None], self: TransformerConfig) -> None:
    """Run our checks, and then Megatron's without the settings that it would wrongly refuse."""
    check_config(self)
    if self.virtual_pipeline_model_parallel_size == 1:
        self.virtual_pipeline_model_parallel_size, self.overlap_p2p_comm = None, False
    if self.multi_latent_attention and self.apply_rope_fusion:
        self.apply_rope_fusion = None  # ours is fused then, and old releases refuse True
    # Our permutation is fused whether asked or not, and Megatron would look for TE's.
    with shadowing(self, moe_permute_fusion=False):
        original(self)


def _option_fields() -> dict[str, dataclasses.Field[Any]]:
    """Make a dataclass field for each option that belongs in a config."""
    declarations = []
    for option in options.CONFIG_OPTIONS.values():
        field = dataclasses.field(
            default_factory=functools.partial(options.default, option.name),
            kw_only=True,
            # Megatron 0.16+ derives a flag from each field; ours then replaces it.
            metadata={"argparse_meta": {"arg_names": [option.flag]}},
        )
        declarations.append((option.name, option.type, field))
    holder = dataclasses.make_dataclass("Options", declarations)
    return {field.name: field for field in dataclasses.fields(holder)}


def _with_subclasses(cls: Any) -> Iterator[type]:
    yield cls
    for subclass in cls.__subclasses__():
        yield from _with_subclasses(subclass)


def _add_fields(patcher: Patcher) -> None:
    """Add our fields to the config classes that exist. Those defined later inherit them."""
    upstream = dict(TransformerConfig.__dataclass_fields__)
    ours = _option_fields()
    for name in SWITCHES:
        ours[name] = copy.copy(upstream[name])
        ours[name].default = None

    for cls in dict.fromkeys(_with_subclasses(TransformerConfig)):
        fields = vars(cls).get("__dataclass_fields__", {})
        # A subclass that sets its own default keeps it.
        new = {
            name: field for name, field in ours.items() if fields.get(name) is upstream.get(name)
        }
        if fields and new:
            patcher.assign(cls, "__dataclass_fields__", {**fields, **new})
            if "__init__" in vars(cls):
                init = wrapped(vars(cls)["__init__"], functools.partial(_init, tuple(new)))
                patcher.assign(cls, "__init__", init)


def _init(
    names: tuple[str, ...],
    original: Callable[..., None],
    self: TransformerConfig,
    /,
    *args: Any,
    **kwargs: Any,
) -> None:
    """Store the options among `names`, which the generated `__init__` lacks, and then call it."""
    for name in names:
        if name in SWITCHES:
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
