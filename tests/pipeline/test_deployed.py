import shutil

import pytest
import yaml

from tests.support.projects import Project, rows, write_jsonl
from tunelathe.errors import InputError
from tunelathe.pipeline.deployed import publish, read_deployed, requested_recipe
from tunelathe.planning.preflight import checked_pins
from tunelathe.site.model import Site
from tunelathe.store.store import open_store


@pytest.fixture
def ask(tmp_path, tiny_model, store_url):
    """Deploys a recipe, deletes its files, and pins what a caller asks for."""
    data = {"train": {"source": "train.jsonl", "system": "Be brief."}, "eval": "../project/eval.jsonl"}
    project = Project(tmp_path / "project", shutil.copytree(tiny_model, tmp_path / "project" / "base"), data=data)
    shutil.copytree(project.folder, tmp_path / "allowed")
    site = Site(deployments={"kinds": str(project.recipe)}, allow={"sources": [str(tmp_path / "allowed")]})
    store = open_store(store_url)
    digest = publish(site, store)
    assert publish(site, store) == digest
    shutil.rmtree(project.folder)

    def asked(recipe="kinds", data="", model="", overrides=None):
        requested, access = requested_recipe(read_deployed(store, digest), recipe, data, model, overrides or {})
        return requested, checked_pins(requested, site, store, access, [], "fetch")

    return asked


def test_workers_need_only_the_store_and_overrides_merge_deeply(ask, store_url, tmp_path):
    recipe, pins = ask(overrides={"train": {"lora": {"rank": 4}}})
    assert (recipe.train.lora.rank, recipe.train.epochs, recipe.train.learning_rate) == (4, 8, 1e-2)
    assert all(file.location.startswith(store_url) for file in (pins.data.files | pins.model.files).values())

    (source,) = ask(data=f"{tmp_path}/allowed/eval.jsonl")[0].data.train
    assert (source.source, source.system) == (f"{tmp_path}/allowed/eval.jsonl", "Be brief.")

    inline = {
        "name": "inline",
        "model": f"{tmp_path}/allowed/base",
        "data": {"train": f"{tmp_path}/allowed/eval.jsonl"},
    }
    assert ask(yaml.safe_dump(inline))[0].name == "inline"


def test_callers_read_only_what_the_site_allows(ask, tiny_model, store_url):
    private = str(tiny_model / "config.json")
    for parameters in [
        {"data": private},
        {"data": f"{store_url}/runs"},
        {"data": "http://127.0.0.1:1/rows.jsonl"},
        {"model": str(tiny_model)},
        {"model": "someone/model"},
        {"overrides": {"data": {"eval": [private]}}},
        {"recipe": yaml.safe_dump({"model": str(tiny_model), "data": {"train": private}})},
        {"recipe": "s3://elsewhere/recipe.yaml"},
    ]:
        with pytest.raises(InputError, match="does not let API callers read"):
            ask(**parameters)
    with pytest.raises(InputError, match="unknown key 'allow'"):
        ask(overrides={"allow": {"code": True}})
    with pytest.raises(InputError, match="Did you mean 'kinds'"):
        ask("kind")


def taught_by(model):
    return {"data": {"train": {"source": "train.jsonl", "teacher": {"model": model}}}}


@pytest.mark.parametrize(
    "recipes",
    [
        {"kinds": {"model": "kinds@production"}},
        {"kinds": {"search": {"model": ["owner/model", "kinds@latest"]}}},
        {"kinds": taught_by("kinds@production")},
        {"one": taught_by("two@production"), "two": {"model": "one@production"}},
    ],
)
def test_a_schedule_that_feeds_on_its_own_result_is_refused(tmp_path, recipes):
    scheduled = {}
    for name, settings in recipes.items():
        project = Project(tmp_path / name, settings.pop("model", "owner/model"), name=name, gate={}, **settings)
        scheduled[name] = {"recipe": str(project.recipe), "cron": "0 2 * * *"}
    with pytest.raises(InputError, match="would retrain for ever"):
        publish(Site(deployments=scheduled), open_store())


def test_runs_that_start_on_this_machine_read_the_files_as_they_then_are(project):
    site, store = Site(deployments={"kinds": str(project.recipe)}), open_store()
    deployed = read_deployed(store, publish(site, store, reads_in_place=True))

    def pinned():
        recipe, access = requested_recipe(deployed, "kinds", "", "", {})
        return checked_pins(recipe, site, store, access, [], "fetch").data

    before = pinned()
    write_jsonl(project.folder / "train.jsonl", rows([77]))
    assert (pinned().identity() != before.identity(), store.storage.walk("uploads")) == (True, {})


def test_a_schedule_on_a_copy_of_a_log_is_refused(tmp_path, tiny_model):
    project = Project(tmp_path / "project", tiny_model, data={"train": ["train.jsonl", "log"]})
    write_jsonl(project.folder / "log" / "20260101-000000-0123abcd.feedback.jsonl", [])
    site = Site(deployments={"nightly": {"recipe": str(project.recipe), "cron": "0 2 * * *"}})
    assert publish(site, open_store(), reads_in_place=True)
    with pytest.raises(InputError, match="would learn nothing new"):
        publish(site, open_store())


def test_job_settings_stay_out_of_the_store():
    store = open_store()
    digest = publish(Site(pools={"general": {"job": {"env": {"HF_TOKEN": "hush"}}}}), store)
    assert "general" in read_deployed(store, digest).site["pools"]
    assert b"hush" not in store.storage.read(f"deployed/{digest}.json")
