"""New queries over cached keys, on `npu_fused_infer_attention_score`, which has no gradient."""

import torch
from torch import Tensor

from megatron_npu.ops.attention import npu_calls
from megatron_npu.ops.attention.spec import Spec
from megatron_npu.ops.dispatch import takes_npu_kernel


def applies(query: Tensor, key: Tensor, value: Tensor, spec: Spec) -> bool:
    """Return whether this is inference over a cache, within the limits of the kernel."""
    needs_grad = torch.is_grad_enabled() and any(x.requires_grad for x in (query, key, value))
    if needs_grad or spec.dropout or spec.softcap or not (spec.fused and spec.decoding):
        return False
    _, batch, heads, width = query.shape
    return takes_npu_kernel(
        "npu_fused_infer_attention_score",
        query,
        lambda: {
            "fp16 or bf16": query.element_size() == 2 and query.dtype == key.dtype == value.dtype,
            "a head size that is a multiple of 16, up to 512": width % 16 == 0 and width <= 512,
            "value heads no wider than key heads": value.shape[3] <= width,
            "at most 256 heads, and 64 to a group": heads <= min(256, 64 * key.shape[2]),
            "a batch up to 65536, and 262144 keys": batch <= 65536 and len(key) <= 262144,
            "one mask for all heads": spec.mask is None or spec.mask.shape[1] == 1,
            "unpacked input without ALiBi": not (spec.query_lengths or spec.slopes),
        },
        instead="the training attention",
    )


def attention(query: Tensor, key: Tensor, value: Tensor, spec: Spec) -> Tensor:
    """Return the output of the inference kernel, with zeros for a query that sees no key."""
    queries, batch, heads, width = query.shape
    masking = npu_calls.masking(query, len(key), spec, ("pre_tokens", "next_tokens"))
    is_one_masked_query = queries == 1 and spec.mask is not None
    if is_one_masked_query:  # the kernel then has no mode for a query that sees no key
        masking = {"atten_mask": masking["atten_mask"].expand(batch, -1, -1, -1).contiguous()}
    output, _ = torch.ops.npu.npu_fused_infer_attention_score(
        *(npu_calls.widened(x, width).transpose(0, 1).contiguous() for x in (query, key, value)),
        num_heads=heads,
        num_key_value_heads=key.shape[2],
        input_layout="BSND",
        scale=spec.scale,
        **masking,
    )
    if is_one_masked_query:
        output.masked_fill_(masking["atten_mask"].all(-1, keepdim=True), 0)
    return output.transpose(0, 1)[..., : value.shape[3]]
