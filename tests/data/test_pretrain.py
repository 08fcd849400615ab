"""From preprocessed text to losses, through Megatron's own command line and loop."""

import os
import re
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from megatron_npu.errors import MegatronNpuError
from tests.data import corpus
from tests.harness.pretraining import printed_and_weights, run_pretrain
from tests.skips import needs_checkout, needs_training
from tests.support import forked
from tests.training.scripts import SMALL, STYLES, logged

pytestmark = needs_training
EXACT = f"{STYLES['llama']} --hidden-dropout 0 --attention-dropout 0 --init-method-std 0.1"


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    texts = corpus.json_lines({"text": text} for text in corpus.sentences(200))
    corpus.preprocess(folder, texts, "--append-eod")
    chats = corpus.json_lines(corpus.conversations(11, longest=25))
    corpus.preprocess(folder, chats, "--is-instruction-dataset")
    common = (
        f"{EXACT} --eval-iters 0 --split 1,0,0 --tokenizer-type PretrainedFromHF "
        f"--tokenizer-name-or-path {corpus.tokenizer_path()} --data-path {folder}/out/p"
    )
    chat = " --is-instruction-dataset --seq-length 96 --max-position-embeddings 96"
    return {"text": f"{common}_text_document", "chat": common + chat, "prefix": f"{folder}/out/p"}


def observed(flags, small=SMALL):
    """The log, the tokenizer, and each forward pass's batch and weights."""
    from megatron.training import get_tokenizer

    from megatron_npu.features import gpt_script as gpt

    passes, tokenizers, forward_step = [], [], gpt.forward_step

    def spy(batches, model):
        weights = {name: x.detach().cpu().clone() for name, x in model.named_parameters()}
        passes.append((next(batches), weights))
        tokenizers.append(get_tokenizer())
        return forward_step(iter([passes[-1][0]]), model)

    with mock.patch.object(gpt, "forward_step", spy):
        printed, _ = printed_and_weights(flags, small=small)
    return printed, tokenizers[0], passes


def describe_tokenizer(flags):
    _, tokenizer, passes = observed(flags)
    inner = tokenizer.tokenizer
    return {
        "ids": tokenizer.tokenize("the cat <extra_id_1>"),
        "size": tokenizer.vocab_size,
        "eod and pad": (tokenizer.eod, inner.pad_token_id),
        "settings": (
            inner.model_max_length,
            inner.padding_side,
            inner.clean_up_tokenization_spaces,
        ),
        "rows": len(next(iter(passes[0][1].values()))),
        "learns the eod": any((b["labels"][b["loss_mask"] > 0] == 2).any() for b, _ in passes),
    }


def test_the_tokenizer_is_transformers_with_the_flags_applied(pretrainers, flags):
    direct = corpus.tokenizer()
    more = (
        "--vocab-extra-ids 2 --padded-vocab-size 448 --tokenizer-padding-side left "
        "--tokenizer-kwargs clean_up_tokenization_spaces True --num-workers 1"
    )
    assert pretrainers.call(describe_tokenizer, f"{flags['text']} {more}") == {
        "ids": [*direct("the cat ").input_ids, len(direct) + 1],
        "size": len(direct) + 2,
        "eod and pad": (direct.eos_token_id,) * 2,
        "settings": (32, "left", True),
        "rows": 448,
        "learns the eod": True,
    }


def call_other_tokenizer(flags):
    return observed(flags)[1].tokenizer("3 4")


def refusal(flags):
    with pytest.raises(MegatronNpuError) as caught:
        printed_and_weights(flags)
    return str(caught.value)


def test_other_tokenizers_can_be_called_and_foreign_ids_are_named(pretrainers, flags):
    null = f"--data-path {flags['prefix']}_text_document --train-iters 1 --eval-iters 0"
    expected = {"input_ids": [3, 4], "attention_mask": [1, 1], "token_type_ids": [0, 0]}
    assert pretrainers.call(call_other_tokenizer, f"{null} --vocab-size 320") == expected
    assert re.search(r"id 3\d\d, but .* has 256 tokens", pretrainers.call(refusal, null))


def on_a_node_of_its_own(flags, folder):
    with mock.patch.dict(os.environ, GROUP_RANK=str(dist.get_rank())):
        return run_pretrain(f"{flags} --data-cache-path {folder}/{dist.get_rank()}")


def test_two_nodes_without_shared_storage_train_as_with_it(pretrainers, flags, tmp_path):
    blend = "{0} --data-path 1 {1}_text_document 2 {1}_packed_input_ids_document"
    blend = blend.format(flags["text"], flags["prefix"])
    shared = pretrainers.call_all(run_pretrain, f"{blend} --data-cache-path {tmp_path}/shared")
    apart = pretrainers.call_all(on_a_node_of_its_own, f"{blend} --no-shared-storage", tmp_path)
    assert apart == shared
    assert len(shared[-1][0]) == 4
    assert len({frozenset(os.listdir(tmp_path / name)) for name in ("shared", "0", "1")}) == 1


