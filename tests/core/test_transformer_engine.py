"""Our layers under Transformer Engine's names."""

import pytest
import torch
import torch.nn.functional as F
from megatron.core import utils
from megatron.core.extensions import transformer_engine as te
from megatron.core.models.common.embeddings.rope_utils import apply_rotary_pos_emb
from megatron.core.models.common.embeddings.rotary_pos_embedding import RotaryEmbedding
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec

from megatron_npu.errors import UnsupportedError
from tests.harness import workload
from tests.harness.job import Job
from tests.ops.test_activations import gelu_formula
from tests.ops.test_norms import layer_formula, rms_formula
from tests.ops.test_rotary import complex_product
from tests.support import DEVICE, assert_close

pytestmark = pytest.mark.usefixtures("model_parallel")


def test_megatron_hears_of_one_version():
    assert str(utils.get_te_version()) == "2.3.0"
    assert utils.is_te_min_version("2.3.0")
    assert not utils.is_te_min_version("2.4.0")


@pytest.mark.smoke
def test_parameters_have_tes_names_in_tes_order():
    layer = workload.make_model(Job("gpt2")).decoder.layers[0]
    normed = ["layer_norm_weight", "layer_norm_bias", "weight", "bias"]
    assert [name for name, _ in layer.named_parameters()] == [
        *(f"self_attention.linear_proj.{name}" for name in ("weight", "bias")),
        *(f"self_attention.linear_qkv.{name}" for name in normed),
        *(f"mlp.linear_fc1.{name}" for name in normed),
        *(f"mlp.linear_fc2.{name}" for name in ("weight", "bias")),
    ]


@pytest.mark.smoke
@pytest.mark.parametrize("style", ["gpt2", "llama"])
def test_megatrons_own_key_map_turns_the_local_names_into_ours(style):
    key_map = get_gpt_layer_local_spec().submodules.sharded_state_dict_keys_map

    def renamed(name):
        return next((name.replace(old, new) for old, new in key_map.items() if old in name), name)

    local, ours = (
        workload.make_model(Job(style, impl)) for impl in ("local", "transformer_engine")
    )
    expected = {renamed(name): parameter.shape for name, parameter in local.named_parameters()}
    assert {name: parameter.shape for name, parameter in ours.named_parameters()} == expected


@pytest.mark.parametrize("style", ["gpt2", "llama"])
def test_local_layers_have_stocks_keys_in_stocks_order(stock, style):
    job = Job(style, "local", config={"qk_layernorm": True})
    assert list(workload.make_model(job).state_dict()) == stock.call(workload.state_keys, job)


def test_extra_state_is_saved_as_te_does_and_is_optional():
    model = workload.make_model(Job())
    state = model.state_dict()
    for module in (
        "final_layernorm",
        "layers.0.self_attention.core_attention",
        "layers.0.mlp.linear_fc1",
    ):
        assert state[f"decoder.{module}._extra_state"] is None
    report = model.load_state_dict(
        {key: value for key, value in state.items() if value is not None}
    )
    assert not report.missing_keys


@pytest.mark.parametrize("zero_centered", [False, True])
@pytest.mark.parametrize(("style", "formula"), [("gpt2", layer_formula), ("llama", rms_formula)])
@pytest.mark.parametrize("skip_bias_add", [False, True])
def test_norm_plus_linear_can_return_its_normalized_input(
    style, formula, zero_centered, skip_bias_add
):
    settings = {"layernorm_epsilon": 1e-2, "layernorm_zero_centered_gamma": zero_centered}
    config = workload.make_config(Job(style, config=settings))
    layer = te.TELayerNormColumnParallelLinear(
        64,
        24,
        config=config,
        init_method=config.init_method,
        gather_output=False,
        bias=True,
        skip_bias_add=skip_bias_add,
        is_expert=False,
    )
    assert (layer.in_features, layer.out_features, layer.parallel_mode) == (64, 24, "column")
    assert layer.layer_norm_weight.unique().tolist() == [0 if zero_centered else 1]
    weights = [torch.nn.init.normal_(parameter).detach().cpu() for parameter in layer.parameters()]
    x = torch.randn(5, 2, 64)
    expected = formula(x, weights[0] + zero_centered, *weights[1:-2])

    layer.return_layernorm_output = True
    results = layer(x.to(DEVICE))
    output, normalized = (results[0] + results[1], results[2]) if skip_bias_add else results[0]
    assert_close(normalized, expected)
    assert_close(output, F.linear(expected, *weights[-2:]))


