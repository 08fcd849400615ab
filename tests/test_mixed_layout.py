"""The example's encoder and decoder in different layouts, against both on one rank."""

import functools
from contextlib import contextmanager
from unittest import mock

import pytest
import torch

from examples import image_and_text as example
from megatron_npu.errors import MegatronNpuError
from tests.harness import workload

pytestmark = pytest.mark.oldest


def mean_forward_step(forward_step, *args):
    """The same loss as a mean, which is Megatron's other way to scale gradients."""
    losses, loss = forward_step(*args)

    def mean(losses):
        total, _, report = loss(losses)
        replicas = example.parallel_state.get_data_parallel_world_size()
        return total * replicas / (example.BATCH * example.WORDS), report

    return losses, mean


@contextmanager
def built(decoder, encoder, per_token):
    forward_step = example.forward_step
    forward_step = forward_step if per_token else functools.partial(mean_forward_step, forward_step)
    with (
        workload.model_parallel(**decoder),
        mock.patch.object(example, "forward_step", forward_step),
    ):
        layouts = {"image_encoder": encoder}
        yield example.build(hetero_parallel_cp=True, module_layouts=layouts, per_token=per_token)


def train(decoder, encoder, per_token=True):
    """Return each step's loss and norm, and the first gradient of the encoder's first layer."""
    with built(decoder, encoder, per_token) as parts:
        history = [example.train_step(*parts, 0)]
        vision = parts[0].module
        grad = vision.projection.weight.main_grad.cpu().clone()
        history += [example.train_step(*parts, step) for step in (1, 2)]
        return history, grad.numpy(), vision.blocks.layers[0].mlp.linear_fc1.weight.shape[0]


@pytest.mark.parametrize("per_token", [True, False])
@pytest.mark.parametrize(
    ("size", "decoder", "encoder"),
    [
        (2, {"tp": 2}, {}),
        (2, {}, {"tp": 2}),
        (2, {"tp": 2}, {"cp": 2}),
        (2, {"cp": 2}, {}),
        (4, {"tp": 2}, {"cp": 2}),
    ],
    ids=str,
)
@pytest.mark.variations(
    "2-{}-{'tp': 2}-True",
    "2-{'cp': 2}-{}-False",
    "2-{'tp': 2}-{}-False",
    "4-{'tp': 2}-{'cp': 2}-True",
)
def test_a_mixed_layout_equals_one_rank(ranks, size, decoder, encoder, per_token):
    expected, expected_grad, width = train({}, {})
    assert abs(expected_grad).max() > 1e-4
    for history, grad, own in ranks(size).call_all(train, decoder, encoder, per_token):
        torch.testing.assert_close(torch.tensor(history), torch.tensor(expected), atol=0, rtol=2e-5)
        assert grad == pytest.approx(expected_grad, abs=1e-6)
        assert own == width // encoder.get("tp", 1)


def gradient_before_the_encoder(decoder, encoder, per_token):
    """That of a gain on the pixels, reduced as the decoder's wrapper would reduce it."""
    gain, own_batch = torch.ones(example.PIXELS).cuda().requires_grad_(), example.own_batch

    def brightened(step):
        images, captions = own_batch(step)
        return images * gain, captions

    with built(decoder, encoder, per_token) as parts:
        with mock.patch.object(example, "own_batch", brightened):
            example.train_step(*parts, 0)
        group = example.parallel_state.get_data_parallel_group(with_context_parallel=True)
        torch.distributed.all_reduce(gain.grad, group=group)
        return gain.grad.cpu().numpy() / (1 if per_token else group.size())


@pytest.mark.parametrize("per_token", [True, False])
@pytest.mark.parametrize(("decoder", "encoder"), [({"tp": 2}, {}), ({"cp": 2}, {"tp": 2})], ids=str)
def test_gradients_pass_through_the_encoder(ranks, decoder, encoder, per_token):
    expected = gradient_before_the_encoder({}, {}, per_token)
    assert abs(expected).max() > 1e-3
    for grad in ranks(2).call_all(gradient_before_the_encoder, decoder, encoder, per_token):
        assert grad == pytest.approx(expected, rel=1e-4, abs=1e-6)


@pytest.mark.parametrize(
    ("layouts", "message"),
    [
        ({"image_encodr": {}}, "Did you mean image_encodr"),
        ({"image_encoder": {"tp": 2}}, "does not divide"),
        ({"image_encoder": {"pp": 2}}, "no pipeline stages"),
        ({"image_encoder": {}, "text_decoder": {"tp": 2}}, "Make them agree"),
    ],
)
def test_bad_layouts(model_parallel, layouts, message):
    with pytest.raises(MegatronNpuError, match=message):
        example.build(hetero_parallel=True, module_layouts=layouts)
