"""A user's own patches, through the Adaptation."""

import pytest

from tests.support import forked

pytestmark = pytest.mark.host

PROGRAM = """
import pytest, megatron_npu
from megatron.core import utils
from megatron.core.tensor_parallel import layers

adaptation, divide = megatron_npu.exec_adaptation(), utils.divide
adaptation.wrap("megatron.core.utils.divide", lambda f, *a, **kw: 10 * f(*a, **kw), why="mine")
assert layers.divide(6, 2) == 30  # an alias
assert (adaptation.patches[-1].reason, adaptation.patches[-1].source) == ("mine", "<string>:7")
adaptation.replace("megatron.core.utils.divide", lambda numerator, denominator: 7, why="again")
adaptation.add("megatron.core.utils", {"answer": 42}, why="new")
assert (layers.divide(6, 2), utils.answer) == (7, 42)
assert "again" in adaptation.report()
adaptation.wrap("megatron.core.utils.gone", print, why="old", before="0.12")
assert adaptation.patches[-1].status == "native"

count = len(adaptation.patches)
for method, target, value, words in [
    (adaptation.wrap, "megatron.core.utils.divid", print, "divid does not exist. Correct your"),
    (adaptation.wrap, "megatron.cor.utils.divide", print, "no installed part"),
    (adaptation.wrap, "torch.add", print, "no installed part"),
    (adaptation.wrap, "megatron.core.utils.StragglerDetector", print, "no function or method"),
    (adaptation.replace, "megatron.core.utils.divide", lambda a, b: 0, "where we expect"),
    (adaptation.add, "megatron.core.utils", {"first": 1, "divide": 2}, "divide exists already"),
]:
    with pytest.raises(megatron_npu.MegatronNpuError, match=words):
        method(target, value, why="bad")
assert (len(adaptation.patches), hasattr(utils, "first")) == (count, False)

adaptation.undo()
assert (layers.divide, hasattr(utils, "answer")) == (divide, False)
with pytest.raises(megatron_npu.MegatronNpuError, match="was undone"):
    adaptation.add("megatron.core.utils", {"answer": 42}, why="late")
print("done")
"""


def test_they_are_checked_recorded_and_undone_as_ours():
    assert forked("-c", PROGRAM).stdout.endswith("done\n")
