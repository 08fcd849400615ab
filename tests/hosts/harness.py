"""Launch a host as its users do, and train the same model with Transformers alone."""

import functools
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch
from torch.nn import functional

from tests.checkpoints import families
from tests.data import corpus

STEPS, RATE, BETAS = 3, 1e-3, (0.9, 0.95)
QUESTIONS, ANSWERS, WORSE_ANSWERS = (corpus.sentences(8, seed, 12) for seed in (1, 2, 3))
_MODELS = tempfile.TemporaryDirectory(prefix="hosts")
_SETTINGS = {
    "qwen3": families.SETTINGS["qwen3"],
    "qwen3_moe": families.SETTINGS["qwen3_moe"] | {"norm_topk_prob": True, "head_dim": 32},
    # As published: mcore-bridge reads the routing from these keys, and pads values to keys.
    "deepseek_v3": families.SETTINGS["deepseek_v3"]
    | {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "v_head_dim": 16}
    | {"rms_norm_eps": 1e-6},
}


@functools.cache
def published(family):
    """A tiny model in bf16, with a vocabulary that two ranks can share."""
    from transformers import AutoModelForCausalLM

    folder = families.publish(family, _SETTINGS[family], Path(_MODELS.name, family))
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    model.resize_token_embeddings(320, mean_resizing=False)
    model.save_pretrained(folder)
    return folder


def launch(*command, cwd, ranks=1):
    """Run a host's command line under the race detector, and return what it prints."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = str(free.getsockname()[1])
    programs = Path(sys.executable).parent
    # Megatron sets these when a test builds a model, and refuses another attention backend then.
    environment = {name: x for name, x in os.environ.items() if not name.startswith("NVTE_")}
    environment |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    environment |= {"NPROC_PER_NODE": str(ranks), "PATH": f"{programs}:{os.environ['PATH']}"}
    environment |= {"HF_HUB_OFFLINE": "1", "HF_HOME": str(cwd), "MODELSCOPE_CACHE": str(cwd)}
    ours = [sys.executable, "-m", "megatron_npu"]
    words = [str(word).replace("PORT", port) for word in command]
    output = Path(cwd, "output.txt")
    with output.open("w") as file:
        line = [*ours, "emulate", "--races", "--", *ours, "host", "--", *words]
        process = subprocess.Popen(line, cwd=cwd, env=environment, stdout=file, stderr=file)
        try:
            status = process.wait(timeout=150)
        finally:
            process.terminate()  # torchrun passes it on
    assert status == 0, output.read_text()[-6000:]
    return output.read_text()


def messages(question, answer):
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


def load(folder):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def log_likelihood(model, prompt, reply):
    logits = model(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1]
    return -functional.cross_entropy(logits, torch.tensor(reply), reduction="sum")


def token_mean_loss(model, samples):
    total = sum(log_likelihood(model, *sample) for sample in samples)
    return -total / sum(len(reply) for _, reply in samples)


def train(model, loss_of, rate=RATE):
    """Return each step's loss and gradient norm, with fp32 main weights of bf16 parameters."""
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    mains = [parameter.detach().clone() for parameter in parameters]
    optimizer = torch.optim.AdamW(mains, lr=rate, betas=BETAS, weight_decay=0)
    history = []
    for _ in range(STEPS):
        loss = loss_of(model)
        grads = torch.autograd.grad(loss, parameters, materialize_grads=True)
        for main, grad in zip(mains, grads, strict=True):
            main.grad = grad
        history.append((loss.item(), torch.nn.utils.clip_grad_norm_(mains, 1.0).item()))
        optimizer.step()
        for parameter, main in zip(parameters, mains, strict=True):
            parameter.data.copy_(main.bfloat16())
    return history


def assert_same_history(ours, theirs):
    print("host:", ours, "\nreference:", theirs)
    for column, tolerance in enumerate((3e-3, 3e-2)):
        expected = pytest.approx([step[column] for step in theirs], rel=tolerance)
        assert [step[column] for step in ours] == expected


def assert_same_training(exported, trained, start, samples):
    """Compare the two models' losses, and how each weight has moved.

    A weight that was not trained would be off by its whole move, and a misplaced one by far more.
    A token that bf16 sends to another expert changes that expert's move by about half.
    """
    ours, theirs = (token_mean_loss(model, samples).item() for model in (exported, trained))
    assert ours == pytest.approx(theirs, rel=3e-3)
    states = exported.state_dict(), trained.state_dict(), start.state_dict()
    for name, _ in start.named_parameters():
        ours, theirs, initial = (state[name] for state in states)
        assert (ours - theirs).norm() <= 0.75 * (theirs - initial).norm() + 0.01, name
