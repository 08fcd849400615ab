import pytest
import torch
from megatron.core.models.common.embeddings import RotaryEmbedding, apply_rotary_pos_emb

from tests.harness import workload
from tests.harness.batches import packed_params
from tests.harness.job import Job
from tests.ops.test_rotary import KERNELS, complex_product
from tests.support import check_against_fp64

pytestmark = pytest.mark.usefixtures("model_parallel")


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("lengths", [None, [4, 1, 7]], ids=["batch", "packed"])
@pytest.mark.parametrize(
    ("percent", "interleaved", "stretch", "mscale"),
    [(1.0, False, None, 1.0), (0.5, True, None, 1.0), (0.5, False, 4.0, 1.3)],
    ids=["plain", "ChatGLM", "scaled"],
)
def test_rope_is_a_complex_product(percent, interleaved, stretch, mscale, lengths, fused):
    settings = {"rotary_interleaved": interleaved, "use_fused_rotary_pos_emb": fused}
    config = workload.make_model(Job(layers=1, config=settings)).config
    angles = RotaryEmbedding(16, percent, interleaved, stretch)(max(lengths or [12]))
    width, ends = int(16 * percent), lengths and packed_params(lengths).cu_seqlens_q
    positions = torch.cat([torch.arange(n) for n in lengths or [12]]).double() / (stretch or 1)
    exact = positions[:, None, None, None] * 10000 ** (-torch.arange(0, width, 2).double() / width)
    gain = torch.where(torch.arange(16) < width, mscale, 1.0)

    def ours(x):
        turned = apply_rotary_pos_emb(x[:, 0] if lengths else x, angles, config, ends, mscale)
        return turned[:, None] if lengths else turned

    check_against_fp64(
        ours,
        lambda x: complex_product(x, exact, interleaved) * gain,
        torch.randn(12, 1 if lengths else 2, 3, 16),
        kernels=KERNELS if fused else (),
    )


@pytest.mark.releases(since="0.15", reason="Megatron takes such angles from 0.15")
def test_packed_input_may_bring_an_angle_for_each_token():
    config, angles = workload.make_model(Job(layers=1)).config, torch.randn(12, 1, 1, 8)
    both, ends = torch.cat([angles, angles], -1).cuda(), packed_params([5, 7]).cu_seqlens_q
    check_against_fp64(
        lambda x: apply_rotary_pos_emb(x[:, 0], both, config, ends)[:, None],
        lambda x: complex_product(x, angles, False),
        torch.randn(12, 1, 3, 16),
        kernels=KERNELS,
    )
