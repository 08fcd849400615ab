"""DeepSeek's multi-head latent attention (MLA) and multi-token prediction (MTP)."""

import functools
import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.multi_token_prediction import MTPLossAutoScaler

from megatron_npu.errors import UnsupportedError
from tests.harness import workload
from tests.harness.batches import packed_params
from tests.harness.job import Job
from tests.ops import oracle, test_rotary
from tests.skips import release_in
from tests.support import ON_NPU, Calls, assert_close, assert_trains_like

MLA = {
    "multi_latent_attention": True,
    "num_query_groups": 4,
    "q_lora_rank": 24,
    "kv_lora_rank": 32,
    "qk_head_dim": 24,
    "qk_pos_emb_head_dim": 8,
    "v_head_dim": 16,
    "qk_layernorm": True,
    "rope_type": "rope",
    "rotary_scaling_factor": 1,
}
YARN = {"rope_type": "yarn", "rotary_scaling_factor": 4, "mscale": 1.0, "mscale_all_dim": 1.0}
MTP = {"mtp_num_layers": 1, "mtp_loss_scaling_factor": 0.5}


def norm(x, weight):
    return x * (x.square().mean(-1, keepdim=True) + 1e-5).rsqrt() * weight


def mla_formula(x, weights, frequencies, scale, lengths, padded):
    """Equations 9 to 19 of the DeepSeek-V2 paper."""

    def up(kind, latent):
        names = f"{kind}_layernorm.weight", f"linear_{kind}_up_proj.layer_norm_weight"
        (gain,) = (weights[name] for name in names if name in weights)
        return (norm(latent, gain) @ weights[f"linear_{kind}_up_proj.weight"].T).unflatten(
            2, (4, -1)
        )

    query = up("q", x @ weights["linear_q_down_proj.weight"].T)
    latent, shared = (x @ weights["linear_kv_down_proj.weight"].T).split([32, 8], -1)
    key, value = up("kv", latent).split([24, 16], -1)
    angles = torch.cat([torch.arange(n) for n in padded])[:, None, None, None] * frequencies
    turned_query, turned_key = (
        test_rotary.complex_product(part, angles, interleaved=True)
        for part in (query[..., 24:], shared[:, :, None].expand(-1, -1, 4, -1))
    )
    query = torch.cat([query[..., :24], turned_query], -1) * scale / oracle.SCALE
    key = torch.cat([key, turned_key], -1)
    context = oracle.packed_formula(query, key, value, (None, 0), lengths, padded)
    return context @ weights["linear_proj.weight"].T


@pytest.mark.parametrize("lengths", [None, [5, 1, 7]], ids=["batch", "packed"])
@pytest.mark.parametrize(
    ("impl", "settings"),
    [("transformer_engine", YARN), ("local", {}), ("local", {"optimization_level": 0})],
    ids=["yarn", "local", "unfused"],
)
def test_mla_equals_the_papers_equations(model_parallel, impl, settings, lengths):
    model = workload.make_model(Job(impl=impl, layers=1, config=MLA | settings))
    layer, padded = model.decoder.layers[0].self_attention, [8, 2, 7] if lengths else [17]
    for parameter in layer.parameters():
        parameter.data += torch.randn_like(parameter) * 0.1
    x = torch.randn(17, 1 if lengths else 2, 64)
    ours = {"x": x.cuda().requires_grad_(), **dict(layer.named_parameters())}
    exact = {name: tensor.detach().cpu().double().requires_grad_() for name, tensor in ours.items()}
    frequencies, scale = 10000 ** (-torch.arange(4).double() / 4), 32**-0.5
    if settings is YARN:  # its frequencies are Megatron's unadapted work
        frequencies = layer.rotary_pos_emb(2)[0][1, 0, 0, :4].cpu().double()
        scale *= (0.1 * math.log(4) + 1) ** 2
    expected = mla_formula(exact["x"], exact, frequencies, scale, lengths or padded, padded)

    upstream, params = torch.randn_like(x), lengths and packed_params(lengths, padded)
    with Calls() as calls:
        actual, _ = layer(ours["x"], None, packed_seq_params=params)
        grads = torch.autograd.grad(actual, [*ours.values()], upstream.cuda())
    is_fused = ON_NPU and "optimization_level" not in settings
    assert ({*oracle.KERNELS, *test_rotary.KERNELS} <= calls.npu) == is_fused
    wanted = torch.autograd.grad(expected, [*exact.values()], upstream.double())
    for pair in zip((actual, *grads), (expected, *wanted), strict=True):
        assert_close(*pair)


