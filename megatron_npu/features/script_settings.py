"""Give a GPT the settings of the command line that its script's builder leaves out.

NVIDIA's builders up to 0.19 pass on neither RoPE's scaling factor nor its interpolation, so the
model would silently get the defaults. Older ones know nothing of YaRN outside MLA.
"""

import inspect
from typing import TYPE_CHECKING

from megatron.core.transformer.identity_op import IdentityOp

from megatron_npu.errors import UnsupportedError
from megatron_npu.settings import architecture
from megatron_npu.settings.options import get, parsed_arguments

if TYPE_CHECKING:
    from megatron.core.models.gpt import GPTModel
    from megatron.core.transformer import TransformerConfig

# For each keyword of GPTModel, the argument that holds its value.
_DROPPED = {
    "rope_scaling_factor": "rope_scaling_factor",
    "seq_len_interpolation_factor": "rotary_seq_len_interpolation_factor",
}
_DEFAULTS = {"rope_scaling_factor": 8.0, "seq_len_interpolation_factor": None}


def complete(call: inspect.BoundArguments) -> None:
    """Add the dropped settings to a call of GPTModel's constructor, where it has the defaults."""
    args = parsed_arguments()
    if not _is_the_runs_model(call.arguments["config"]):
        return
    for keyword, name in _DROPPED.items():
        is_default = call.arguments.get(keyword, _DEFAULTS[keyword]) == _DEFAULTS[keyword]
        if is_default and get(args, name) is not None:
            call.arguments[keyword] = get(args, name)
    config = call.arguments["config"]
    if get(args, "position_embedding_type") == "yarn" and not config.multi_latent_attention:
        add_yarn(config, architecture.computed_by(architecture.saved_in(vars(args))))


def add_yarn(config: "TransformerConfig", model: architecture.Architecture) -> None:
    """Give a config YaRN's settings, which Megatron reads from it although they are no fields."""
    architecture.require_release(model)
    for name in architecture.PLAIN_YARN:
        attribute = name if name.startswith("yarn_") else f"yarn_{name}"
        setattr(config, attribute, getattr(config, attribute, model[name]))


def refuse_dropped_norms(model: "GPTModel") -> None:
    """Refuse a layer spec that lacks the norms of queries and keys which a flag asks for."""
    args = parsed_arguments()
    if not (_is_the_runs_model(model.config) and get(args, "qk_l2_norm")):
        return
    for layer in model.decoder.layers:
        if isinstance(getattr(layer.self_attention, "q_layernorm", 0), IdentityOp | None):
            raise UnsupportedError(
                "This script builds these layers without the norms of --qk-l2-norm. Use "
                "--transformer-impl transformer_engine."
            )


def _is_the_runs_model(config: "TransformerConfig") -> bool:
    """A script may build a second model, such as a teacher, that the flags do not describe."""
    args = parsed_arguments()
    return all(get(args, name) == getattr(config, name) for name in ("num_layers", "hidden_size"))
