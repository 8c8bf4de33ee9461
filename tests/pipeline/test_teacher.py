"""A teacher answers prompts once each, and its answers are told apart from true ones."""

import json
import signal
import subprocess
import sys
import threading
from collections import Counter
from types import SimpleNamespace

import pytest
import yaml

import tunelathe
from tests.support.cluster import eventually
from tests.support.endpoint import endpoint, question
from tests.support.projects import KINDS, command, document, rows, steps, write_jsonl
from tunelathe.data.replies import ParsedReply
from tunelathe.errors import InputError
from tunelathe.inference.chat import LocalChatModel
from tunelathe.inference.chat_model import ChatAnswer
from tunelathe.inference.teacher import TeacherChatModel
from tunelathe.work.kinds import Teaching

AT_ONCE = 4
LONG = "Say whether it is a fruit or an animal."


def prompts(numbers):
    return [{"prompt": row["prompt"]} for row in rows(numbers)]


def knows(body):
    return KINDS[question(body).split()[-1]].title() + "."


def teach(project, served=None, **teacher):
    """Make the project's training source one with a teacher, and return the site file."""
    recipe = yaml.safe_load(project.recipe.read_text())
    teacher |= {"system": LONG} | ({"endpoint": "big"} if served else {})
    recipe["data"] |= {"train": {"source": "prompts.jsonl", "teacher": teacher}, "system": "Sort it."}
    project.recipe.write_text(yaml.safe_dump(recipe | {"benchmark": {"score_base": False}}))
    endpoints = {"big": {"url": served.url, "model": "large", "concurrency": AT_ONCE}} if served else {}
    (site := project.folder / "site.yaml").write_text(yaml.safe_dump({"endpoints": endpoints}))
    return site


def exported(folder, name="rows.jsonl"):
    if not folder.exists():
        assert command("export", "latest", "train-1:labels", folder).returncode == 0
    return [json.loads(line) for line in (folder / name).read_text().splitlines()]


def test_the_student_learns_under_its_own_prompt_and_the_teacher_is_scored_beside_it(project, local_runner, tmp_path):
    odd = {"odd": "Perhaps a stone", "empty": " ", "refused": (400, {}, "too long")}
    own = {"prompt": "Is the fig", "response": "fruit"}
    write_jsonl(project.folder / "prompts.jsonl", [*prompts(range(10, 26)) * 2, own, *({"prompt": p} for p in odd)])
    control = {"Reply with an empty JSON object.": "{}"}  # which shows that the refusal is the row's
    with endpoint(lambda body: (odd | control).get(question(body)) or knows(body)) as served:
        site = teach(project, served, answers=["fruit", "animal"])
        assert document("plan", project.recipe, "--site", site)["ok"] and not served.bodies
        result = project.run({"train.epochs": 4}, site=site)

    assert {body["messages"][0]["content"] for body in served.bodies} == {LONG, *control}
    assert len(served.bodies) == 80 + 3 + 10 + 2  # the control request, and the refused row again
    assert steps(result)["train-1:labels"]["metrics"]["left_out"] == {"not_allowed": 1, "empty": 1, "refused": 1}
    assert result["model_labelled"] == {"train_rows": 160, "eval_rows": 0}
    assert steps(result)["tokens"]["metrics"]["train_rows"] == 161
    assert result["defaults"]["system"] == "Sort it."
    assert result["teacher"]["quality"]["exact_match"] == 1 and result["tuned"]["quality"]["exact_match"] >= 0.8
    turns = [("system", "Sort it."), ("user", "10 Is the apple"), ("assistant", "fruit")]
    first = {"messages": [{"role": role, "content": text} for role, text in turns], "labelled_by": "model"}
    assert exported(tmp_path / "labels")[0] == first
    assert len(exported(tmp_path / "labels", "left_out.jsonl")) == 3
    command("export", "latest", "model", tmp_path / "model")
    assert "160 training and 0 held-out rows are model-labelled, by large" in (tmp_path / "model/README.md").read_text()


def test_evaluate_asks_a_runs_teacher_as_it_taught(project, local_runner):
    write_jsonl(project.folder / "prompts.jsonl", prompts([10]))
    fresh = write_jsonl(project.folder / "fresh.jsonl", rows([77]))
    with endpoint(knows) as served:
        site = teach(project, served, answers=["fruit", "animal"])
        project.run({"train.epochs": 1}, site=site, until="convert")
        results = [tunelathe.evaluate(["latest", "endpoint:big"], data, site=site)["results"] for data in (None, fresh)]

    assert [teacher["quality"] for _, teacher in results] == [{"exact_match": 1}] * 2
    assert {body["messages"][0]["content"] for body in served.bodies} == {LONG}


