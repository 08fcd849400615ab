import pytest
import torch
from transformers import DataCollatorForSeq2Seq

from megatron_npu.data.collation import InstructionCollator
from tests.data import corpus

pytestmark = pytest.mark.host
SAMPLES = [
    {"tokens": torch.tensor([5, 6, 7]), "labels": torch.tensor([-100, 7, 8])},
    {"tokens": torch.tensor([9]), "labels": torch.tensor([4])},
]


def as_lists(batch):
    return {key: value.int().tolist() for key, value in batch.items()}


def test_padding_on_the_right():
    assert as_lists(InstructionCollator(2, 4, 8, on_the_left=False)(SAMPLES)) == {
        "tokens": [[5, 6, 7, 2], [9, 2, 2, 2]],
        "labels": [[0, 7, 8, 0], [4, 0, 0, 0]],
        "loss_mask": [[0, 1, 1, 0], [1, 0, 0, 0]],
        "position_ids": [[0, 1, 2, 0], [0, 0, 0, 0]],
    }


def test_padding_on_the_left_and_no_further_than_the_sequence_length():
    assert as_lists(InstructionCollator(2, 32, 3, on_the_left=True)(SAMPLES)) == {
        "tokens": [[5, 6, 7], [2, 2, 9]],
        "labels": [[0, 7, 8], [0, 0, 4]],
        "loss_mask": [[0, 1, 1], [0, 0, 1]],
        "position_ids": [[0, 1, 2], [0, 0, 0]],
        "attention_mask": [
            [[[0, 1, 1], [0, 0, 1], [0, 0, 0]]],
            [[[0, 1, 1], [1, 0, 1], [1, 1, 0]]],
        ],
    }


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_scripts_own_samples_are_padded_as_by_transformers(side):
    tokenizer = corpus.tokenizer()
    tokenizer.pad_token, tokenizer.padding_side = tokenizer.eos_token, side
    samples = [{"input_ids": [*range(n)], "labels": [-100, *range(1, n)]} for n in (3, 9, 1)]
    actual = InstructionCollator(2, 8, 8, on_the_left=side == "left")(samples)
    theirs = DataCollatorForSeq2Seq(tokenizer, pad_to_multiple_of=8)
    assert as_lists(actual) == as_lists(theirs(samples))
