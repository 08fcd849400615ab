"""QK-clip, which after each step scales down the heads whose largest logit passed a threshold.

Megatron's own cannot scale a weight that tensor parallelism or the optimizer has split.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor, nn

from megatron_npu import compat
from megatron_npu.patching import Patcher

# Of a weight whose main copy is a shard: where that starts among the weight's numbers.
SHARD_START = "main_shard_start"


@torch.no_grad()
def clip_qk(model: Sequence[nn.Module], log_max_only: bool = False) -> float:
    """Clip this rank's heads, and return the largest logit that they saw in this step."""
    modules: Iterator[Any] = (module for chunk in model for module in chunk.modules())
    layers = [module for module in modules if _largest_logits(module) is not None]
    if not layers:
        return 0.0
    logits = torch.stack([_largest_logits(layer) for layer in layers])
    replicas = parallel_state.get_data_parallel_group(with_context_parallel=True)
    dist.all_reduce(logits, dist.ReduceOp.MAX, replicas)
    for layer, largest in zip(layers, logits, strict=True):
        layer.core_attention.current_max_attn_logits = None
        if not log_max_only:
            threshold = layer.config.qk_clip_threshold
            clip = _clip_latent if layer.config.multi_latent_attention else _clip_grouped
            clip(layer, threshold / largest.clamp(min=threshold))
    return logits.max().item()


def _largest_logits(module: nn.Module) -> Any:
    return getattr(getattr(module, "core_attention", None), "current_max_attn_logits", None)


def _clip_grouped(layer: Any, factors: Tensor) -> None:
    """The queries of a group share their key, so all take the factor of the worst."""
    config, groups = layer.config, layer.num_query_groups_per_partition
    factors = factors.view(groups, -1).amin(1)
    width = config.kv_channels
    queries = config.num_attention_heads // config.num_query_groups * width
    gates = queries if compat.newer_attribute(config, "attention_output_gate") else 0
    parts = (
        (queries, config.qk_clip_alpha),
        (gates, 0),
        (width, 1 - config.qk_clip_alpha),
        (width, 0),
    )
    _scale_rows(layer.linear_qkv, factors, parts)


def _clip_latent(layer: Any, factors: Tensor) -> None:
    """All heads share the rotary key, so the rotary query takes the whole factor."""
    config = layer.config
    queries = layer.linear_q_up_proj if config.q_lora_rank else layer.linear_q_proj
    plain, alpha = config.qk_head_dim, config.qk_clip_alpha
    _scale_rows(queries, factors, [(plain, alpha), (config.qk_pos_emb_head_dim, 1)])
    _scale_rows(layer.linear_kv_up_proj, factors, [(plain, 1 - alpha), (config.v_head_dim, 0)])


def _scale_rows(linear: Any, factors: Tensor, parts: Sequence[tuple[int, float]]) -> None:
    """Each factor has a block of rows, whose `parts` are some rows and the power that they take."""
    blocks = [(factors**power)[:, None].expand(-1, rows) for rows, power in parts]
    by_row = torch.cat(blocks, 1).flatten()
    for parameter in (linear.weight, linear.bias):
        if parameter is None or not parameter.requires_grad:
            continue
        scale = by_row.view(-1, *[1] * (parameter.dim() - 1)).expand_as(parameter)
        parameter.data.mul_(scale)
        main = getattr(parameter, "main_param", None)
        if main is not None and main.dtype != parameter.dtype:
            start = getattr(parameter, SHARD_START, 0)
            main.data.mul_(scale.flatten()[start : start + main.numel()].view_as(main))


def note_shards(optimizer: Any) -> None:
    """Have each weight of a distributed optimizer know which of its parts this rank updates."""
    for parameter in getattr(optimizer, "model_param_gbuf_map", ()):
        own = optimizer._get_model_param_range_map(parameter)["param"]
        setattr(parameter, SHARD_START, own.start)


def patch(patcher: Patcher) -> None:
    patcher.replace(
        "megatron.core.optimizer.qk_clip.clip_qk",
        clip_qk,
        why="QK-clip under any layout, in MTP's layers too, and with one host sync",
        releases=compat.HAS_QK_CLIP,
    )
