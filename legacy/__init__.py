"""Mirrors megatron.legacy, which Megatron-LM's source has up to 0.17 and no wheel has."""

from megatron_npu.errors import UnsupportedError


def refuse_legacy_models(args: object) -> None:
    """Its layers call apex and flash-attn directly, and nothing here replaces them."""
    if getattr(args, "use_legacy_models", False):
        raise UnsupportedError(
            "--use-legacy-models is not supported. Drop it to train a core model."
        )
