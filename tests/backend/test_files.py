"""Replacing files and served folders."""

import stat
from pathlib import Path

import pytest

from keras_nntrf.backend.files import replacing


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


def write_model(folder, text):
    (folder / "variables").mkdir()
    for name in ("saved_model.pb", "variables/data", "zebra"):
        (folder / name).write_text(text)


def export(path, text):
    with replacing(path, is_folder=True) as new:
        write_model(new, text)


def test_a_file_keeps_its_permissions_and_is_private_meanwhile(tmp_path):
    (path := tmp_path / "m.keras").write_text("old")
    path.chmod(0o640)
    with replacing(path) as new:
        new.write_text("new")
        assert mode_of(new.parents[1]) == 0o700
    assert (path.read_text(), mode_of(path)) == ("new", 0o640)


def test_so_does_all_in_a_folder(tmp_path):
    export(path := tmp_path / "served", "old")
    modes = {path: 0o750, path / "variables": 0o700, path / "variables/data": 0o600}
    for entry, mode in modes.items():
        entry.chmod(mode)
    export(path, "new")
    assert {entry: mode_of(entry) for entry in modes} == modes
    assert (path / "variables/data").read_text() == "new"


@pytest.mark.parametrize("exists", [False, True])
def test_a_kill_leaves_nothing_inside_and_the_next_export_clears_up(exists, tmp_path):
    path = tmp_path / "served"
    if exists:
        export(path, "old")
    before = sorted(path.rglob("*"))
    with replacing(path, is_folder=True) as new:
        write_model(new, "new")
        assert (path.exists(), sorted(path.rglob("*"))) == (exists, before)  # as a kill finds it
        scratch = new.parent
    (scratch / "new").mkdir(parents=True)
    (scratch / "new/left").touch()
    export(path, "newer")
    assert list(tmp_path.iterdir()) == [path] and not (path / "left").exists()


def test_the_main_file_is_there_only_while_all_others_match_it(tmp_path, monkeypatch):
    export(path := tmp_path / "served", "old")
    rename, seen = Path.rename, []

    def watched(self, target):
        rename(self, target)
        if (path / "saved_model.pb").exists():
            seen.append([file.read_text() for file in path.rglob("*") if file.is_file()])

    monkeypatch.setattr(Path, "rename", watched)
    export(path, "new")
    assert seen == [["new"] * 3]
