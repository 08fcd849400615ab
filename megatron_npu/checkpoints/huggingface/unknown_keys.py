"""Find the keys of a config.json that would change the maths, and that no family has read.

A config may hold anything, such as the version of the tool that saved it. So a key that
Transformers does not declare counts only if its name has one of the words of a model's maths.
"""

import re
from collections.abc import Collection
from typing import Any

from megatron_npu.errors import UnsupportedError

_MATHS = re.compile(
    r"activ|alibi|attention|attn|bias|cap|clamp|clip|embed|eps|expert|gat(e|ing)|glu|group|head|"
    r"layer|logit|mlp|moe|multipl|mup|norm|position|qk|rank|resid|rope|rotary|rout|scal|scor|sink|"
    r"softmax|sparse|topk|window",
    re.IGNORECASE,
)
# These concern training, decoding or the way in which Transformers computes the same.
_HARMLESS = re.compile(
    r"_.*|.*(_token_id|_version|dropout|_pdrop|_implementation)|summary_.*|.*aux_loss.*|"
    r"output_(attentions|hidden_states|past|router_logits|scores)|"
    r"architectures|model_type|auto_map|(torch_)?dtype|use_cache|initializer_range|pretraining_tp|"
    r"num_beam_groups|add_cross_attention|tie_encoder_decoder|pruned_heads|transformers_weights"
)


class Watched:
    """A parsed config that remembers which of its fields were read."""

    def __init__(self, parsed: Any) -> None:
        self.parsed, self.read = parsed, set[str]()

    def __getattr__(self, field: str) -> Any:
        self.read.add(field)
        return getattr(self.parsed, field)


def refuse_unread(config: dict[str, Any], watched: Watched, known: Collection[str]) -> None:
    """Refuse the keys that were not read, unless they are `known` or can have no effect."""
    kind, read = type(watched.parsed), {*watched.read, *known}
    for pair in kind.attribute_map.items():  # two names for one field
        read |= set(pair) if read.intersection(pair) else set()
    declared = vars(kind).get("__annotations__", {})

    def may_matter(key: str, value: Any) -> bool:
        if key == "layer_types" and isinstance(value, list):
            has_window = "sliding_window" in read and watched.sliding_window
            return set(value) != {"sliding_attention" if has_window else "full_attention"}
        if key in declared:
            return value is not None and value != getattr(kind, key, None)
        return bool(value and _MATHS.search(key))

    unread = {key: x for key, x in config.items() if not (key in read or _HARMLESS.fullmatch(key))}
    if unknown := [f"{key} to {x!r}" for key, x in unread.items() if may_matter(key, x)]:
        raise UnsupportedError(
            f"config.json sets {', '.join(unknown)}, which we do not know for this family and "
            "which may change what the model computes. If it does not, remove it from the file."
        )
