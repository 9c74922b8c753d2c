"""A database outside the project, opened from a folder that has some of the same files."""

import pytest
from support import column, write

NAMES = ["CONTRIBUTING.md", "STYLE.md", "AGENTS.md", "CLAUDE.md"]


@pytest.mark.parametrize(
    ("files", "shared", "has_moved"),
    [(2, 1, False), (3, 1, False), (4, 2, False), (3, 2, True), (4, 3, True)],
)
def test_a_folder_is_the_same_project_only_with_most_of_its_files(
    files, shared, has_moved, open_db, tmp_path, monkeypatch
):
    def remembered_in(folder, names):
        for name in names:
            write(tmp_path / folder / name, f"The rules of {name}")
        monkeypatch.chdir(tmp_path / folder)
        with open_db(path=tmp_path / "shared.db") as db:
            db.run("Anything")
            return set(column(db, "SELECT key FROM memories WHERE tier = 'project'"))

    first, second = set(NAMES[:files]), set(NAMES[:shared])
    assert remembered_in("first", first) == first
    # What a moved project lacks was deleted. What another project lacks is not its concern.
    assert remembered_in("second", second) == (second if has_moved else first)