@pytest.mark.parametrize("style", ["gpt2", "llama"])
def test_norms_tag_their_parameters_for_sequence_parallelism(style):
    config = workload.make_config(Job(style, tp=2, config={"sequence_parallel": True}))
    for norm in (te.TENorm, get_gpt_layer_local_spec().submodules.input_layernorm):
        parameters = list(norm(config=config, hidden_size=8, eps=1e-5).parameters())
        assert [p.sequence_parallel for p in parameters] == [True] * (2 if style == "gpt2" else 1)


def test_an_unknown_norm_is_refused():
    config = workload.make_config(Job())
    config.normalization = "BatchNorm"
    with pytest.raises(UnsupportedError, match="LayerNorm or RMSNorm"):
        te.TENorm(config, 8)


def test_an_fp32_residual_stream_is_normalized_into_the_models_dtype():
    norm = te.TENorm(workload.make_config(Job(dtype="bfloat16")), 8, 1e-2)
    x = torch.randn(4, 8)
    assert norm(x.to(DEVICE)).dtype == torch.bfloat16
    assert_close(norm(x.to(DEVICE)), rms_formula(x, 1), torch.bfloat16)


def test_a_duplicated_linear_layer():
    config = workload.make_config(Job())
    layer = te.TELinear(
        8,
        6,
        parallel_mode="duplicated",
        config=config,
        init_method=config.init_method,
        bias=True,
        skip_bias_add=False,
        skip_weight_param_allocation=False,
    )
    x = torch.randn(3, 8, device=DEVICE)
    torch.nn.init.normal_(layer.bias)
    assert_close(layer(x)[0], x @ layer.weight.T + layer.bias)
    assert not layer.weight.tensor_model_parallel


@pytest.mark.parametrize("gated", [False, True])
def test_an_mlps_exact_gelu_is_exact(gated):
    job = Job(
        "gpt2", "local", config={"gated_linear_unit": gated, "add_bias_linear": False}, init_std=0.3
    )
    model = workload.make_model(job)
    mlp, x = model.decoder.layers[0].mlp, torch.randn(5, 2, 64)
    first, second = (
        layer.weight.detach().cpu().double() for layer in (mlp.linear_fc1, mlp.linear_fc2)
    )
    inner = x.double() @ first.T
    inner = gelu_formula(inner[..., :128]) * (inner[..., 128:] if gated else 1)
    assert_close(mlp(x.to(DEVICE))[0], inner @ second.T)
    assert model.config.activation_func is F.gelu


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("base", [10000, 500000.5])
def test_rope_through_megatron(base, interleaved):
    config = workload.make_config(Job(config={"rotary_interleaved": interleaved}))
    config.apply_rope_fusion = True
    freqs = RotaryEmbedding(16, 1.0, interleaved, rotary_base=base)(10)
    angles = torch.arange(10.0)[:, None, None, None] * base ** (-torch.arange(0, 16, 2) / 16)
    x = torch.randn(10, 2, 3, 16)
    expected = complex_product(x.double(), angles, interleaved)
    assert_close(apply_rotary_pos_emb(x.to(DEVICE), freqs, config), expected)
    assert_close(apply_rotary_pos_emb(x.to(DEVICE), freqs, config, mscale=1.5), 1.5 * expected)


@pytest.mark.parametrize("style", ["gpt2", "llama"])
def test_a_small_zero_centered_weight_counts_in_bf16(style):
    job = Job(style, dtype="bfloat16", config={"layernorm_zero_centered_gamma": True})
    norm, x = te.TENorm(workload.make_config(job), 64), torch.randn(8, 64, device=DEVICE).bfloat16()
    before = norm(x)
    torch.nn.init.constant_(norm.weight, 0.003)  # 1.003 is 1 in bf16
    assert (norm(x) != before).float().mean() > 0.3
