"""The output layer and the cross entropy as one operator."""

import functools
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from megatron.core.models.gpt import GPTModel
from megatron.core.tensor_parallel import vocab_parallel_cross_entropy

from megatron_npu.ops import linear_cross_entropy as operator
from tests.harness import workload
from tests.harness.job import Job
from tests.support import FLOATS, Calls, assert_close, assert_trains_like, check_against_fp64

FUSION = {"gradient_accumulation_fusion": True}
SP = {"sequence_parallel": True}


def in_chunks():
    """Of the narrowest width, which is twice the hidden size."""
    return mock.patch.object(operator, "CHUNK", 1)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("chunk", [operator.CHUNK, 1], ids=["whole", "chunks"])
def test_it_equals_the_formula(monkeypatch, chunk, dtype):
    monkeypatch.setattr(operator, "CHUNK", chunk)
    targets = torch.randint(75, (9, 2))
    targets[:2] = torch.tensor([[0, 31], [32, 74]])  # the edges of chunks
    check_against_fp64(
        lambda x, w: operator.linear_cross_entropy(x, w, targets.cuda()).to(dtype),
        lambda x, w: F.cross_entropy((x @ w.T).permute(0, 2, 1), targets, reduction="none"),
        torch.randn(9, 2, 16).to(dtype),
        torch.randn(75, 16).to(dtype),
    )


FORWARD, SOFTMAX = "npu_fused_linear_online_max_sum", "npu_fused_cross_entropy_loss_with_max_sum"
BACKWARD = "npu_fused_linear_cross_entropy_loss_with_max_sum_backward"


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("valid", [None, 590])
@pytest.mark.parametrize(
    ("chunk", "has_backward", "kernels"),
    [
        (operator.CHUNK, True, (FORWARD, SOFTMAX, BACKWARD)),
        (1, True, (FORWARD, BACKWARD)),
        (1, False, (FORWARD,)),
        (operator.CHUNK, False, ()),
    ],
)
def test_on_the_kernels_it_equals_the_formula(
    monkeypatch, chunk, has_backward, kernels, valid, dtype
):
    monkeypatch.setattr(operator, "CHUNK", chunk)
    monkeypatch.setattr(operator, "_KERNELS_GRADIENT", 1)  # which makes three chunks
    monkeypatch.setattr(operator.loss_kernels, "has_backward", lambda device: has_backward)
    targets = torch.randint(590, (9, 2))
    targets[:3] = torch.tensor([[0, 589], [195, 196], [199, 200]])  # the edges of chunks
    check_against_fp64(
        lambda x, w: operator.linear_cross_entropy(x, w, targets.cuda(), valid=valid).to(dtype),
        lambda x, w: F.cross_entropy((x @ w[:valid].T).permute(0, 2, 1), targets, reduction="none"),
        torch.randn(9, 2, 16).to(dtype),
        (torch.randn(600, 16) / 4).to(dtype),
        kernels=kernels,
    )


@pytest.mark.parametrize(("tokens", "rows"), [(4, 50_000), (65_600, 128)])
def test_logits_too_wide_or_too_long_for_the_kernel_to_keep(tokens, rows):
    targets = torch.randint(rows, (tokens,))
    check_against_fp64(
        lambda x, w: operator.linear_cross_entropy(x, w, targets.cuda()).bfloat16(),
        lambda x, w: F.cross_entropy(x @ w.T, targets, reduction="none"),
        torch.randn(tokens, 8).bfloat16(),
        (torch.randn(rows, 8) / 4).bfloat16(),
        kernels=(FORWARD, BACKWARD, SOFTMAX) if tokens == 4 else (FORWARD, BACKWARD),
    )


def train_and_list_kernels(job, chunk):
    with mock.patch.multiple(operator, CHUNK=chunk, _KERNELS_GRADIENT=1), Calls() as calls:
        return workload.train(job), calls.npu


