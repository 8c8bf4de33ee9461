from tunelathe.permissions import private_folder
from tunelathe.store.store import Record, open_store
from tunelathe.working_folders import staged_in


def test_what_a_killed_command_left_is_removed_and_what_is_in_use_is_not(tmp_path):
    left = [tmp_path / f".{digit * 32}.partial" for digit in "ab"]
    left[0].write_text("Half a table")
    (left[1] / "output").mkdir(parents=True)
    (own := tmp_path / ".notes.partial").write_text("The user's")

    with staged_in(tmp_path) as first:
        first.write_text("Under way")
        with staged_in(tmp_path):
            assert first.exists()

    assert list(tmp_path.iterdir()) == [own]


def test_a_store_that_a_group_shares_stays_shared(tmp_path):
    (shared := tmp_path / "shared").mkdir()
    shared.chmod(0o2750)
    open_store(shared).write("runs/1.json", Record())
    assert [path.stat().st_mode & 0o47 for path in (shared, *shared.rglob("*"))] == [0o40] * 3

    (empty := tmp_path / "empty").mkdir(mode=0o755)
    assert private_folder(empty).stat().st_mode & 0o777 == 0o700
