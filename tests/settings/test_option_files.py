import pytest

from megatron_npu.errors import OptionError
from megatron_npu.settings.options.files import MAX_BYTES, read_options

pytestmark = pytest.mark.host


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("model.json", '{\r\n\t"name": "modèle",\r\n\t"patch": {"optimization_level": 1}\r\n}'),
        ("model.yaml", "name: modèle\r\npatch:\r\n  optimization_level: 1  # fused\r\n"),
    ],
)
def test_files_as_editors_save_them(tmp_path, name, text, encoding):
    (tmp_path / name).write_bytes(text.encode(encoding))
    assert read_options(tmp_path / name) == {"optimization_level": 1}


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("cut.json", '{"patch": {', "line 1"),
        ("empty.yaml", "", 'no "patch" object'),
        (
            "code.yaml",
            "patch: !!python/object/apply:os.getcwd []",
            "could not determine a constructor",
        ),
        ("deep.json", "[" * 100_000, "nested too deeply"),
        ("large.json", " " * (MAX_BYTES + 1), "larger than 1 MiB"),
    ],
    ids=lambda value: value[:10],
)
def test_bad_files(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(OptionError, match=message):
        read_options(tmp_path / name)


def test_an_option_outside_the_patch_object_applies_and_is_told(tmp_path, notices):
    (path := tmp_path / "a.yaml").write_text("patch:\n  geglu: true\npost_norm: true\npach: 1\n")
    assert read_options(path) == {"geglu": True, "post_norm": True}
    stray, unknown = notices()
    assert 'post_norm outside its "patch" object' in stray
    assert "pach" in unknown
