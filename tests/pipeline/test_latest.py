"""`latest` is a run of the one recipe that can be meant."""

import pytest

from tunelathe.errors import InputError
from tunelathe.pipeline.records import RunRecord, find_run, run_file
from tunelathe.store.store import open_store


@pytest.fixture
def latest(tmp_path, monkeypatch):
    """Stores runs of the given recipes in order, in a folder that holds `recipes`. A `*` marks one started there."""
    monkeypatch.chdir(tmp_path)

    def find(runs, recipes=(), reference="latest"):
        store = open_store()
        for number, name in enumerate(runs.split()):
            where = str(tmp_path) if "*" in name else "/elsewhere"
            record = RunRecord(run=f"{number:02}", name=name.strip("*"), status="completed", started_in=where)
            store.write(run_file(record.run), record)
        (tmp_path / "site.yaml").write_text("pools: {}")
        for name in recipes:
            (tmp_path / f"{name}.yaml").write_text(f"{{name: {name}, model: m, data: {{train: t}}}}")
        return int(find_run(store, reference).run)

    return find


@pytest.mark.parametrize(
    ("runs", "recipes", "reference", "expected"),
    [
        ("a a", [], "latest", 1),
        ("a* a* b*", ["a"], "latest", 1),
        ("a " + "b " * 20, ["a", "c"], "latest", 0),
        ("a* b", [], "latest", 0),
        ("b* c", ["a"], "latest", 0),
        ("a b a", ["a"], "latest:b", 1),
    ],
)
def test_it_is_the_folders_recipe_or_the_one_run_from_there_or_the_only_one(latest, runs, recipes, reference, expected):
    assert latest(runs, recipes, reference) == expected


@pytest.mark.parametrize(("runs", "recipes"), [("a b", []), ("a* b*", []), ("a b", ["a", "b"])])
def test_several_that_could_be_meant_are_listed(latest, runs, recipes):
    with pytest.raises(InputError, match="in its place: latest:a, latest:b"):
        latest(runs, recipes)


def test_another_folders_run_never_stands_in_for_this_recipes(latest):
    with pytest.raises(InputError, match="no run of this folder's recipe"):
        latest("b", ["a"])
