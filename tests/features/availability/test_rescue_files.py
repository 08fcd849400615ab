"""Which of the survivors' files are deleted once the run has gone on."""

import pytest

from megatron_npu.checkpoints.formats import rescue

pytestmark = pytest.mark.host


@pytest.mark.parametrize(("saved", "kept"), [(None, [7, 3]), (5, [7]), (7, [])])
def test_only_what_a_regular_checkpoint_has_passed_is_deleted(tmp_path, saved, kept):
    save = tmp_path / "20240101"  # which is no iteration
    own, earlier = save / "rescue/own", save / "rescue/earlier"
    for run, iteration in ((earlier, 3), (own, 7)):
        run.mkdir(parents=True)
        rescue.write(run, iteration, 0, {})
    if saved:
        (save / f"iter_{saved:07}").mkdir()
        (save / "latest_checkpointed_iteration.txt").write_text(str(saved))
    rescue.prune(own)
    assert [each.iteration for each in rescue.rescues_of(rescue.runs_in(save))] == kept
    assert (own.is_dir(), earlier.is_dir()) == (True, 3 in kept)
