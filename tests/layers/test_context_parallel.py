"""The ranks adapt Megatron with an empty command line, and get their sizes in code."""

import gc
import itertools
import random
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from megatron.core import utils
from megatron.core.extensions.transformer_engine import TEDotProductAttention
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.enums import AttnMaskType

from megatron_npu.errors import MegatronNpuError
from megatron_npu.ops import attention
from tests.core.transformer.test_dot_product_attention import build
from tests.harness import workload
from tests.harness.batches import document_mask, model_inputs, own_rows, packed_params
from tests.harness.job import Job
from tests.ops.oracle import KERNELS, SECOND_VERSION, formula, operands, outside, packed_formula
from tests.support import ON_NPU, Calls, assert_close, assert_trains_like, fresh_trials

MODES = ["p2p", "a2a", "all_gather"]
LEVELS = {"hierarchical_context_parallel_sizes": [2, 2]}
MERGE = "npu_ring_attention_update"
SLOPES = (0.5, 0.25, 0.1, 0.01)


def split(mode, **config):
    """A context in which all ranks share each sequence, and settings for `build`."""
    size, levels = dist.get_world_size(), LEVELS if mode == "a2a+p2p" else {}
    context = workload.model_parallel(cp=size, levels=next(iter(levels.values()), None))
    return context, {"context_parallel_size": size, "cp_comm_type": mode, **levels, **config}


def compare(module, whole, lengths, expected_of, kernels=KERNELS, **arguments):
    """Each rank holds its share of the output and the gradients against fp64 on all positions."""
    rows, dtype = own_rows(lengths), whole[0].dtype
    own = [x[rows].cuda().requires_grad_() for x in whole]
    exact = [x.double().requires_grad_() for x in whole]
    expected = expected_of(*exact)
    upstream = torch.randn(expected.shape).to(dtype)
    with Calls() as calls:
        actual = module(*own, **{"attention_mask": None, **arguments})
        grads = torch.autograd.grad(actual, own, upstream[rows].cuda())
    assert calls.npu == (set(kernels) if ON_NPU else set())
    wanted = torch.autograd.grad(expected, exact, upstream.double())
    for ours, theirs in zip((actual, *grads), (expected, *wanted), strict=True):
        assert_close(
            ours.cpu().double() - theirs[rows] + theirs.max(),
            theirs.max().expand(ours.shape),
            dtype,
        )
    return calls


def kernels_of(mode, layout, kind, value_width, is_new):
    if kind == "alibi" and mode == "a2a" and is_new:  # which alone has as many queries as keys
        return SECOND_VERSION
    if kind == "alibi":
        return all_gathers_kernels(layout, is_new)
    is_a_ring = "p2p" in mode and (kind == "causal" or (kind == "full" and layout != "padded"))
    can_merge = is_new and (layout == "plain" or value_width == 64)
    return (*KERNELS, MERGE) if is_a_ring and can_merge else KERNELS


def all_gathers_kernels(layout, is_new):
    """For ALiBi. Only the first rank's first chunk sees no key before itself."""
    first = SECOND_VERSION if is_new and dist.get_rank() == 0 else ()
    return (*first, *(KERNELS if layout == "plain" else ()))


def random_cases(mode, is_new=True):
    context, settings = split(mode)
    draw, chunks = random.Random(0), 2 * dist.get_world_size()
    choices = itertools.product(
        ("plain", "packed", "padded"), ("causal", "full", "window", "alibi")
    )
    with context, fresh_trials(is_new):
        for layout, kind in choices:
            mask_type = AttnMaskType.padding if kind == "full" else AttnMaskType.causal
            window = {"full": (None, None), "window": (3, 0)}.get(kind, (None, 0))
            module = build(mask_type=mask_type, sliding_window=window[0], **settings)
            module.slopes = slopes = SLOPES if kind == "alibi" else ()
            padded = [chunks * draw.choice([1, 2, 3]) for _ in range(1 if layout == "plain" else 3)]
            lengths = [n - draw.randrange(chunks) * (layout == "padded") for n in padded]
            params = packed_params(lengths, padded if layout == "padded" else None)
            whole = operands(
                *[sum(padded)] * 2,
                batch=2 if layout == "plain" else 1,
                groups=draw.choice([1, 2, 4]),
                width=64,
                value_width=draw.choice([8, 64]),
                dtype=draw.choice([torch.float32, torch.float32, torch.bfloat16]),
            )
            compare(
                module,
                whole,
                padded,
                lambda *qkv, case=(window, lengths, padded, slopes): packed_formula(*qkv, *case),
                kernels_of(mode, layout, kind, whole[2].shape[3], is_new),
                packed_seq_params=None if layout == "plain" else params,
            )


