import pytest
import torch
from megatron.core.transformer.moe import router

from megatron_npu.errors import OptionError, UnsupportedError
from tests.core.transformer.moe.layers import make_layer, sparse
from tests.harness import workload
from tests.support import DEVICE, assert_close


def test_softmax_topk_neither_renormalises_nor_adds_a_loss(model_parallel):
    job = sparse(moe_router_load_balancing_type="softmax_topk", moe_aux_loss_coeff=1.0)
    gate, x = make_layer(job).router, torch.randn(6, 2, 64)
    probs, routing_map = gate(x.cuda())
    weight = gate.weight.detach().cpu().double().requires_grad_()
    scores = (x.flatten(0, 1).double() @ weight.T).softmax(-1)
    chosen = scores >= scores.topk(2).values[:, -1:]
    assert torch.equal(routing_map.cpu(), chosen)
    assert_close(probs, scores * chosen)
    (expected,) = torch.autograd.grad((scores * chosen).sum(), weight)
    assert_close(torch.autograd.grad(probs.sum(), gate.weight)[0], expected)


@pytest.mark.parametrize("jitter", [True, False])
def test_routing_depends_on_the_seed_only_with_jitter(model_parallel, jitter):
    gate = make_layer(sparse(moe_input_jitter_eps=0.5, input_jitter=jitter)).router
    x = torch.randn(6, 2, 64).cuda()
    assert torch.equal(gate(x)[0], gate(x)[0]) != jitter


def test_the_z_loss_of_bf16_logits_is_exact():
    logits = (torch.randn(64, 8) * 10).bfloat16()
    expected = 0.1 * logits.double().logsumexp(-1).square().mean().item()
    assert router.z_loss_func(logits.to(DEVICE), 0.1).item() == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"expert_model_parallel_size": 3}, OptionError, "4 experts cannot be shared out over 3"),
        ({"moe_router_load_balancing_type": ["softmax_topk", "aux_loss"]}, OptionError, "alone"),
        ({"moe_token_dispatcher_type": "flex"}, UnsupportedError, "use allgather or alltoall"),
        (
            {
                "moe_router_load_balancing_type": "softmax_topk",
                "moe_router_score_function": "sigmoid",
            },
            OptionError,
            "contradicts",
        ),
    ],
)
def test_bad_settings_are_refused_with_the_config(settings, error, message):
    with pytest.raises(error, match=message):
        workload.make_config(sparse(**settings))


@pytest.mark.releases(since="0.13", reason="0.12 has this dispatcher")
def test_alltoall_seq_names_its_successor():
    with pytest.raises(UnsupportedError, match="Use its successor, alltoall"):
        workload.make_config(sparse(moe_token_dispatcher_type="alltoall_seq"))