def test_the_student_learns_neither_a_fence_nor_reasoning(project, local_runner, tmp_path):
    write_jsonl(project.folder / "prompts.jsonl", prompts([10]))
    with endpoint(lambda body: 'Let me see.\n</think>\n\n```json\n{"kind": "stone"}\n```') as served:
        project.run(site=teach(project, served), until="tokenize")
    assert {row["messages"][-1]["content"] for row in exported(tmp_path / "labels")} == {'{"kind": "stone"}'}


@pytest.mark.parametrize(
    ("reply", "bare"),
    [
        ('Here you go: ```json {"a": 1} ``` Hope it helps', '{"a": 1}'),
        ("Sure.\n\n```\n[1, 2]\n```\n", "[1, 2]"),
        ('```json\n{"code": "```py x```"}\n```', '{"code": "```py x```"}'),
        ('{"a": "```json [1] ```"}', None),
        ("Use this:\n```python\n[1, 2]\n```", None),
        ("```\n{ return x; }\n```", None),
        ("Either\n```json\n[1]\n```\nor\n```json\n[2]\n```", None),
        ("The file names the package, and npm reads it. " * 5 + '\n```json\n{"name": "a"}\n```', None),
    ],
)
def test_json_is_taught_without_its_fence_and_code_is_left_alone(reply, bare):
    model = SimpleNamespace(parser=None, defaults=None, answer=lambda *_: [ChatAnswer(ParsedReply(reply), True)])
    teacher = TeacherChatModel(model, Teaching(system=None, answers=[], weights=None), {})
    assert teacher.answer([], 512, print)[0].reply == (bare or reply)


def test_a_teacher_that_loses_many_rows_stops_the_run_and_says_why(project, local_runner):
    write_jsonl(project.folder / "prompts.jsonl", prompts([10, 11]))
    with endpoint(knows) as served:
        site = teach(project, served, answers=["fruit"])
        with pytest.raises(InputError, match=r"10 answers, 4 were not among teacher.answers. At most 20%"):
            project.run(site=site, until="tokenize")
        result = project.run({"data.train.teacher.max_left_out": 0.5}, site=site, until="tokenize")
    assert (result["model_labelled"]["train_rows"], len(served.bodies)) == (6, 10)


def test_a_score_against_the_teacher_is_called_agreement(project, local_runner, tmp_path):
    write_jsonl(project.folder / "prompts.jsonl", prompts(range(10, 18)))
    with endpoint(knows) as served:
        site = teach(project, served, answers=["fruit", "animal"])
        result = project.run({"data.eval": None, "data.holdout": 0.3, "train.epochs": 1, "gate": {}}, site=site)

    assert len(served.bodies) == sum(result["model_labelled"].values()) == 40
    assert result["teacher"]["quality"] is None
    assert "agreement" in result["gate"]["rules"][-1]["text"]
    command("report", "latest", "--output", tmp_path / "report.html")
    assert "agreement by exact match" in (page := (tmp_path / "report.html").read_text())
    assert "model-labelled" in page


def test_held_out_rows_that_the_teacher_lost_stand_beside_the_score(project, local_runner):
    write_jsonl(project.folder / "prompts.jsonl", prompts([10, 11]))
    write_jsonl(project.folder / "asked.jsonl", prompts([31, 42]))
    with endpoint(lambda body: " " if "plum" in question(body) else knows(body)) as served:
        site = teach(project, served)
        held_out = {"source": "asked.jsonl", "teacher": {"endpoint": "big"}}
        result = project.run({"data.eval": held_out, "train.epochs": 1, "gate": {}}, site=site)

    assert result["model_labelled"] == {"train_rows": 8, "eval_rows": 8, "eval_rows_lost": 2}
    assert "They leave out 2 rows to which it gave no usable answer" in result["gate"]["rules"][-1]["text"]
    assert "2 of 10" in command("show", "latest").stdout