@pytest.mark.parametrize(
    ("size", "mode"), [*itertools.product((2, 4), MODES), (2, "allgather"), (4, "a2a+p2p")]
)
@pytest.mark.variations("4-a2a", "4-all_gather")
def test_attention_equals_the_formula(ranks, size, mode):
    ranks(size).call(random_cases, mode)


@pytest.mark.npu
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.variations("a2a", "all_gather")
def test_it_does_so_on_an_older_cann_too(ranks, mode):
    ranks(2).call(random_cases, mode, False)


def long_and_unfused(mode, length, level):
    context, settings = split(mode, optimization_level=level)
    with context:
        whole, causal = operands(length, length, 1, 2, 1), lambda *qkv: formula(*qkv, causal=True)
        kernels = kernels_of(mode, "plain", "causal", 16, True) if level else ()
        compare(build(**settings), whole, [length], causal, kernels)


@pytest.mark.newest
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("length", "level"), [(2052, 2), (20, 0)], ids=["long", "unfused"])
def test_long_sequences_and_plain_operators(ranks, mode, length, level):
    ranks(2).call(long_and_unfused, mode, length, level)


def masks_in_every_shape(mode):
    context, settings = split(mode)
    future = outside(16, 16, (None, 0))
    padding = (torch.arange(16) >= torch.tensor([[16], [9]]))[:, None, None]
    documents = document_mask([14, 2])[None, None]  # only the first rank sees this boundary
    with context:
        rows = own_rows([16])
        for kind in (DotProductAttention, TEDotProductAttention):
            for given, hidden in [
                (future[None, None, rows], future),
                (documents[:, :, rows], documents),
                (documents, documents),
                (padding, padding | future),
                (padding[..., rows], padding | future),
            ]:
                calls = compare(
                    build(kind, **settings),
                    operands(16, 16),
                    [16],
                    lambda *qkv, hidden=hidden: formula(*qkv, mask=hidden),
                    kernels_of(mode, "plain", "causal", 16, True) if hidden is future else KERNELS,
                    attention_mask=given.cuda(),
                )
                # The triangle alone leaves the mode as it is.
                gathers = any("allgather" in name for name in calls.counts)
                assert gathers == (hidden is not future or mode == "all_gather")


@pytest.mark.parametrize("mode", MODES)
def test_masks(ranks, mode):
    ranks(2).call(masks_in_every_shape, mode)


def dropping(mode):
    context, settings = split(mode)
    with context:
        module, (query, key, value) = build(dropout=0.5, **settings), operands(16, 16)
        own = [x[own_rows([16])].cuda().requires_grad_() for x in (query, key, value)]
        output = module(*own, None)
        (d_value,) = torch.autograd.grad(output.square().sum() / 2, own[2])
        # The output is linear in the values: the two agree if backward drops the same weights.
        sums = torch.stack([output.square().sum(), (d_value * own[2]).sum()]).detach()
        dist.all_reduce(sums)
        return *sums.tolist(), torch.equal(output, module.eval()(*own, None))


@pytest.mark.parametrize("mode", MODES)
def test_backward_repeats_the_dropout(ranks, mode):
    forward, backward, is_undropped = ranks(2).call(dropping, mode)
    assert (forward, is_undropped) == (pytest.approx(backward, rel=1e-5), False)


def events_of_the_ring():
    events, exchange, forward = [], dist.batch_isend_irecv, attention.forward

    def start(operations):
        events.append("start")
        works = exchange(operations)
        return [mock.Mock(wait=lambda: [events.append("wait"), *(work.wait() for work in works)])]

    def attend(query, key, *args):
        events.append(len(query) * len(key))
        return forward(query, key, *args)

    context, settings = split("p2p")
    with (
        context,
        mock.patch.object(dist, "batch_isend_irecv", start),
        mock.patch.object(attention, "forward", attend),
    ):
        build(**settings)(*(x.cuda() for x in operands(4, 4)), None)
    return events


def test_the_ring_is_balanced_and_computes_while_it_exchanges(ranks):
    expected = ["start", 16, "wait", "start", 8, "wait", "start", 8, "wait", 8]
    assert ranks(4).call_all(events_of_the_ring) == [expected] * 4


