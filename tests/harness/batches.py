"""A model's inputs as a host makes them: masked or packed, and split for context parallelism."""

import itertools

import torch
from megatron.core import parallel_state
from megatron.core.packed_seq_params import PackedSeqParams


def own_rows(lengths):
    """Of each sequence's 2n chunks, rank r of n holds the r-th from either end."""
    group = parallel_state.get_context_parallel_group()
    rows = torch.arange(sum(lengths))
    if group.size() == 1:
        return rows
    cut = [sequence.view(2 * group.size(), -1) for sequence in rows.split(list(lengths))]
    return torch.cat([chunks[i] for chunks in cut for i in (group.rank(), -1 - group.rank())])


def document_mask(lengths):
    return torch.block_diag(*(torch.ones(n, n).tril() for n in lengths)) == 0


def packed_params(lengths, padded=None):
    def ends(sizes):
        return sizes and torch.tensor([0, *itertools.accumulate(sizes)], dtype=torch.int32).cuda()

    real, padded, longest = ends(lengths), ends(padded), max(lengths)
    return PackedSeqParams("thd", real, real, padded, padded, longest, longest)


def model_inputs(job, tokens):
    batch, length = len(tokens), tokens.shape[1] - 1
    positions = torch.arange(length, device=tokens.device).expand(batch, length)
    inputs = {"input_ids": tokens[:, :-1], "labels": tokens[:, 1:], "position_ids": positions}
    lengths, others = [length], {"attention_mask": None}
    if job.packed:
        lengths = list(job.documents) * batch
        inputs = {name: x.reshape(1, -1) for name, x in inputs.items()}
        others["packed_seq_params"] = packed_params(lengths)
    elif job.documents:
        others["attention_mask"] = document_mask(job.documents)[
            None, None, own_rows(lengths)
        ].cuda()
    if job.cp > 1:
        inputs = {name: x.index_select(1, own_rows(lengths).cuda()) for name, x in inputs.items()}
    return inputs | others
