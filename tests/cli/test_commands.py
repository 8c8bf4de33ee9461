import json
import os
import pty
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib import resources

import psutil
import pytest
import yaml

from tests.support.projects import cli, command, holds_no_work, ran
from tests.support.status_server import status_server
from tunelathe.cli.result import print_result
from tunelathe.pipeline.records import StepRecord
from tunelathe.pipeline.result import RunResult
from tunelathe.process import free_port
from tunelathe.recipe.load import load_recipe
from tunelathe.report.table import result_rows
from tunelathe.work.step import MERGE


def test_help_loads_neither_torch_nor_prefect():
    done = cli("run", "--help", env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    modules = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in modules
    assert not modules & {"torch", "prefect", "transformers"}


def test_init_writes_a_recipe_and_overwrites_nothing(tmp_path):
    assert cli("init", tmp_path / "new").returncode == 0
    assert load_recipe(tmp_path / "new").name == "ticket-router"
    (tmp_path / "new" / "train.jsonl").write_text("mine")

    again = cli("init", tmp_path / "new")

    assert (again.returncode, (tmp_path / "new" / "train.jsonl").read_text()) == (2, "mine")


def test_the_starters_held_out_rows_repeat_no_phrasing():
    phrases = yaml.safe_load((resources.files("tunelathe.starter") / "tickets.yaml").read_text())
    train, held_out = ({text for q in phrases["queues"].values() for text in q[s]} for s in ("train", "held_out"))
    assert held_out
    assert not train & held_out


def test_the_starter_repeats_no_row(tmp_path):
    assert command("init", tmp_path).returncode == 0
    for name, count in (("train", 360), ("held_out", 72)):
        assert len(set((tmp_path / f"{name}.jsonl").read_text().splitlines())) == count


def result_with(**fields):
    plain = {"name": "n", "run": "r", "status": "completed", "started": "", "store": "s", "steps": []}
    return RunResult(**plain | {"base": {}, "tuned": {}} | fields)


@pytest.mark.parametrize(("judged", "offered"), [("gguf-q8_0", "gguf-q8_0"), (None, "onnx-int8")])
def test_the_engine_offered_for_export_is_the_one_that_the_gate_judged(judged, offered, capsys):
    passed = {"passed": True, "promoted": False, "reasons": [], "rules": [], "alias": None, "version": None}
    gate = judged and passed | {"engine": judged, "metric": "exact_match"}
    merged = StepRecord(name="model", stage="convert", key="k", status="ran", seconds=1, **vars(MERGE))
    print_result(result_with(gate=gate, steps=[merged], engines=[{"name": "onnx-int8"}, {"name": "gguf-q8_0"}]))
    assert f"tunelathe export r {offered} DIR" in capsys.readouterr().out


def test_only_an_engine_that_has_a_folder_on_this_machine_is_given_one(capsys):
    print_result(result_with(engines=[{"name": "here", "path": "/engines/here"}, {"name": "away"}]))
    assert re.findall("Engine .*", capsys.readouterr().out) == ["Engine here is in /engines/here"]


@pytest.mark.parametrize("width", [40, 80, 200])
def test_no_name_or_figure_of_the_summary_is_broken_across_lines(width, capsys, monkeypatch):
    monkeypatch.setattr("tunelathe.cli.output._WIDTH_WHEN_PIPED", width)
    quality = {"exact_match": 0.917, "chrf": 0.958, "valid_json": 1, "final_number": 0.5}
    load = {"concurrency": 8, "output_tokens_per_s": 1234, "ttft_ms": {"p50": 1289.4}, "tpot_ms": {"p50": 21.5}}
    engine = {"name": "tensorrt-llm-w4a16_awq", "quality": quality, "bytes": 2.6e8, "speed": [load | {"speedup": 12}]}
    summary = result_with(tuned={"quality": quality, "loss": 0.25}, engines=[engine])

    print_result(summary)

    table = capsys.readouterr().out.partition("Engine ")[0]
    assert [cell for row in result_rows(summary)[1:] for cell in row if cell not in table] == []
    assert max(map(len, table.splitlines())) <= width


def in_terminal(*arguments, interrupt_at=None):
    """Returns the exit code, what the terminal was sent, and the processes that the program had started."""
    ours, theirs = pty.openpty()
    command = [sys.executable, "-P", "-m", "tunelathe", *map(str, arguments)]
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    del environment["PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL"]
    process = psutil.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=theirs,
        stderr=theirs,
        env=environment,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    os.close(theirs)
    screen, children = b"", []
    with os.fdopen(ours, "rb", buffering=0) as terminal:
        try:
            while chunk := terminal.read(4096):
                screen += chunk
                if interrupt_at and interrupt_at.encode() in screen:
                    children, interrupt_at = process.children(recursive=True), None
                    process.send_signal(signal.SIGINT)
        except OSError:  # how Linux says that the other end closed
            pass
    return process.wait(), screen.decode(), children


@pytest.mark.slow
def test_a_run_on_the_embedded_server_shows_progress_and_one_table(project, tmp_path, home):
    (home / "prefect").mkdir(parents=True)
    (home / "prefect" / "prefect.db").write_text("half made")  # as a kill may have left it in release 0.1

    code, screen, _ = in_terminal("run", project.recipe, "--set", "engines=[{backend: onnx}]")

    assert code == 0, screen
    assert not list((home / "scratch").iterdir())
    assert re.search(r"step \d+/80, loss \d", screen)
    text = re.sub(r"\x1b\[[0-9;?]*[A-Za-z]", "", screen)
    assert not re.findall(r"(?i).*(?:warn|traceback|INFO|it/s|flow run).*", text.replace("\r", "\n"))
    assert len(re.findall(r"^model +exact match", text, re.MULTILINE)) == 1
    folder = re.search(r"Engine onnx-int8 is in (\S+)", text)[1]
    assert "model.onnx" in os.listdir(folder)  # noqa: PTH208

    again = cli("run", project.recipe, "--set", "engines=[{backend: onnx}]", "--json")
    assert not ran(json.loads(again.stdout))
    newest, first = json.loads(cli("runs", "--json").stdout)["runs"]
    assert (newest["run"], len(ran(first))) == (json.loads(again.stdout)["run"], 20)
    assert first["run"] in cli("runs").stdout
    assert "train.jsonl (sha256:" in cli("show", first["run"][-6:]).stdout
    assert cli("export", "latest", "model", tmp_path / "model").returncode == 0
    assert (tmp_path / "model" / "model.safetensors").exists()
    for arguments, message in [
        (["latest", "model", tmp_path / "model"], "is in the way"),
        (["latest", "onnx", tmp_path / "x"], "Did you mean 'onnx-int8'?"),
        (["nothing", "model", tmp_path / "x"], "There is no run 'nothing'"),
    ]:
        refused = cli("export", *arguments)
        assert (refused.returncode, message in refused.stderr) == (2, True)


def test_ctrl_c_records_the_run_and_leaves_no_process(project):
    code, screen, children = in_terminal("run", project.recipe, "--set", "train.epochs=9999", interrupt_at="loss")

    assert code == 130
    assert "Traceback" not in screen
    assert children
    assert not psutil.wait_procs(children, timeout=10)[1]
    assert json.loads(cli("show", "latest", "--json").stdout)["status"] == "cancelled"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--set", "train.learnig_rate=1"], "unknown key 'learnig_rate'. Did you mean 'learning_rate'?"),
        (["--set", "data.train=trian.jsonl"], "trian.jsonl does not exist. Did you mean 'train.jsonl'?"),
        (["--set", "model=nobody/[bold]"], "'nobody/[bold]' is not a folder, and is not a Hub id"),
        (["--set", "model=nobody/nothing"], "'nobody/nothing' is not a folder, and is not on the Hugging Face Hub"),
        (["--store", "s3://models/store"], "Cannot reach s3://models/store at 127.0.0.1"),
        (["--until", "finetuning"], "Did you mean 'finetune'?"),
    ],
)
def test_bad_input_gives_one_message_and_stores_no_work(project, home, arguments, message):
    with status_server(404) as hub:
        servers = {"HF_ENDPOINT": hub, "AWS_ENDPOINT_URL": f"http://127.0.0.1:{free_port()}"}
        login = {"AWS_ACCESS_KEY_ID": "a", "AWS_SECRET_ACCESS_KEY": "b"}
        done = cli("run", project.recipe, *arguments, "--json", env=os.environ | servers | login)

    assert done.returncode == 2
    (line,) = done.stderr.splitlines()
    assert message in line
    assert message in json.loads(done.stdout)["error"]
    assert holds_no_work(home)


@pytest.mark.slow
@pytest.mark.long
def test_two_first_runs_at_once_behind_a_proxy(project):
    proxy = f"http://127.0.0.1:{free_port()}"  # nothing listens there
    environment = {name: value for name, value in os.environ.items() if name.lower() != "no_proxy"}
    environment |= {"HTTP_PROXY": proxy, "ALL_PROXY": proxy}
    environment.pop("PREFECT_HOME")

    def run(seed):
        return cli("run", project.recipe, "--until", "tokenize", "--set", f"data.seed={seed}", env=environment)

    with ThreadPoolExecutor() as threads:
        done = list(threads.map(run, (1, 2)))
    assert [each.returncode for each in done] == [0, 0], [each.stderr for each in done]


def test_an_ascii_locale_gets_escapes(tmp_path):
    (tmp_path / "a.jsonl").write_text(json.dumps({"prompt": "Caf\u00e9?", "response": "2 \u20ac"}))
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    done = cli("data", tmp_path / "a.jsonl", env=os.environ | ascii_only)
    assert (done.returncode, "2 \\u20ac" in done.stdout) == (0, True), done.stderr
