"""Legacy models need a Megatron-LM checkout of 0.12 to 0.17."""

import contextlib
import io
import re
import sys
from pathlib import Path

import torch

from megatron_npu.checkpoints.formats.torch_dist import Reader
from tests.harness.groups import reuse_groups
from tests.harness.pretraining import run_pretrain
from tests.skips import CHECKOUT
from tests.training.scripts import SMALL, data_flags

PLAIN = "--hidden-dropout 0 --attention-dropout 0 --eval-iters 0 --lr 2e-3"
LEGACY = f"--use-legacy-models {PLAIN}"
SCRIPT = str(Path(CHECKOUT or "", "pretrain_gpt.py"))
FILE = "model_optim_rng.pt"


def train(pool, flags):
    return train_core(pool, f"--use-legacy-models {flags}")


def train_core(pool, flags):
    """NVIDIA's script. Returns the logged steps, or a CheckpointError's message."""
    result = pool.call_all(run_pretrain, f"{data_flags()} {PLAIN} {flags}", None, SMALL, SCRIPT)[-1]
    return result if isinstance(result, str) else result[0]


@contextlib.contextmanager
def megatron_with(flags):
    """Megatron as a script has it after start-up. Yields its model provider."""
    from megatron.training import initialize_megatron, training

    from megatron_npu.features.gpt_script import build_model

    reuse_groups()
    sys.argv = ["script.py", *f"{SMALL} --mock-data {LEGACY} {flags}".split()]
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            initialize_megatron()
            training.get_args().model_type = training.ModelType.encoder_or_decoder
        yield build_model
    finally:
        training.destroy_global_state()


def write(folder, files):
    """A release checkpoint, from each rank's folder name and state."""
    for name, state in files.items():
        Path(folder, "release", name).mkdir(parents=True)
        torch.save({"checkpoint_version": 3.0} | state, Path(folder, "release", name, FILE))
    Path(folder, "latest_checkpointed_iteration.txt").write_text("release")
    return folder


def split(source, folder, tp=1, stages=None):
    """Cut the one-rank checkpoint of iteration 4 for tensor ranks, or for stages of these sizes."""
    state = torch.load(Path(source, "iter_0000004/mp_rank_00", FILE), "cpu", weights_only=False)
    model, args, files = state["model"]["language_model"], state["args"], {}
    args.tensor_model_parallel_size, args.pipeline_model_parallel_size = tp, len(stages or [0])
    args.consumed_train_samples = 0
    args.num_layer_list = stages if len(set(stages or [])) > 1 else None

    def shard(name, x, rank):
        if "h_to_4h" in name and args.swiglu:
            return torch.cat([half.chunk(tp)[rank] for half in x.chunk(2)])
        if re.search("h_to_4h|query_key_value|word_embeddings|output_layer", name):
            return x.chunk(tp)[rank].clone()
        return x.chunk(tp, 1)[rank].clone() if re.search(r"(dense|4h_to_h)\.weight", name) else x

    def cut(part, rank, prefix=""):
        if isinstance(part, dict):
            return {key: cut(x, rank, f"{prefix}.{key}") for key, x in part.items()}
        return shard(prefix, part, rank) if isinstance(part, torch.Tensor) else part

    for rank in range(0 if stages else tp):
        files[f"mp_rank_{rank:02}"] = {"model": {"language_model": cut(model, rank)}, "args": args}
    if stages:
        first, last = {}, {}
        for key, x in model["encoder"].items():
            layer = int(found[1]) if (found := re.match(r"layers\.(\d+)", key)) else None
            if layer is not None and layer < stages[0]:
                first[key] = x
            else:
                last[key.replace(f"layers.{layer}", f"layers.{(layer or 0) - stages[0]}")] = x
        head = {"word_embeddings_for_head": model["embedding"]["word_embeddings"]}
        head = {} if "output_layer" in model else head
        first = {"language_model": {"embedding": model.pop("embedding"), "encoder": first}}
        last = {"language_model": model | {"encoder": last}} | head
        for stage, part in enumerate((first, last)):
            files[f"mp_rank_00_{stage:03}"] = {"model": part, "args": args}
    return write(folder, files)


_LEGACY_NAMES = {
    "self_attention.linear_qkv.layer_norm_": "input_norm.",
    "mlp.linear_fc1.layer_norm_": "post_attention_norm.",
    "pre_mlp_layernorm.": "post_attention_norm.",
    "linear_qkv": "query_key_value",
    "linear_proj": "dense",
    "mlp.linear_fc1": "mlp.dense_h_to_4h",
    "mlp.linear_fc2": "mlp.dense_4h_to_h",
    "decoder.final_layernorm": "final_norm",
    "decoder.": "",
}


def load_core_weights(model, checkpoint):
    """Fill a legacy model from a torch_dist checkpoint. Rows that pad the vocabulary stay."""
    reader, parameters = Reader(checkpoint), dict(model.language_model.named_parameters())
    for key in reader.shapes:
        name, whole = key, reader.read(key)
        for theirs, ours in _LEGACY_NAMES.items():
            name = name.replace(theirs, ours)
        tensors = {f"encoder.{name}" if key.startswith("decoder") else name: whole}
        if ".layers." in key:
            tensors = {f"encoder.layers.{i}{name[6:]}": x for i, x in enumerate(whole)}
        if ".experts." in key:
            tensors = {
                name.replace("experts.experts", f"experts.local_experts.{i}"): x
                for name, stack in tensors.items()
                for i, x in enumerate(stack)
            }
        for name, x in tensors.items():
            parameters.pop(name).data[: len(x)].copy_(x)
    assert not parameters
