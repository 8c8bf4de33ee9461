import pytest

from tunelathe.errors import InputError, Problems
from tunelathe.pipeline.graph import steps_of
from tunelathe.pipeline.pins import pin
from tunelathe.recipe.base import validate
from tunelathe.recipe.load import load_recipe
from tunelathe.site.model import Site

POOLS = {
    "general": {},
    "h100s": {"labels": ["gpu", "h100", "builder"], "gpu": "H100"},
    "a10s": {"labels": ["gpu"], "gpu": "A10"},
    "quiet-a10": {"labels": ["quiet", "builder", "gpu", "a10"], "gpu": "A10"},
    "large": {"labels": ["memory"]},
}


@pytest.fixture
def pools_of(project):
    def placed(overrides=None, pools=POOLS):
        site, recipe = Site(pools=pools), load_recipe(project.recipe, overrides)
        pins = pin(recipe, site, None, site.access(), [], problems := Problems())
        problems.raise_any()
        return {step.name: step.place.pool for step in steps_of(recipe, pins) if step.place.pool}

    return placed


def test_training_goes_to_the_plainest_gpu_pool(pools_of):
    assert pools_of() == dict.fromkeys(
        ["adapter", "base:replies", "base:likelihood", "tuned:replies", "tuned:likelihood"], "a10s"
    )


def test_without_a_gpu_pool_everything_stays_in_the_parent(pools_of):
    assert pools_of(pools={"general": {}}) == {}
    assert pools_of({"train.labels": ["h100"]}, pools={}) == {}


def test_each_stage_may_ask_for_labels(pools_of):
    engines = [{"backend": "onnx", "labels": ["builder"]}]
    placed = pools_of({"train.labels": [], "convert.labels": "memory", "engines": engines})
    assert placed == {"model": "large"} | {
        f"onnx-int8{part}": "h100s" for part in ("", ":replies", ":fidelity", ":speed")
    }


def test_an_engine_is_measured_on_the_kind_of_gpu_that_built_it(pools_of):
    quiet = {"benchmark.labels": ["quiet"]}
    assert pools_of(quiet | {"engines": [{"backend": "onnx", "labels": ["gpu"]}]})["onnx-int8:speed"] == "quiet-a10"
    with pytest.raises(InputError, match="and the H100 that builds it"):
        pools_of(quiet | {"engines": [{"backend": "onnx", "labels": ["builder"]}]})


def test_labels_that_no_pool_has_list_the_pools(pools_of):
    with pytest.raises(InputError, match=r"labels b200, gpu.*general \(no labels\); h100s \(gpu, h100, builder\)"):
        pools_of({"train.labels": ["gpu", "b200"]})


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"pools": {"a": {"lables": []}}}, "Did you mean 'labels'"),
        ({"deployments": {"n": {"recipe": "r", "timezone": "Berlin"}}}, "no time zone 'Berlin'"),
        ({"deployments": {"n": "r"}, "pools": {"a": {"labels": ["gpu"]}}}, "one pool must have no labels"),
    ],
)
def test_a_mistake_in_the_site_is_named(values, message):
    with pytest.raises(InputError, match=message):
        validate(Site, values, "site.yaml")
