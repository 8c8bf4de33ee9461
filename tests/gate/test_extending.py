"""The rule and the kind that docs/architecture.md adds work, with no other change."""

import pytest

from tests.support.needs import ROOT
from tests.support.projects import Project, command
from tests.test_docs import blocks
from tunelathe import InputError, model_kinds
from tunelathe.gate import rules
from tunelathe.model_kinds import generator

RULE, KIND = blocks(ROOT / "docs" / "architecture.md", "python")


def defined(name, source, module):
    names = dict(vars(module))
    exec(source, names)
    return names[name]


def test_a_rule_needs_only_its_function_and_its_place_in_the_list(tmp_path, tiny_model, local_runner, monkeypatch):
    rule = defined("is_small", RULE.replace("<= 2e9", "<= 2e3"), rules)
    monkeypatch.setattr("tunelathe.gate.decision.CANDIDATE_RULES", [*rules.CANDIDATE_RULES, rule])
    settings = {"engines": [{"backend": "onnx"}], "benchmark": {"concurrency": []}, "train": {"max_steps": 1}}
    project = Project(tmp_path, tiny_model, gate={}, **settings)

    done = command("run", project.recipe)

    assert done.returncode == 3
    assert "✗ It takes 0.0 of the 2 GB allowed." in done.stdout


def test_a_kind_needs_only_its_class_and_its_place_in_the_list(project, monkeypatch):
    kind = defined("Pretrained", KIND, generator)
    monkeypatch.setattr(model_kinds, "KINDS", (kind(), *model_kinds.KINDS))

    with pytest.raises(InputError, match="tune this model on answers first"):
        project.run({"train.objective": "pt", "engines": [{"backend": "onnx"}]})