def test_killed_twice_only_requests_under_way_are_asked_again_and_ten_more_ask_ten(project, prefect):
    write_jsonl(project.folder / "prompts.jsonl", prompts(range(10, 22)))
    answered, under_way, faulted, lock = Counter(), [], set(), threading.Lock()
    room, killed = threading.Semaphore(0), threading.Event()

    def reply(body):
        with lock:
            if (asked := question(body))[1] in "37" and asked not in faulted:
                faulted.add(asked)
                return (429, {"Retry-After": "0.05"}, "slow down") if asked[1] == "3" else (500, {}, "broken")
            answered[asked] += 1
        if not room.acquire(blocking=False):
            under_way.append(asked)
            killed.wait(60)
        return knows(body)

    with endpoint(reply) as served:
        site = teach(project, served)
        arguments = ["-m", "tunelathe", "run", project.recipe, "--site", site, "--until", "tokenize"]
        for kills in (1, 2):
            room.release(20)
            killed.clear()
            with subprocess.Popen([sys.executable, *arguments], stderr=subprocess.DEVNULL) as process:
                eventually(lambda: len(under_way) == kills * AT_ONCE, seconds=120)  # noqa: B023
                process.send_signal(signal.SIGKILL)
            killed.set()
        room.release(1000)
        assert project.run(site=site, until="tokenize")["model_labelled"]["train_rows"] == 60
        assert len(faulted) == 10
        assert answered == Counter(row["prompt"] for row in prompts(range(10, 22))) + Counter(under_way)

        before = len(served.bodies)
        write_jsonl(project.folder / "prompts.jsonl", prompts([30, *range(10, 22), 31]))
        assert project.run(site=site, until="tokenize")["model_labelled"]["train_rows"] == 70
        assert len(served.bodies) == before + 10


def test_a_registry_version_teaches_and_answers_each_prompt_once(project, local_runner, monkeypatch, tmp_path):
    project.run({"gate": {}, "data.system": LONG, "benchmark.score_base": False})
    teach(project, model="kinds@production", max_new_tokens=8)
    asked, answer = [], LocalChatModel.answer
    monkeypatch.setattr(
        LocalChatModel, "answer", lambda chat, some, *rest: asked.extend(some) or answer(chat, some, *rest)
    )

    for numbers in ([11, 12], [13, 11, 12]):
        write_jsonl(project.folder / "prompts.jsonl", prompts(numbers))
        project.run({"data.train.teacher.system": None}, until="tokenize")

    assert len(asked) == 15 and {each.messages[0]["content"] for each in asked} == {LONG}
    assert [row["messages"][-1]["content"] for row in exported(tmp_path / "labels")] == [*KINDS.values()] * 3
    with pytest.raises(InputError, match=r"15 were cut off at teacher.max_new_tokens. At most 20% may be left out"):
        project.run({"data.train.teacher.max_new_tokens": 1}, until="tokenize")


def test_a_request_logs_prompts_are_taught_and_its_corrections_kept(project, local_runner):
    def logged(thing, **more):
        request = {"messages": [{"role": "user", "content": f"Is the {thing}"}]}
        return {"id": thing, "time": "2026-01-01T00:00:00", "request": request} | more

    start = project.folder / "log" / "20260101-000000-0123abcd"
    write_jsonl(start.with_suffix(".requests.jsonl"), [logged(thing) for thing in KINDS])
    feedback = [logged("pear", answer={"role": "assistant", "content": "fruit"}), logged("plum", answer=None)]
    write_jsonl(start.with_suffix(".feedback.jsonl"), feedback)
    with endpoint(knows) as served:
        result = project.run({"data.train.source": "log"}, site=teach(project, served), until="tokenize")

    assert sorted(question(body).split()[-1] for body in served.bodies) == ["apple", "horse", "plum", "tiger"]
    assert steps(result)["tokens"]["metrics"]["train_rows"] == 5


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"data.train.teacher.endpoint": "big"}, "either `endpoint` or `model`"),
        ({"data.train.teacher": {"model": None, "endpoint": "big"}}, "no endpoint called 'big'"),
        ({"data.train.teacher.model": "./absent"}, "absent"),
        ({"train.objective": "dpo"}, "answers for sft"),
    ],
)
def test_a_bad_teacher_is_refused_before_any_work(project, tiny_model, overrides, message):
    write_jsonl(project.folder / "prompts.jsonl", prompts([10]))
    teach(project, model=str(tiny_model))
    with pytest.raises(InputError, match=message):
        project.run(overrides)
