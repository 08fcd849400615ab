"""The patching rules, on small modules put under Megatron's name."""

import importlib
import sys
import types

import megatron
import pytest

from megatron_npu.backends import Backend
from megatron_npu.errors import PatchError
from megatron_npu.patching import Patcher, overrides
from megatron_npu.releases import Releases
from tests.support import write_files

pytestmark = pytest.mark.host

TOY = {
    "toy/__init__.py": "from megatron.toy.maths import double",
    "toy/maths.py": """
        from math import floor
        def double(x, times=2): return times * x
        class Box:
            @staticmethod
            def size(x): return x
            def fill(self, x, level=1): return x
        HAVE_APEX = False
        def fastest(x): return fast(x) if HAVE_APEX else double(x)
    """,
    "toy/user.py": "from megatron.toy.maths import double as twice, floor",
    "toy/late.py": "from megatron.toy.maths import double",
}


@pytest.fixture
def patcher(tmp_path, monkeypatch):
    monkeypatch.setattr(megatron, "__path__", [*megatron.__path__, str(write_files(tmp_path, TOY))])
    patcher = Patcher("0.16.1", Backend("cpu"), script={})
    yield patcher
    patcher.undo()
    for name in [name for name in sys.modules if name.startswith("megatron.toy")]:
        del sys.modules[name]


@pytest.fixture
def toy(patcher):
    importlib.import_module("megatron.toy.user")
    return sys.modules["megatron.toy"]


def triple(x, times=3):
    return times * x


def test_aliases_follow_by_identity_inside_megatron_only(patcher, toy, monkeypatch):
    outsider = types.ModuleType("outsider")
    outsider.double = original = toy.double
    monkeypatch.setitem(sys.modules, "outsider", outsider)
    patcher.replace("megatron.toy.maths.double", triple, why="test")
    late = importlib.import_module("megatron.toy.late")
    assert [toy.double(1), toy.user.twice(1), late.double(1), outsider.double(1)] == [3, 3, 3, 2]
    patcher.undo()
    assert toy.double is toy.user.twice is late.double is original


def test_aliases_of_other_libraries_objects_stay(patcher, toy):
    patcher.replace("megatron.toy.maths.floor", round, why="test")
    assert (toy.maths.floor(1.7), toy.user.floor(1.7)) == (2, 1)


def test_wrappers_stack_and_static_methods_stay_static(patcher, toy):
    patcher.wrap("megatron.toy.maths.Box.size", lambda original, x: original(x) + 1, why="test")
    patcher.wrap("megatron.toy.maths.Box.size", lambda original, x: original(x) * 10, why="test")
    assert toy.maths.Box().size(1) == toy.maths.Box.size(1) == 20
    patcher.undo()
    assert toy.maths.Box().size(1) == 1


def test_added_names_go_again(patcher, toy):
    patcher.add("megatron.toy.maths", {"triple": triple}, why="test")
    assert toy.maths.triple(1) == 3
    patcher.undo()
    assert not hasattr(toy.maths, "triple")


@pytest.mark.parametrize("target", ["maths.dubble", "math.double", "maths.Box.weight"])
def test_a_missing_target_is_an_error(patcher, toy, target):
    with pytest.raises(PatchError, match="does not exist"):
        patcher.replace(f"megatron.toy.{target}", triple, why="test")


@pytest.mark.parametrize("ours", [lambda x: x, lambda y, times=2: y, lambda x, times, more: x])
def test_a_changed_signature_is_an_error(patcher, toy, ours):
    with pytest.raises(PatchError, match=r"takes \(x, times\) where we expect"):
        patcher.replace("megatron.toy.maths.double", ours, why="test")


def test_statuses(patcher, toy):
    patcher.replace("megatron.toy.gone", triple, why="test", releases=Releases(before="0.16"))
    patcher.replace("megatron.not_installed.double", triple, why="test")
    patcher.replace("megatron.toy.double", triple, why="test", releases=Releases("0.16", "0.17"))
    assert [patch.status for patch in patcher.patches] == ["native", "absent", "applied"]


def test_a_package_is_patched_as_it_is_imported(patcher):
    patcher.replace("megatron.toy.maths.double", triple, why="test")
    assert "megatron.toy" not in sys.modules
    assert importlib.import_module("megatron.toy").double(1) == 3
    patcher.undo()
    assert sys.modules["megatron.toy"].double(1) == 2


def test_such_a_package_gets_all_of_its_patches_or_fails_to_import(patcher):
    patcher.replace("megatron.toy.maths.double", triple, why="test")
    patcher.replace("megatron.toy.maths.gone", triple, why="test")
    with pytest.raises(PatchError, match="gone does not exist"):
        importlib.import_module("megatron.toy")
    assert sys.modules["megatron.toy.maths"].double(1) == 2


def test_a_name_that_exists_cannot_be_added(patcher, toy):
    with pytest.raises(PatchError, match=r"maths\.double exists already"):
        patcher.add("megatron.toy.maths", {"double": triple}, why="test")


def test_a_supplied_name_must_be_one_that_the_module_uses(patcher, toy):
    with pytest.raises(PatchError, match=r"maths\.HAVE_APEX_OR_TE does not exist"):
        patcher.supply("megatron.toy.maths", {"HAVE_APEX_OR_TE": True}, why="test")
    optional = {"fast": triple, "unused": triple}
    patcher.supply("megatron.toy.maths", {"HAVE_APEX": True}, if_used=optional, why="test")
    assert toy.maths.fastest(1) == 3
    assert not hasattr(toy.maths, "unused")


def test_rebinding_leaves_the_aliases_alone(patcher, toy):
    patcher.rebind("megatron.toy.user.twice", triple, why="test")
    assert (toy.user.twice(1), toy.maths.double(1)) == (3, 2)
    with pytest.raises(PatchError, match="does not exist"):
        patcher.rebind("megatron.toy.user.thrice", triple, why="test")


def test_a_changed_method_of_a_replaced_class_is_an_error(patcher, toy):
    class Box(toy.maths.Box):
        def fill(self, x): ...

    with pytest.raises(PatchError, match=r"Box\.fill takes \(self, x, level\) where we expect"):
        patcher.replace("megatron.toy.maths.Box", Box, why="test")


def test_a_renamed_method_of_a_replaced_class_is_an_error(patcher, toy):
    class Box(toy.maths.Box):
        @overrides(Releases(before="0.16"))
        def load(self): ...

        @overrides()
        def pour(self): ...

        def our_own(self): ...

    with pytest.raises(PatchError, match=r": megatron\.toy\.maths\.Box\.pour does not exist\. "):
        patcher.replace("megatron.toy.maths.Box", Box, why="test")


@pytest.mark.parametrize(
    "wrapper",
    [
        lambda original, times, x, *args, **kwargs: None,
        lambda original, *args, times=2, **kwargs: None,
    ],
)
def test_an_argument_that_a_wrapper_would_look_for_in_the_wrong_place(patcher, toy, wrapper):
    with pytest.raises(PatchError, match=r"takes \(x, times\) where we expect"):
        patcher.wrap("megatron.toy.maths.double", wrapper, why="test")


def test_a_record_has_the_line_that_made_it(patcher, toy):
    patcher.replace("megatron.toy.maths.double", triple, why="test")
    assert patcher.patches[0].source == f"{__file__}:{sys._getframe().f_lineno - 1}"
