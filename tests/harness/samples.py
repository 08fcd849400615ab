"""Build GPT datasets with megatron.core, the same way whether or not it is adapted."""

from types import SimpleNamespace

from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig


def build_samples(prefixes, cache, is_built_on_rank=lambda: True):
    config = GPTDatasetConfig(
        random_seed=1,
        sequence_length=16,
        blend=(prefixes, [1, 3] if len(prefixes) == 2 else None),
        split="80,20,0",
        path_to_cache=cache,
        tokenizer=SimpleNamespace(eod=2, vocab_size=320, unique_identifiers={}),
        reset_position_ids=False,
        reset_attention_mask=False,
        eod_mask_loss=False,
    )
    builder = BlendedMegatronDatasetBuilder(GPTDataset, [60, 8, 0], is_built_on_rank, config)
    train, *_ = builder.build()
    return None if train is None else [train[i]["tokens"].tolist() for i in range(60)]