SP = {"sequence_parallel": True}
PACKED = {"documents": (8, 24), "packed": True}
LAYOUTS = {
    "2": Job(cp=2),
    "2, packed": Job(cp=2, **PACKED),
    "4": Job(cp=4, impl="local", config={"recompute_granularity": "selective"}),
    "2 with TP=2, packed": Job(cp=2, tp=2, config=SP, **PACKED),
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.variations(
    "4-p2p",
    "2-a2a",
    "2-all_gather",
    "4-all_gather",
    "4-a2a",
    "2 with TP=2, packed-all_gather",
    "2 with TP=2, packed-p2p",
)
def test_each_mode_trains_as_one_stock_rank(oracle, ranks, name, mode):
    job, expected = oracle(LAYOUTS[name])
    job = job.but(config=job.config | {"cp_comm_type": mode})
    assert_trains_like(ranks(job.cp * job.tp).call(workload.train, job), expected)


@pytest.mark.parametrize(
    "job",
    [
        Job(cp=4, config={"context_parallel_algo": "hybrid_cp_algo", **LEVELS}, **PACKED),
        Job("gpt2", cp=2, documents=(8, 24), config={"cp_comm_type": ["a2a", "all_gather"]}),
    ],
    ids=["two levels", "a mask, and a mode per layer"],
)
def test_mixed_modes_train_as_one_stock_rank(oracle, ranks, job):
    job, expected = oracle(job)
    assert_trains_like(ranks(job.cp).call(workload.train, job), expected)


def masks_held_for_backward(layers):
    job = Job(cp=2, layers=layers, documents=(8, 24))
    with workload.layout(job):
        inputs = model_inputs(job, torch.zeros(2, 33, dtype=torch.long).cuda())
        losses = workload.make_model(job)(**inputs)
        gc.collect()
        tensors = [x for x in gc.get_objects() if type(x) is torch.Tensor]
        losses.sum().backward()
        return sum(x.dtype == torch.bool and x.dim() == 4 for x in tensors)


@pytest.mark.newest
def test_the_layers_share_their_masks(ranks):
    many, few = (ranks(2).call(masks_held_for_backward, layers) for layers in (6, 2))
    assert many == few


def modes_of_layers(config):
    with workload.model_parallel(cp=2):
        layers = workload.make_model(Job(cp=2, config=config)).decoder.layers
        return [x.self_attention.core_attention.context_parallel.comm_type for x in layers]


def test_the_mode_is_named_per_layer_or_by_its_alias(ranks):
    assert ranks(2).call(modes_of_layers, {"cp_comm_type": ["a2a", "p2p"]}) == ["a2a", "p2p"]
    assert (
        ranks(2).call(modes_of_layers, {"context_parallel_algo": "ulysses_cp_algo"}) == ["a2a"] * 2
    )


def refusal(config, lengths):
    try:
        with workload.model_parallel(cp=2):
            module = build(**{"context_parallel_size": 2, **config})
            inputs = (x[:, 0].cuda() for x in operands(*[sum(lengths) // 2] * 2, 1))
            module(*inputs, None, packed_seq_params=packed_params(lengths))
    except MegatronNpuError as error:
        return str(error)


ODD_HEADS = {"num_attention_heads": 1, "num_query_groups": 1}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"cp_comm_type": "a2a", **ODD_HEADS}, "cannot share a tensor rank's 1 heads among 2"),
        ({"cp_comm_type": "a2a+p2p"}, "needs two hierarchical_context_parallel_sizes"),
        ({"cp_comm_type": "ring"}, "must be one of p2p"),
        ({"cp_comm_type": "a2a", "context_parallel_algo": "megatron_cp_algo"}, "contradicts"),
        ({"context_parallel_size": 4}, "its group has 2 ranks"),
        ({"window_size": (2, 2), "mask_type": AttnMaskType.padding}, "window that is not causal"),
        ({}, "Pad each to a multiple of 4"),
    ],
)
def test_what_cannot_be_split_is_refused(ranks, config, message):
    assert message in ranks(2).call(refusal, config, [6, 10])


@pytest.mark.releases(since="0.16", reason="Megatron splits packed batches from 0.16")
def test_megatron_can_split_a_packed_batch():
    index = utils.tex.thd_get_partitioned_indices(packed_params([4, 8]).cu_seqlens_q, 12, 2, 0)
    assert index.tolist() == [0, 3, 4, 5, 10, 11]