@pytest.mark.parametrize("impl", ["transformer_engine", "local"])
def test_mtp_adds_the_gradient_of_the_papers_loss(model_parallel, impl):
    """Equations 21 to 25 of the DeepSeek-V3 paper, around layers that are tested elsewhere."""
    model = workload.make_model(Job(impl=impl, layers=1, config=MTP))
    tokens, positions = torch.randint(256, (2, 33)).cuda(), torch.arange(32).cuda().expand(2, 32)
    inputs, labels, (module,) = tokens[:, :-1], tokens[:, 1:], model.mtp.layers
    MTPLossAutoScaler.set_loss_scale(torch.ones(()).cuda())
    losses = model(inputs, positions, None, labels=labels, loss_mask=torch.ones(2, 32).cuda())
    actual = torch.autograd.grad(losses.mean(), [*model.parameters()])

    def loss(hidden, targets):
        return F.cross_entropy(
            hidden.flatten(0, 1) @ model.output_layer.weight.T, targets.T.flatten()
        )

    embedded = model.embedding(inputs, positions)
    hidden = model.decoder(embedded, None, rotary_pos_emb=model.rotary_pos_emb(32))
    both = [norm(embedded[1:], module.enorm.weight), norm(hidden[:-1], module.hnorm.weight)]
    block = getattr(module, "mtp_model_layer", None) or module.transformer_layer
    deeper, _ = block(
        torch.cat(both, -1) @ module.eh_proj.weight.T, None, rotary_pos_emb=model.rotary_pos_emb(31)
    )
    total = loss(hidden, labels) + 0.5 * loss(
        norm(deeper, module.final_layernorm.weight), labels[:, 1:]
    )
    for pair in zip(actual, torch.autograd.grad(total, [*model.parameters()]), strict=True):
        assert_close(*pair)


SP = {"sequence_parallel": True}


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    """Stock can build neither, so one adapted rank is the oracle. The tests above vouch for it."""

    @functools.cache
    def run(kind, impl="transformer_engine"):
        config = {
            "mla": MLA | YARN,
            "fused mla": MLA | {"mla_down_proj_fusion": True},
            "mla without norms": MLA | {"qk_layernorm": False},
            "mtp": MTP,
        }[kind]
        job = Job(impl=impl, layers=1, steps=2, config=config, documents=(8, 24))
        folder = str(tmp_path_factory.mktemp(kind))
        workload.train(job.but(steps=0, save=folder))
        return job.but(load=folder), workload.train(job)

    return run


@pytest.mark.parametrize(
    ("layout", "config"),
    [
        ({"tp": 2}, SP),
        ({"tp": 2}, {}),
        ({"tp": 2, "impl": "local"}, SP),
        ({"cp": 2}, {}),
        ({"cp": 2, "packed": True}, {}),
    ],
    ids=["sequence", "tensor", "local", "context", "context, packed"],
)
def test_mla_trains_as_on_one_rank(ranks, alone, layout, config):
    job, expected = alone("mla", layout.get("impl", Job.impl))
    job = job.but(**layout, config=job.config | config)
    if job.packed and release_in(before="0.14"):
        assert "from Megatron 0.14" in ranks(2).call(refusal, job)
    else:
        assert_trains_like(ranks(2).call(workload.train, job), expected)


