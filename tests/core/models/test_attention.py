"""ALiBi, windows and cached decoding in whole models."""

import pytest
import torch
from megatron.core.inference.contexts import StaticInferenceContext
from megatron.core.transformer.enums import AttnMaskType

from megatron_npu.errors import MegatronNpuError, UnsupportedError
from tests.core.transformer.test_dot_product_attention import build
from tests.core.transformer.test_multi_latent_attention import MLA
from tests.harness import workload
from tests.harness.job import Job
from tests.ops.oracle import KERNELS, SECOND_VERSION, formula, operands, outside
from tests.support import ON_NPU, Calls, assert_close, check_against_fp64

# BLOOM's slopes for 6 heads: those for 4, and the first and third of those for 8.
SLOPES = (2**-2, 2**-4, 2**-6, 2**-8, 2**-1, 2**-3)
SIX_HEADS = Job(positions="alibi", layers=2, hidden=96, heads=6, groups=2)


def check_alibi(job):
    with workload.layout(job):
        module = workload.make_model(job).decoder.layers[1].self_attention.core_attention
        heads = 6 // job.tp
        slopes = SLOPES[torch.distributed.get_rank() * heads :][:heads]
        check_against_fp64(
            lambda *qkv: module(*qkv, None),
            lambda *qkv: formula(*qkv, causal=True, slopes=slopes, scale=0.25),
            *operands(heads=heads, groups=2 // job.tp),
            kernels=SECOND_VERSION,
        )


@pytest.mark.parametrize("config", [{}, {"apply_query_key_layer_scaling": True}], ids=str)
def test_alibi(config):
    check_alibi(SIX_HEADS.but(config=config))


def test_each_tensor_rank_takes_the_slopes_of_its_heads(ranks):
    ranks(2).call(check_alibi, SIX_HEADS.but(tp=2, impl="local"))


def test_alibi_is_refused_for_bidirectional_layers(model_parallel):
    with pytest.raises(UnsupportedError, match="bidirectional"):
        build(mask_type=AttnMaskType.padding).use_alibi(SLOPES)


def test_a_sliding_window_of_3_shows_4_keys(model_parallel):
    module, band = build(sliding_window=3), torch.ones(12, 12).tril().triu(-3) == 0
    check_against_fp64(
        lambda *qkv: module(*qkv, None),
        lambda *qkv: formula(*qkv, mask=band),
        *operands(),
        kernels=KERNELS,
    )


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"sliding_window": 3, "window_size": (4, 0)}, "contradicts"),
        ({"window_size": (4, -2)}, "-1 for no limit"),
        ({"sliding_window": -3}, "a whole number"),
    ],
)
def test_bad_windows_are_refused(config, message):
    with pytest.raises(MegatronNpuError, match=message):
        workload.make_config(Job(config=config))


MODELS = {
    "llama": Job(),
    "window": Job(config={"sliding_window": 4}),
    "alibi": Job("gpt2", impl="local", positions="alibi"),
    "mla": Job(config=MLA),
}


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("masks", ["none", "padding", "full"])
@pytest.mark.parametrize("name", MODELS)
def test_cached_decoding_equals_one_pass_over_each_sample_alone(model_parallel, name, masks, dtype):
    model = workload.make_model(MODELS[name].but(dtype=dtype)).eval()
    tokens, positions = torch.randint(256, (2, 12)).cuda(), torch.arange(12).cuda().expand(2, 12)
    pads = [0, 0 if masks == "none" else 3]  # on the left
    hidden = (torch.arange(12) < torch.tensor(pads)[:, None])[:, None, None]
    hidden = hidden | outside(12, 12, (None, 0)) if masks == "full" else hidden
    context, pieces = StaticInferenceContext(2, 16), []
    context.materialize_only_last_token_logits = False
    if hasattr(context, "config"):
        context.config.materialize_only_last_token_logits = False
    with torch.no_grad(), Calls() as calls:
        for start, end in [(0, 5), (5, 6), (6, 10), (10, 11), (11, 12)]:
            mask = hidden[:, :, start:end, :end] if masks == "full" else hidden[..., :end]
            inputs = (
                tokens[:, start:end],
                positions[:, start:end],
                None if masks == "none" else mask.cuda(),
            )
            pieces.append(model(*inputs, inference_context=context, runtime_gather_output=True))
            context.sequence_len_offset = end
    is_fused = ON_NPU and dtype == "float16" and name != "alibi"
    assert calls.counts["npu::npu_fused_infer_attention_score"] == 4 * 2 * is_fused
    for sample, pad in enumerate(pads):
        alone = model(tokens[sample : sample + 1, pad:], positions[:1, : 12 - pad], None)
        assert_close(torch.cat(pieces, 1)[sample, pad:], alone[0], getattr(torch, dtype))
