"""The rules of the layout: mirrors only mirror, and compat.py owns the releases' differences."""

import ast
import collections
import itertools
from pathlib import Path

import pytest

import megatron_npu
from megatron_npu.releases import NEWEST, OLDEST, Releases
from tests.support import ADAPTATION

pytestmark = pytest.mark.host

PACKAGE = Path(megatron_npu.__file__).parent
MEGATRON = ADAPTATION.megatron_path.parent
MIRRORS = ("core", "legacy", "training")

# A mirror has the path that the newest release gives its module. These modules are gone from that,
# so they are checked on the releases that have them.
ONLY_IN_OLDER_RELEASES = {
    "core/dist_checkpointing/strategies/async_utils.py": Releases(before="0.20"),
    "core/dist_checkpointing/strategies/filesystem_async.py": Releases(before="0.20"),
    "core/transformer/moe/grouped_gemm_util.py": Releases(before="0.17"),
    "core/transformer/moe/legacy_a2a_token_dispatcher.py": Releases(before="0.13"),
}
# No wheel has megatron.legacy, so it is checked on a checkout of one of these.
HAS_LEGACY = Releases(before="0.18")


def sources(*, outside=()):
    """Our modules, as paths within the package, less those in the named files and folders."""
    # core/ and legacy/ are links, which a search of the whole package would not follow.
    folders = [PACKAGE, *(PACKAGE / mirror for mirror in MIRRORS)]
    paths = {path.relative_to(PACKAGE) for folder in folders for path in folder.rglob("*.py")}
    return sorted(path for path in paths if not any(map(path.is_relative_to, outside)))


def offences(is_offence, *, outside):
    """The lines of our source that hold a syntax node of the given kind."""
    return [
        f"{path}:{node.lineno}: {ast.unparse(node)[:80]}"
        for path in sources(outside=outside)
        for node in ast.walk(ast.parse((PACKAGE / path).read_text()))
        if is_offence(node)
    ]


def releases_that_have(path):
    if path.parts[0] == "legacy":
        return HAS_LEGACY
    return ONLY_IN_OLDER_RELEASES.get(path.as_posix(), Releases(since=NEWEST))


def has_counterpart(path):
    """A module and a package of one name count as the same, and a package may split a module."""
    module = path.parent if path.name == "__init__.py" else path.with_suffix("")
    if (MEGATRON / module).is_dir():
        return True
    return any((MEGATRON / f"{name}.py").is_file() for name in (module, module.parent))


@pytest.mark.oldest
@pytest.mark.parametrize("mirror", MIRRORS)
def test_each_mirror_has_a_counterpart_in_megatron(mirror):
    strays = [
        str(path)
        for path in sources()
        if path.parts[0] == mirror
        and (MEGATRON / mirror).is_dir()
        and ADAPTATION.megatron_version in releases_that_have(path)
        and not has_counterpart(path)
    ]
    assert not strays, "move these to features/ or layers/, or give them Megatron's path"


def test_the_list_of_older_mirrors_names_only_modules_that_we_have():
    assert set(ONLY_IN_OLDER_RELEASES) <= {path.as_posix() for path in sources()}


@pytest.mark.parametrize("mirror", MIRRORS)
def test_no_release_has_a_target_patched_twice(mirror):
    first, last = (int(version.split(".")[1]) for version in (OLDEST, NEWEST))
    versions = [f"0.{minor}" for minor in range(first, last + 1)]
    counts = collections.Counter(
        (patch.target, version)
        for patch, version in itertools.product(ADAPTATION.patches, versions)
        if patch.target.split(".")[1] == mirror and version in patch.releases
    )
    twice = sorted({target for (target, _), count in counts.items() if count > 1})
    assert not twice, "patch each once, with a wrapper that calls the features in order"


def calls_a_patcher(node):
    return isinstance(node, ast.Call) and ast.unparse(node.func).startswith("patcher.")


def test_only_the_mirrors_patch():
    # The adaptor owns the patcher, and the import gate must be in place before any mirror loads.
    allowed = (*MIRRORS, "patching", "adaptor.py", "stubs/imports.py")
    assert not offences(calls_a_patcher, outside=allowed), "patch in the mirror of the target"


def asks_for_the_release(node):
    """Whether a node reads Megatron's version, tests a version, or looks for a parameter."""
    if isinstance(node, ast.ImportFrom):
        names = {alias.name for alias in node.names}
        is_version = node.module == "megatron.core.package_info" or "package_info" in names
        return is_version or bool(names & {"taken_by", "_taken_by"})
    if isinstance(node, ast.Compare):
        sides = [ast.unparse(side) for side in (node.left, *node.comparators)]
        is_a_range = any(side.startswith(("Releases(", "Trait(")) for side in sides)
        names = [side.removesuffix("()").rpartition(".")[2] for side in sides]
        return is_a_range or bool({"release", "megatron_version"} & set(names))
    if isinstance(node, ast.Attribute):
        is_a_probe = node.attr == "parameters" and "signature" in ast.unparse(node.value)
        return is_a_probe or node.attr in ("taken_by", "_taken_by", "getfullargspec", "co_varnames")
    return False


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("from megatron.core.package_info import __version__", True),
        ("version in Releases(since='0.15')", True),
        ("patcher.release in MOVED", True),
        ("compat.release() >= '0.15'", True),
        ("compat._taken_by(function, group=group)", True),
        ("'group' in inspect.signature(function).parameters", True),
        ("patcher.wrap(target, wrapper, releases=Releases(since='0.15'))", False),
        ("x if compat.HAS_ALLTOALL_SEQ else model.parameters()", False),
    ],
)
def test_a_question_about_the_release_is_recognised(source, expected):
    assert any(map(asks_for_the_release, ast.walk(ast.parse(source)))) == expected


def test_only_compat_tells_releases_apart():
    # The emulator knows nothing of Megatron. It reads the signatures of its own kernels.
    allowed = ("compat.py", "releases.py", "patching", "emulator")
    assert not offences(asks_for_the_release, outside=allowed), "give it a name in compat.py"