@pytest.mark.npu
@pytest.mark.parametrize("chunk", [operator.CHUNK, 1], ids=["whole", "chunks"])
def test_the_kernels_train_as_stock_on_tensor_ranks(oracle, ranks, chunk):
    job = Job("gpt2", tp=2, dtype="bfloat16", vocabulary=640, config=SP | FUSION)
    job, expected = oracle(job)
    history, kernels = ranks(2).call(train_and_list_kernels, job, chunk)
    assert {FORWARD, BACKWARD} <= kernels
    assert_trains_like(history, expected, "bfloat16")


@pytest.mark.parametrize("chunk", [operator.CHUNK, 1], ids=["whole", "chunks"])
def test_large_logits_ignored_labels_and_a_second_backward_equal_megatrons(
    model_parallel, monkeypatch, chunk
):
    monkeypatch.setattr(operator, "CHUNK", chunk)
    inputs = [(x * 5).cuda().requires_grad_() for x in (torch.randn(4, 1, 16), torch.randn(70, 16))]
    targets = torch.tensor([[3], [-100], [69], [70]]).cuda()
    ours = operator.linear_cross_entropy(*inputs, targets)
    theirs = vocab_parallel_cross_entropy(F.linear(*inputs), targets)
    assert_close(ours, theirs)
    expected = torch.autograd.grad(theirs.sum(), inputs)
    for _ in range(2):
        grads = torch.autograd.grad(ours.sum(), inputs, retain_graph=True)
        for pair in zip(grads, expected, strict=True):
            assert_close(*pair)


def train_in_chunks(job):
    with in_chunks(), mock.patch.object(operator, "_project", wraps=operator._project) as project:
        history = workload.train(job)
    return history, {call.args[-1].start for call in project.call_args_list}


@pytest.mark.parametrize(
    "job",
    [Job("gpt2", tp=2, config=SP | FUSION), Job("gpt2", tp=2), Job(tp=2, config=FUSION)],
    ids=["tied, sequence", "tied", "untied"],
)
def test_in_chunks_on_tensor_ranks_it_trains_as_stock(oracle, ranks, job):
    job, expected = oracle(job.but(vocabulary=640))
    history, chunks = ranks(2).call(train_in_chunks, job)
    assert chunks == {0, 128, 256}
    assert_trains_like(history, expected)


@pytest.fixture
def run(model_parallel):
    """Gives a model's losses, and whether the vocabulary stayed in one piece."""

    def run(prepare=None, **config):
        torch.manual_seed(0)
        job = Job(layers=1, vocabulary=2048, hidden=16, ffn=16, config=config)
        model = workload.make_model(job.but(config=config | {"use_cpu_initialization": True}))
        prepare and prepare(model)
        tokens = torch.arange(64).view(2, 32).cuda()
        with in_chunks(), Calls() as calls:
            losses = model(tokens, tokens, None, labels=tokens + 1)
            losses.sum().backward()
        assert not {"forward", "compute_language_model_loss"} & vars(model.output_layer).keys()
        return losses, calls.counts["aten::amax"] < 64

    return run


@pytest.mark.parametrize("config", [{"use_fused_cross_entropy": False}, {"optimization_level": 0}])
def test_it_is_the_default_and_can_be_switched_off(run, config):
    (fused, whole), (plain, plain_is_whole) = run(), run(**config)
    assert (whole, plain_is_whole) == (False, True)
    assert_close(fused, plain)


def test_a_hook_on_the_output_layer_still_gets_logits(run):
    seen = []
    run(lambda m: m.output_layer.register_forward_hook(lambda _, x, y: seen.append(y[0].shape)))
    assert seen == [(32, 2, 2048)]


def test_a_hosts_own_loss_still_gets_logits(run, monkeypatch):
    original = GPTModel.compute_language_model_loss

    @functools.wraps(original)
    def tempered(self, labels, logits):
        return original(self, labels, logits * 0)

    monkeypatch.setattr(GPTModel, "compute_language_model_loss", tempered)
    assert_close(run()[0], torch.full((2, 32), 2048.0).log())


@pytest.mark.releases(since="0.20", reason="the slot came with 0.20")
def test_a_cross_entropy_in_the_models_slot_is_used(run):
    def own(logits, *args, **kwargs):
        return logits[..., 0] * 0 + 42

    losses, _ = run(lambda model: setattr(model, "vocab_parallel_cross_entropy", own))
    assert (losses == 42).all()
