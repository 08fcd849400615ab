"""Where an NPU quietly computes something else, so does the emulator."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from tests.support import assert_close

# These hold for the hardware too, so a run there checks our reading of its documentation.
pytestmark = pytest.mark.npu
npu = torch.ops.npu


def weights_of(**masking):
    """With equal scores and one-hot values, attention returns its weights."""
    q, v = torch.zeros(16, 1, 16, device="npu"), torch.eye(16, device="npu")[:, None]
    return npu.npu_fusion_attention(q, q, v, 1, "SBH", **masking)[0][:, 0].cpu()


def test_attention_without_a_mask_is_not_causal():
    assert_close(weights_of(sparse_mode=2, next_tockens=0), torch.full((16, 16), 1 / 16))


def test_true_hides_a_key():
    future = torch.ones(16, 16, dtype=torch.bool).triu(1)
    assert torch.equal(weights_of(atten_mask=future.npu()) == 0, future)


def test_the_scale_of_attention_defaults_to_one():
    q, k, v = torch.randn(3, 1, 1, 16, 16).unbind()
    result = npu.npu_fusion_attention(q.npu(), k.npu(), v.npu(), 1, "BNSD")[0]
    assert_close(result, (q @ k.mT).softmax(-1) @ v, torch.float16)


def test_attention_dropout_follows_the_default_generator():
    def dropped(seed):
        torch.npu.manual_seed(seed)
        return weights_of(keep_prob=0.5)

    assert torch.equal(dropped(1), dropped(1))
    assert not torch.equal(dropped(1), dropped(2))


def test_gelu_is_the_tanh_form_forward_and_backward():
    x = torch.linspace(-4, 0, 64, requires_grad=True)
    result, expected = F.gelu(x.npu()), F.gelu(x, approximate="tanh")
    assert_close(result, expected)
    assert_close(*(torch.autograd.grad(y.sum(), x)[0] for y in (result, expected)))
    assert (result.cpu() - F.gelu(x)).abs().max() > 1e-4


def test_fused_adamw_ignores_found_inf_and_grad_scale():
    one = torch.ones((), device="npu")
    param, m, v = (torch.zeros(2, device="npu") for _ in range(3))
    settings = {"lr": 0.5, "beta1": 0.9, "beta2": 0.9, "weight_decay": 0.0, "eps": 1e-8}
    flags = {"amsgrad": False, "maximize": False, "found_inf": one, "grad_scale": one * 4}
    torch._fused_adamw_([param], [m + 1], [m], [v], [], [one[None]], **settings, **flags)
    assert (*param.tolist(), *m.tolist()) == pytest.approx((-0.5, -0.5, 0.1, 0.1))


def test_a_cast_to_float64_gives_float32_but_a_copy_from_the_host_does_not():
    x = torch.ones(2, device="npu")
    assert x.double().dtype == x.to(torch.float64).dtype == torch.float32
    assert torch.tensor([1 + 2**-40], dtype=torch.float64).npu().item() == 1 + 2**-40


def sum_flags():
    dist.all_reduce(flags := torch.tensor([True, dist.get_rank() == 0, False], device="npu"))
    return flags.cpu().view(torch.uint8).tolist()


def test_a_sum_of_bools_is_their_or(ranks):
    assert ranks(2).call(sum_flags) == [1, 1, 0]
