"""DeepSeek's sparse attention (DSA): Megatron's modules and weights, on our operator."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from megatron_npu import compat
from megatron_npu.errors import UnsupportedError
from megatron_npu.features import micro_batch
from megatron_npu.features.sparse_attention import Batch, Share
from megatron_npu.layers.attention_mask import Scores, document_lengths, read_mask
from megatron_npu.layers.packed_seq_params import is_packed, read_params, read_unpacked
from megatron_npu.log import notice
from megatron_npu.ops.hadamard import hadamard
from megatron_npu.ops.packing import Packing, padding_rows
from megatron_npu.ops.sparse_attention import Indexer, Spec
from megatron_npu.patching import Patcher
from megatron_npu.releases import Releases
from megatron_npu.settings import options

if TYPE_CHECKING:
    from megatron.core.packed_seq_params import PackedSeqParams
    from megatron.core.transformer.experimental_attention_variant.dsa import DSAIndexer, DSAttention

_MODULE = "megatron.core.transformer.experimental_attention_variant.dsa"


def forward(
    original: Callable[..., Tensor],
    self: DSAttention,
    query: Tensor,
    key: Tensor,
    value: Tensor | None,
    attention_mask: Tensor | None,
    x: Tensor,
    qr: Tensor,
    position_ids: Tensor | None = None,
    attn_mask_type: Any = None,
    attention_bias: Tensor | None = None,
    packed_seq_params: PackedSeqParams | None = None,
    up_v_weight: Tensor | None = None,
) -> Tensor:
    """Attend over the keys that the indexer chooses, and attach the indexer's loss."""
    if value is not None or up_v_weight is None:
        notice("Sparse attention that is not absorbed runs as in Megatron, and holds all scores.")
        rest = position_ids, attn_mask_type, attention_bias, packed_seq_params, up_v_weight
        return original(self, query, key, value, attention_mask, x, qr, *rest)
    config, groups = self.config, self.pg_collection
    query, key = (each.unsqueeze(1) if each.dim() == 3 else each for each in (query, key))
    batch = _read_batch(self, query, attention_mask, packed_seq_params)
    share = Share(batch, groups.tp, groups.cp)
    spec = Spec(
        query_lengths=(),
        key_lengths=(),
        topk=self.index_topk,
        scale=self.softmax_scale,
        value_width=config.kv_lora_rank,
        relu=config.dsa_indexer_scoring_relu,
        sparse_loss=config.dsa_indexer_use_sparse_loss,
        fused=options.fuses(config, "sparse_attention"),
    )
    shared = _chosen_keys(self, packed_seq_params, attention_mask) if self.index_share else {}
    students = None
    if not self.skip_topk:
        learns = self.training and torch.is_grad_enabled() and bool(config.dsa_indexer_loss_coeff)
        with torch.set_grad_enabled(learns):
            operands = self.indexer.forward_before_topk(x.detach(), qr.detach(), packed_seq_params)
            indexers = share.indexer_of_each_call(Indexer(*map(_by_sample, operands)))
        shared[self.layer_number] = share.select(indexers, spec)
        students = indexers if any(each.requires_grad for each in operands) else None

    rows = _by_sample(query), _by_sample(key).squeeze(1)
    latent, loss = share.attend(*rows, shared[self.source_layer], spec, students)
    output = torch.einsum("tnc,ndc->tnd", latent, up_v_weight).flatten(1)
    output = output.unflatten(0, (query.shape[1], -1)).transpose(0, 1).contiguous()
    return _with_loss(self, output, loss, batch.tokens) if students else output


def _chosen_keys(layer: DSAttention, params: PackedSeqParams | None, mask: Tensor | None) -> Any:
    """Return this micro-batch's keys by layer. Megatron's place for them is shared by all."""
    if (notes := micro_batch.notes()) is None:
        return layer._get_index_share_topk_holder(params, mask)
    return notes.setdefault("chosen keys", {})


def _by_sample(x: Tensor) -> Tensor:
    return x.transpose(0, 1).flatten(0, 1)


