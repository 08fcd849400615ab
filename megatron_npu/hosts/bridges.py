"""What each host's bridge needs as it is imported: stand-ins before its body, and fixes after."""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from megatron_npu.hosts import stand_ins, versions
from megatron_npu.patching.import_hook import Context, ImportHook
from megatron_npu.patching.patcher import wrapped

_WITH_STAND_INS = ("mcore_bridge.", "megatron.bridge.")


def _treat_our_layers_as_tes(lora: Any) -> None:
    """On an NPU mcore-bridge's LoRA is written for MindSpeed's layers. Ours behave as TE's do."""
    lora.is_torch_npu_available = lambda: False
    lora.LoraParallelLinear.update_layer = wrapped(
        lora.LoraParallelLinear.update_layer, _add_adapter
    )


def _add_adapter(
    original: Callable[..., None], self: Any, name: str, *args: Any, **kwargs: Any
) -> None:
    """Our layers are Megatron's own too, which shows in two places.

    PEFT reads their whole `output_size`, where TE's have only a rank's `out_features`. And it is
    `explicit_expert_comm` that leaves the collectives to the shared experts' overlap.
    """
    base = self.base_layer
    self.out_features = getattr(base, "out_features", self.out_features)
    original(self, name, *args, **kwargs)
    for factor in (self.lora_A[name], self.lora_B[name]):
        if hasattr(factor, "explicit_expert_comm") and getattr(base, "explicit_expert_comm", False):
            factor.explicit_expert_comm = factor.skip_bias_add = True  # the one needs the other


def _report_tes_version(utils: Any) -> None:
    """Megatron-Bridge asks pip's records for it."""
    from megatron_npu.core.extensions.transformer_engine import TE_VERSION

    def version(original: Callable[[str], str], distribution: str) -> str:
        return str(TE_VERSION) if distribution == "transformer-engine" else original(distribution)

    if hasattr(utils, "version"):
        utils.version = wrapped(utils.version, version)


def _accept_mindspeeds_switch(providers: Any) -> None:
    """verl's scripts for NPUs set `use_flash_attn` in the config. Our attention is fused anyway."""
    providers.ModelProviderMixin.use_flash_attn = True


def _skip_mindspeeds_lengths(util: Any) -> None:
    """verl hands MindSpeed each batch's lengths, or warns. We read them from `PackedSeqParams`."""
    util.preprocess_for_mindspeed = lambda *args, **kwargs: None


_AFTER_IMPORT = {
    "mcore_bridge.tuners.lora": _treat_our_layers_as_tes,
    "megatron.bridge.models.model_provider": _accept_mindspeeds_switch,
    "megatron.bridge.peft.utils": _report_tes_version,
    "verl.models.mcore.util": _skip_mindspeeds_lengths,
}


def _needs_stand_ins(name: str) -> bool:
    return f"{name}.".startswith(_WITH_STAND_INS)


@contextmanager
def _importing(name: str) -> Iterator[None]:
    if name in versions.HOSTS:
        versions.check(name)
    if _needs_stand_ins(name):
        stand_ins.answer_imports_of(sys.modules[name])
    yield
    if name in _AFTER_IMPORT:
        _AFTER_IMPORT[name](sys.modules[name])


class _Hook(ImportHook):
    def context_of(self, name: str) -> Context:
        return functools.partial(_importing, name)


def install() -> None:
    """Watch for the bridges, for the rest of the process."""
    named = {*versions.HOSTS, *_AFTER_IMPORT}
    _Hook(lambda name: name in named or _needs_stand_ins(name)).install()
