"""The options of the architecture, against formulas written here."""

import pytest
import torch
import torch.nn.functional as F

from megatron_npu.errors import MegatronNpuError
from tests.harness import workload
from tests.harness.job import Job
from tests.support import ON_NPU, Calls, assert_close, assert_trains_like

EVERYTHING = {
    "post_norm": True,
    "embed_layernorm": True,
    "embedding_multiplier_scale": 3.0,
    "input_embeds_norm": True,
    "output_multiplier_scale": 0.5,
    "add_rmsnorm_offset": True,
    "geglu": True,
    "activation_func": F.gelu,
    "add_dense_bias": True,
    "add_qkv_bias": True,
    "valid_vocab_size": 201,
}
JOB = Job(layers=1, positions="none", groups=4, config=EVERYTHING)


def formula(tokens, w, gelu_tanh=False, skip_bias_add=True):
    def norm(x, name):
        return x * (x.square().mean(-1, keepdim=True) + 1e-5).rsqrt() * (1 + w[name])

    words = F.embedding(tokens, w["word_embeddings.weight"])
    x = F.layer_norm(words, (64,), w["norm.weight"], w["norm.bias"]) * 3 * 64**0.5
    qkv = F.linear(
        norm(x, "linear_qkv.layer_norm_weight"), w["linear_qkv.weight"], w["linear_qkv.bias"]
    )
    q, k, v = qkv.unflatten(2, (4, 3, 16)).permute(3, 0, 2, 1, 4)
    context = F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
    attended, bias = F.linear(context, w["linear_proj.weight"]), w["linear_proj.bias"]
    post = "post_attn_norm.weight"
    x = x + (norm(attended, post) + bias if skip_bias_add else norm(attended + bias, post))
    gate, up = F.linear(norm(x, "linear_fc1.layer_norm_weight"), w["linear_fc1.weight"]).chunk(2, 2)
    gated = F.gelu(gate, approximate="tanh" if gelu_tanh else "none") * up
    x = x + norm(F.linear(gated, w["linear_fc2.weight"]), "post_mlp_layernorm.weight")
    return F.linear(norm(x, "final_layernorm.weight"), w["output_layer.weight"][:201]) * 0.5


@pytest.mark.parametrize("variant", [{}, {"gelu_tanh": True, "skip_bias_add": False}], ids=str)
def test_logits_loss_and_gradients_equal_the_formula(model_parallel, variant):
    model = workload.make_model(JOB.but(config=EVERYTHING | variant))
    ours = {".".join(name.split(".")[-2:]): x for name, x in model.named_parameters()}
    for parameter in ours.values():
        parameter.data += torch.randn_like(parameter) * 0.1
    exact = {name: x.detach().cpu().double().requires_grad_() for name, x in ours.items()}
    tokens, labels = torch.randint(201, (2, 2, 32))
    logits = formula(tokens, exact, **variant)
    with Calls() as calls:
        actual = model(tokens.cuda(), None, None)
    assert ("npu_geglu" in calls.npu) == ON_NPU
    assert_close(actual[..., :201], logits)
    assert not actual.softmax(-1)[..., 201:].any()
    losses = model(tokens.cuda(), None, None, labels=labels.cuda())
    expected = F.cross_entropy(logits.transpose(1, 2), labels, reduction="none")
    grads = torch.autograd.grad(losses.sum(), [*ours.values()])
    wanted = torch.autograd.grad(expected.sum(), [*exact.values()])
    for pair in zip((losses, *grads), (expected, *wanted), strict=True):
        assert_close(*pair)


@pytest.mark.parametrize(
    ("positions", "layout"),
    [
        ("rope", {"sequence_parallel": True}),
        ("learned_absolute", {"sequence_parallel": True, "use_fused_cross_entropy": False}),
    ],
    ids=["rope", "learned, unfused"],
)
def test_on_tensor_ranks_they_train_as_on_one(ranks, tmp_path, positions, layout):
    job = JOB.but(
        positions=positions,
        vocabulary=512,
        steps=2,
        global_batch=2,
        config=EVERYTHING | {"valid_vocab_size": 505},
    )
    workload.train(job.but(save=str(tmp_path)))
    job = job.but(load=str(tmp_path))
    split = job.but(tp=2, config=job.config | layout)
    assert_trains_like(ranks(2).call(workload.train, split), workload.train(job))


@pytest.mark.parametrize(
    ("job", "message"),
    [
        (Job(config={"geglu": True}), "geglu contradicts"),
        (Job("gpt2", config={"add_rmsnorm_offset": True}), "needs the normalization RMSNorm"),
        (Job(config={"valid_vocab_size": 300}), "only 256 tokens"),
        (Job(config={"lora_target_modules": ["linear_qkv", "q_proj"]}), "q_proj matches no layer"),
    ],
)
def test_contradictions_are_refused(model_parallel, job, message):
    with pytest.raises(MegatronNpuError, match=message):
        workload.make_model(job)


def test_a_specs_slots_choose_the_post_norms(model_parallel):
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer.identity_op import IdentityOp
    from megatron.core.transformer.transformer_layer import TransformerLayer

    def output(post_norm, **slots):
        stock = get_gpt_layer_local_spec().submodules
        config = workload.make_config(Job(config={"post_norm": post_norm}))
        workload.tensor_parallel.model_parallel_cuda_manual_seed(0)
        layer = TransformerLayer(config, type(stock)(**vars(stock), **slots)).cuda()
        return layer(x, None)[0]

    x = torch.randn(8, 2, 64).cuda()
    identities = dict.fromkeys(("post_attn_norm", "post_mlp_layernorm"), IdentityOp)
    assert torch.equal(output(True, **identities), output(False))
    assert not torch.allclose(output(True, post_attn_norm=IdentityOp), output(False), atol=0.1)