def test_mla_without_norms_gathers_its_slices(ranks, alone):
    job, expected = alone("mla without norms")
    assert_trains_like(
        ranks(2).call(workload.train, job.but(tp=2, config=job.config | SP)), expected
    )


def train_after_a_loose_load(job):
    """As Megatron's training loads: it saves the one projection under other names than it reads."""
    loosely = functools.partialmethod(torch.nn.Module.load_state_dict, strict=False)
    with mock.patch.object(torch.nn.Module, "load_state_dict", loosely):
        return workload.train(job)


@pytest.mark.releases(since="0.17", reason="the fusion came with 0.17")
@pytest.mark.parametrize("config", [{}, SP], ids=["tensor", "sequence"])
def test_mla_with_one_down_projection_trains_as_on_one_rank(ranks, alone, config):
    job, expected = alone("fused mla")
    job = job.but(tp=2, config=job.config | config)
    if release_in(before="0.19"):
        assert "from Megatron 0.19" in ranks(2).call(refusal, job)
    else:
        assert_trains_like(ranks(2).call(train_after_a_loose_load, job), expected)


@pytest.mark.parametrize("config", [{}, SP], ids=["tensor", "sequence"])
def test_mtp_trains_as_on_one_rank(ranks, alone, config):
    job, expected = alone("mtp")
    job = job.but(tp=2, config=job.config | config)
    assert_trains_like(ranks(2).call(workload.train, job), expected)


@pytest.mark.releases(since="0.16", reason="a GPT takes a padding mask from 0.16")
def test_recomputed_mtp_has_the_same_gradients_with_padding(model_parallel):
    experts = {"num_moe_experts": 4, "moe_aux_loss_coeff": 1.0, "mtp_num_layers": 1}
    full = {"recompute_granularity": "full", "recompute_method": "uniform"}
    tokens = torch.arange(32).cuda()[None]

    def gradients(**config):
        tensor_parallel.model_parallel_cuda_manual_seed(0)
        torch.manual_seed(0)
        model = workload.make_model(Job(layers=1, config=experts | config))
        targets = {"labels": tokens + 1, "loss_mask": (tokens < 20).float()}
        model(tokens, tokens, None, padding_mask=tokens >= 20, **targets).mean().backward()
        return {name: parameter.grad for name, parameter in model.named_parameters()}

    torch.testing.assert_close(gradients(**full, recompute_num_layers=1), gradients())


def train_with_yarn(job):
    """A GPT reads YaRN's settings from attributes that hosts put on the config."""
    settings = {"rotary_scaling_factor": 4, "original_max_position_embeddings": 8}
    settings |= {"beta_fast": 32, "beta_slow": 1, "mscale": 1, "mscale_all_dim": 0}
    settings |= {"correction_range_round_to_int": True}
    named = {f"yarn_{name}": value for name, value in settings.items()}
    with mock.patch.multiple(TransformerConfig, create=True, **named):
        try:
            return workload.train(job)
        except UnsupportedError as error:
            return str(error)


@pytest.mark.releases(since="0.15", reason="a GPT has YaRN from 0.15")
def test_yarn_on_packed_input_under_context_parallelism(ranks, tmp_path):
    job = Job(layers=1, steps=1, positions="yarn", documents=(8, 24))
    train_with_yarn(job.but(steps=0, save=str(tmp_path)))
    split = ranks(2).call(train_with_yarn, job.but(cp=2, packed=True, load=str(tmp_path)))
    if release_in(before="0.16"):
        assert "from Megatron 0.16" in split
    else:
        assert_trains_like(split, train_with_yarn(job))


def refusal(job):
    with pytest.raises(UnsupportedError) as caught:
        workload.train(job)
    return str(caught.value)


@pytest.mark.releases(before="0.14", reason="it works from 0.14")
def test_mtp_is_refused_where_it_would_not_shift_tokens_between_ranks():
    with pytest.raises(UnsupportedError, match=r"from Megatron 0\.14"):
        workload.make_config(Job(cp=2, config={"mtp_num_layers": 1}))
