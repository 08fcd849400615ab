"""The tutorial's commands, and the manual's example of a resume, run as the pages print them."""

import re
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.checkpoints import families
from tests.checkpoints.families import convert, our_logits, reference, tensors_in
from tests.harness.manual import ForkingShell, RealShell, assert_shows, steps
from tests.skips import needs_training
from tests.support import before_python_path, write_files

pytestmark = [needs_training, pytest.mark.newest]
NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


def follow(shell, chosen):
    """Run the steps, check what each prints, and return the losses that they logged."""
    losses = []
    for step in chosen:
        output = shell.run(step.script)
        assert_shows(output, step.expected)
        losses += map(float, re.findall(r"lm loss: (\S+)", output))
    return losses


@pytest.mark.host
def test_the_tutorial_fine_tunes_smollm2(tmp_path):
    from peft import PeftModel

    losses = follow(ForkingShell(tmp_path), steps("tutorial.md", "2. Check", "On 8 NPUs"))
    assert losses[-1] < losses[0] / 4
    exported = convert(tmp_path / "run", tmp_path / "peft")
    assert len(tensors_in(exported)) == 30 * 7 * 2
    with_peft = PeftModel.from_pretrained(reference(NAME), exported)
    expected = with_peft(families.TOKENS).logits[..., : families.VOCABULARY]
    actual = torch.as_tensor(our_logits(tmp_path / "run"))
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)


@pytest.mark.host
@pytest.mark.exhaustive
def test_the_tutorial_runs_in_bash(tmp_path):
    # The reader has no torch_npu, and Transformers would import ours.
    site = {"sitecustomize.py": "import sys; sys.modules['torch_npu'] = None"}
    shell = RealShell(tmp_path, PYTHONPATH=before_python_path(write_files(tmp_path / "site", site)))
    assert len(follow(shell, steps("tutorial.md", "2. Check", "On 8 NPUs"))) == 8


@pytest.mark.npu
@pytest.mark.exhaustive
def test_the_commands_for_npus_run_with_two_ranks(tmp_path):
    shell = RealShell(tmp_path)
    download, _, data, training, _ = steps("tutorial.md", "3. Get", "6. Export")
    follow(shell, [download, data])
    shell.run(training.script.partition("torchrun")[0])  # which only sets the flags
    _, one_node, two_nodes = steps("tutorial.md", "On 8 NPUs", "Where to go")
    shorter = " --train-iters 2 --global-batch-size 2"

    output = shell.run(one_node.script.replace("-node 8", "-node 2").rstrip() + shorter)
    assert "attention (npu_fusion_attention)" in output
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = str(listener.getsockname()[1])
    script = two_nodes.script.replace("-node 8", "-node 1").replace("eth0", "lo")
    script = script.replace("29500", port).rstrip() + shorter
    with ThreadPoolExecutor() as pool:
        nodes = [f"NODE_RANK={rank} MASTER_ADDR=127.0.0.1\n{script}" for rank in (0, 1)]
        _, last_node = pool.map(shell.run, nodes)
    losses = [re.findall(r"lm loss: (\S+)", text) for text in (output, last_node)]
    assert len(losses[0]) == 2
    assert losses[0] == losses[1]


def test_a_run_resumes_under_another_layout_as_the_manual_shows(tmp_path):
    (example,) = steps("checkpoints.md", "Resume under another", "Take the architecture")
    assert len(follow(ForkingShell(tmp_path), [example])) == 4
