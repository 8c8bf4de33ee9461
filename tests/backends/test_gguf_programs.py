"""What llama.cpp's programs are started with, and what they must not pick up from the machine."""

import pytest

from tests.support import needs
from tests.support.engines import Workbench, cases_for, save_merged
from tunelathe.backends.gguf import BACKEND, instructions, programs
from tunelathe.backends.gguf.session import LlamaSession
from tunelathe.errors import InputError
from tunelathe.inference.session import Capacity
from tunelathe.recipe.engines import Gguf
from tunelathe.site.machine import Machine, Tools

# Recent builds read both files of settings. Here each holds options of the command line.
READS_SETTINGS = """#!/bin/sh
exec {program} $(cat {system} "${{XDG_CONFIG_HOME:-$HOME/.config}}/llama.cpp/config.ini" 2>/dev/null) "$@"
"""


@pytest.fixture
def bench(tmp_path, monkeypatch):
    system = tmp_path / "system.ini"
    monkeypatch.setattr(programs, "_SYSTEM_SETTINGS", system)
    (tmp_path / "tools").mkdir()
    for name in ("llama-server", "llama-imatrix", "llama-quantize"):
        (tmp_path / "tools" / name).write_text(READS_SETTINGS.format(program=needs.program(name), system=system))
        (tmp_path / "tools" / name).chmod(0o755)
    machine = Machine(tools=Tools(llama_cpp=str(tmp_path / "tools")))
    return lambda quantization: Workbench(
        Gguf(quantization=quantization), save_merged(tmp_path / "model"), tmp_path, machine
    )


def replies(bench):
    with bench.session(Capacity()) as session:
        return [session._reply(case.prompt_ids, 16, None) for case in cases_for(bench.model)]


def test_no_program_reads_the_users_settings(bench, tmp_path, monkeypatch):
    (tmp_path / "config" / "llama.cpp").mkdir(parents=True)
    (tmp_path / "config" / "llama.cpp" / "config.ini").write_text("--no-such-option")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    engine = bench("q6_k")

    engine.build()

    assert replies(engine)
    assert engine.notices == []


def test_the_systems_penalties_change_no_reply_and_its_file_is_named(bench, tmp_path):
    engine = bench("f16")
    engine.build()
    plain = replies(engine)

    (tmp_path / "system.ini").write_text("--presence-penalty -50 --frequency-penalty -50 --repeat-penalty 0.1")

    assert replies(engine) == plain
    assert [str(tmp_path / "system.ini") in notice for notice in engine.notices] == [True]


def test_the_server_is_asked_for_no_more_slots_than_it_starts_with(bench):
    engine = bench("f16")
    engine.build()

    with engine.session(Capacity(256, 8)) as session:
        assert session.slots == Gguf.most_at_once
    refusal = pytest.raises(InputError, match=r"at most 256 replies at once\. Lower --slots")
    with refusal, engine.session(Capacity(257, 8, "served")):
        pass


@pytest.mark.parametrize(("stop_type", "text"), [("eos", "a<7>b"), ("limit", "a<7>b<7>")])
def test_a_control_token_is_text_unless_the_server_ends_the_reply_at_it(stop_type, text):
    said = [("a", 1), ("", 7), ("b", 2), ("", 7)]
    events = [{"stop": False, "content": piece, "tokens": [token], "tokens_predicted": 1} for piece, token in said]
    session = LlamaSession.__new__(LlamaSession)
    session._stop_ids = [9]
    session._control_text = "<{}>".format
    session._events = lambda *_: [*events, {"stop": True, "stop_type": stop_type, "tokens_predicted": 4}]
    pieces = []

    session.stream([1], 4, lambda piece, _: pieces.append(piece))

    assert "".join(pieces) == text


@pytest.mark.parametrize(("told", "is_fast"), [("SSE3 = 1 | AVX2 = 0 |", False), ("SSE3 = 1 | AVX2 = 1 |", True)])
def test_doctor_tells_a_build_that_leaves_the_processors_instructions_unused(told, is_fast, tmp_path, monkeypatch):
    (server := tmp_path / "llama-server").write_text(f"#!/bin/sh\necho 'system_info: n = 2 | CPU : {told}'\nexit 1\n")
    server.chmod(0o755)
    monkeypatch.setattr(instructions, "cpu_flags", lambda: ["sse2", "avx2"])
    speed = BACKEND.capabilities(Tools(llama_cpp=str(tmp_path)))[-1]
    assert (speed.what, speed.available, "without AVX2" in speed.detail) == ("run at full speed", is_fast, not is_fast)


def test_a_real_server_names_its_instruction_sets():
    assert instructions.instruction_sets(needs.program("llama-server"))