def llama_with(weights):
    from transformers import LlamaConfig, LlamaForCausalLM

    weights = {name.removeprefix("module."): x for name, x in weights.items()}
    state = {
        "model.embed_tokens.weight": weights["embedding.word_embeddings.weight"],
        "model.norm.weight": weights["decoder.final_layernorm.weight"],
        "lm_head.weight": weights["output_layer.weight"],
    }
    for i in range(2):
        own = {k.split(".", 3)[3]: x for k, x in weights.items() if f"layers.{i}." in k}
        qkv = own["self_attention.linear_qkv.weight"].view(2, 64, 64).split([32, 16, 16], 1)
        gate, up = own["mlp.linear_fc1.weight"].chunk(2)
        layer = {f"self_attn.{n}_proj": x.flatten(0, 1) for n, x in zip("qkv", qkv, strict=True)}
        layer |= {"mlp.gate_proj": gate, "mlp.up_proj": up}
        layer["mlp.down_proj"] = own["mlp.linear_fc2.weight"]
        layer["self_attn.o_proj"] = own["self_attention.linear_proj.weight"]
        layer["input_layernorm"] = own["self_attention.linear_qkv.layer_norm_weight"]
        layer["post_attention_layernorm"] = own["mlp.linear_fc1.layer_norm_weight"]
        state |= {f"model.layers.{i}.{name}.weight": x for name, x in layer.items()}
    shape = {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    shape |= {"vocab_size": 384, "hidden_size": 64, "intermediate_size": len(up)}
    model = LlamaForCausalLM(LlamaConfig(**shape, rope_theta=5e5, rms_norm_eps=1e-5))
    model.load_state_dict(state)
    return model


def logged_and_transformers_loss(flags):
    """Transformers takes the first step's conversations one by one, without any padding."""
    printed, tokenizer, passes = observed(f"{flags} --train-iters 1")
    (batch, weights), total, count = passes[0], 0, 0
    for tokens in batch["tokens"].tolist():
        question = re.search("<user>(.*?)</s>", tokenizer.tokenizer.decode(tokens))[1]
        (answer,) = (
            c["output"] for c in corpus.conversations(11, 25) if c["instruction"] == question
        )
        prompt, reply = (
            tokenizer.tokenizer(text, add_special_tokens=False).input_ids
            for text in (f"<s><user>{question}</s>\n<assistant>", f"{answer}</s>\n")
        )
        ids, labels = torch.tensor([prompt + reply]), torch.tensor([[-100] * len(prompt) + reply])
        total += llama_with(weights)(ids, labels=labels).loss.item() * len(reply)
        count += len(reply)
    return re.findall(r"lm loss: (\S+)", printed), total, count, batch["tokens"].shape[1]


@pytest.mark.parametrize("more", ["", "--tokenizer-padding-side left --variable-seq-lengths"])
def test_the_loss_on_conversations_equals_transformers(pretrainers, flags, more):
    results = pretrainers.call_all(logged_and_transformers_loss, f"{flags['chat']} {more}")
    losses, totals, counts, lengths = zip(*results, strict=True)
    assert float(losses[-1][0]) == pytest.approx(sum(totals) / sum(counts), abs=1e-4)
    assert min(lengths) == (64 if more else 96)


@pytest.mark.parametrize(
    "layout",
    [
        "--pipeline-model-parallel-size 2 --micro-batch-size 1",
        "--tensor-model-parallel-size 2 --sequence-parallel --tokenizer-padding-side left",
    ],
    ids=["pipeline", "tensor"],
)
@pytest.mark.variations("pipeline")
def test_variable_lengths_train_as_fixed_ones(pretrainers, flags, layout):
    fixed, variable = (
        pretrainers.call_all(run_pretrain, f"{flags['chat']} {layout} {more}")[-1][0]
        for more in ("", "--variable-seq-lengths")
    )
    assert len(fixed) == 4
    assert [*variable.values()] == [pytest.approx(step, abs=1.1e-3) for step in fixed.values()]


def samples_read(flags):
    return [row for batch, _ in observed(flags)[2] for row in batch["tokens"].tolist()]


@pytest.mark.parametrize("sampler", ["single", "cyclic"])
def test_a_resumed_run_goes_on_at_the_right_conversation(pretrainers, flags, tmp_path, sampler):
    chat = f"{flags['chat']} --dataloader-type {sampler} --num-layers 1"
    whole = pretrainers.call_all(samples_read, f"{chat} --save {tmp_path} --save-interval 2")
    resumed = pretrainers.call_all(samples_read, f"{chat} --load {tmp_path} --ckpt-step 2")
    assert resumed == [rows[4:] for rows in whole]
    if sampler == "single":  # an epoch holds each conversation once
        assert len({tuple(row) for rows in whole for row in rows[:6]}) == 11


@needs_checkout
def test_nvidias_script_trains_on_conversations_as_ours(pretrainers, flags):
    chat = f"{flags['chat']} --tensor-model-parallel-size 2 --tokenizer-padding-side left"
    script = Path(os.environ["MEGATRON_LM_PATH"], "pretrain_gpt.py")
    theirs = forked("-m", "megatron_npu.run", script, *f"{SMALL} {chat}".split(), ranks=2)
    assert logged(theirs) == pretrainers.call_all(run_pretrain, chat)[-1][0]