def _read_batch(
    layer: DSAttention, query: Tensor, mask: Tensor | None, params: PackedSeqParams | None
) -> Batch:
    group = layer.pg_collection.cp
    own, samples, heads, _ = query.shape
    length = own * group.size()
    if is_packed(params):
        packing, _ = read_params(params, length, length, group.size())
        return Batch(packing, padding_rows(packing, 1, 0).ranges)
    if (documents := document_lengths(mask)) is None:
        scores = Scores(samples, heads, own, length, group if group.size() > 1 else None)
        # Hosts pass their tokenizer's [batch, keys] mask, which Transformer Engine ignores.
        is_ignored = mask is None or mask.shape in scores.shapes_of_tokens
        if not is_ignored and read_mask(mask, scores, causal=True, reader=layer).mask is not None:
            raise UnsupportedError(
                "Sparse attention takes no mask but the causal one. Pad on the right, or pack."
            )
    lengths = read_unpacked(length, group.size()).lengths * samples
    known = micro_batch.current()
    return Batch(Packing(lengths, lengths, documents or ()), known.padded_rows if known else ())


def _with_loss(layer: DSAttention, output: Tensor, own_sum: Tensor, tokens: int) -> Tensor:
    """Log the indexer's loss, and weigh its gradient so that it is that of one rank."""
    config, groups = layer.config, layer.pg_collection
    upstream = importlib.import_module(_MODULE)
    is_a_sum = config.calculate_per_token_loss
    share = own_sum * (config.dsa_indexer_loss_coeff / (1 if is_a_sum else max(tokens, 1)))
    logged = share.detach() * (1 if is_a_sum else groups.cp.size())
    if groups.tp.size() > 1:
        dist.all_reduce(logged, group=groups.tp)
    over_ranks = groups.cp if groups.cp.size() > 1 else None
    save = upstream.DSAIndexerLossLoggingHelper.save_loss_to_tracker
    save(
        logged,
        layer.layer_number,
        config.num_layers + (config.mtp_num_layers or 0),
        reduce_group=over_ranks if is_a_sum else None,
        avg_group=None if is_a_sum else over_ranks,
        **compat.raw_loss_keywords(save, logged / config.dsa_indexer_loss_coeff),
    )
    # Megatron averages the indexer's gradients over the tensor-parallel ranks.
    return upstream.DSAIndexerLossAutoScaler.apply(output, share * groups.tp.size())


def rotate_activation(x: Tensor) -> Tensor:
    """Apply the Hadamard rotation, in any dtype."""
    return hadamard(x)


def indexer_init(original: Callable[..., None], self: DSAIndexer, *args: Any, **kw: Any) -> None:
    """Build the indexer, frozen if it has no loss."""
    original(self, *args, **kw)
    self.requires_grad_(bool(self.config.dsa_indexer_loss_coeff))


def project_weights(self: DSAIndexer, x: Tensor) -> Tensor:
    """Return the weights of the indexer's heads, in the model's dtype or in fp32."""
    if self.config.dsa_indexer_weights_proj_output_dtype == "fp32":
        return F.linear(x.float(), self.linear_weights_proj.weight.float())
    return self.linear_weights_proj(x)[0]


def patch(patcher: Patcher) -> None:
    patcher.wrap(
        f"{_MODULE}.DSAttention.forward",
        forward,
        why="Sparse attention on Ascend's kernels, and with memory linear in the length",
        releases=compat.HAS_ATTENTION_VARIANTS,
    )
    patcher.replace(
        f"{_MODULE}.rotate_activation",
        rotate_activation,
        why="The Hadamard rotation without a CUDA package",
        releases=compat.HAS_ATTENTION_VARIANTS,
    )
    patcher.wrap(
        f"{_MODULE}.DSAIndexer.__init__",
        indexer_init,
        why="DDP would wait for the gradients of an indexer that has no loss",
        releases=Releases(since="0.19", before="0.21"),
    )
    patcher.replace(
        f"{_MODULE}.DSAIndexer._project_indexer_weights",
        project_weights,
        why="It would round to bf16 in any model, or call Transformer Engine's GEMM",
        releases=Releases(since="0.20"),
    )
