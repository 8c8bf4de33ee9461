import pytest

from tunelathe.errors import InputError
from tunelathe.recipe.load import apply_overrides, load_recipe, parse_assignments

MINIMAL = "model: owner/name\ndata: {train: rows.jsonl}\n"


@pytest.fixture
def load(tmp_path):
    def loaded(text, *assignments):
        (tmp_path / "recipe.yaml").write_text(text)
        return load_recipe(tmp_path / "recipe.yaml", parse_assignments(assignments))

    return loaded


def test_paths_start_at_the_recipe_and_hub_ids_stay(load, tmp_path):
    recipe = load(MINIMAL, "data.eval=s3://bucket/rows")
    assert recipe.model.source == "owner/name"
    assert [recipe.data.train[0].source, recipe.data.eval[0].source] == [f"{tmp_path}/rows.jsonl", "s3://bucket/rows"]
    (tmp_path / "owner" / "name").mkdir(parents=True)
    assert load(MINIMAL).model.source == f"{tmp_path}/owner/name"


def test_a_number_without_a_dot_is_a_number(load):
    assert load(MINIMAL + "train: {learning_rate: 2e-4}").train.learning_rate == 0.0002


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (MINIMAL + "trian: {}", "unknown key 'trian'. Did you mean 'train'?"),
        (MINIMAL + "train: {lora: {rnak: 4}}", "train.lora: unknown key 'rnak'. Did you mean 'rank'?"),
        (MINIMAL + "train: {epochs: yes}", "train.epochs: must be a number, not true"),
        (MINIMAL + "train: {batch_size: 0}", "train.batch_size: should be greater than or equal to 1, not 0"),
        (MINIMAL + "train: {learning_rate: .nan}", "train.learning_rate: should be a finite number"),
        (MINIMAL + "train: 3", "train: must be a mapping"),
        (MINIMAL + "name: ../up", "name: '../up' must start with a letter or digit"),
        (MINIMAL + "engines: [{backend: onnx}, {backend: onnx}]", "two are called 'onnx-int8'"),
        (MINIMAL + "engines: [{backend: onnx, name: model}]", "'model' is the name of a step"),
        (MINIMAL + "model: other", "line 3 is not valid YAML: 'model' appears twice"),
        ("model: a/b", "data is required"),
        ("model: [", "is not valid YAML"),
        ("", "must hold a YAML mapping"),
    ],
)
def test_a_mistake_is_named(load, text, message):
    with pytest.raises(InputError) as caught:
        load(text)
    assert message in str(caught.value)


def test_every_mistake_is_reported_at_once(load):
    with pytest.raises(InputError, match=r"(?s)train\.epochs.*benchmark\.concurrency"):
        load(MINIMAL + "train: {epochs: -1}\nbenchmark: {concurrency: [0]}")


def test_a_question_needs_no_quotes(load):
    assert (
        load(MINIMAL + "benchmark: {judge: {rubric: Is it polite?, endpoint: big}}").benchmark.judge.endpoint == "big"
    )


def test_set_reaches_into_shorthands_and_lists(load):
    recipe = load(
        MINIMAL + "engines: [{backend: onnx}]",
        "model.revision=v2",
        "data.train.system=Be brief.",
        "engines[0].name=small",
        "benchmark.concurrency=[2, 4]",
    )
    assert (recipe.model.source, recipe.model.revision) == ("owner/name", "v2")
    assert recipe.data.train[0].system == "Be brief."
    assert (recipe.engines[0].title, recipe.benchmark.concurrency) == ("small", [2, 4])


@pytest.mark.parametrize("assignment", ["train.epochs", "data.train.3.system=x", "train.epocs=2"])
def test_a_bad_assignment_is_refused(load, assignment):
    with pytest.raises(InputError):
        load(MINIMAL, assignment)


def test_overrides_merge_at_every_depth_and_leave_the_original():
    values = {"model": "m", "train": {"epochs": 1, "lora": {"rank": 8, "alpha": 16}}}
    merged = apply_overrides(values, {"train": {"lora": {"rank": 4}}})
    assert merged == {"model": "m", "train": {"epochs": 1, "lora": {"rank": 4, "alpha": 16}}}
    assert values["train"]["lora"]["rank"] == 8


def test_a_large_recipe_is_refused_by_its_size(load):
    with pytest.raises(InputError, match="over the limit of 1 MiB"):
        load(MINIMAL + "x: [" + "1," * 2**20)
