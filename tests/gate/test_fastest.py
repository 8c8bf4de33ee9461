"""Choosing among engines."""

from tunelathe.gate.fastest import Contender, choose_fastest
from tunelathe.pipeline.verdict import Finding

FAULT = [Finding(rule="at_least", passed=False, text="It scores too little.")]


def test_the_fastest_that_passes_wins_and_the_others_are_explained():
    others = [Contender("quick", 10, FAULT), Contender("slow", 90, []), Contender("untimed", None, [])]
    chosen, finding = choose_fastest([*others, Contender("good", 40, [])])
    assert (chosen.name, finding.passed) == ("good", True)
    assert finding.figures.lost == {
        "slow": "It takes 90.0 ms.",
        "quick": "It scores too little.",
        "untimed": "It was not timed.",
    }


def test_only_a_near_tie_keeps_productions_kind():
    def chosen(milliseconds, findings=()):
        return choose_fastest([Contender("new", 40, []), Contender("usual", milliseconds, findings, True)])[0].name

    assert [chosen(43), chosen(45), chosen(43, FAULT)] == ["usual", "new", "new"]


def test_it_fails_if_none_passes():
    assert not choose_fastest([Contender("a", 10, FAULT), Contender("b", None, [])])[1].passed


def test_why_an_engine_lost_quotes_no_rows_own_text():
    fault = [Finding(rule="max_label_drop", passed=False, text="It lost 12 Elm St.", outline="It lost a rare label.")]
    _, finding = choose_fastest([Contender("a", 10, fault), Contender("b", 20, [])])
    assert (finding.figures.lost, "Elm" in finding.text) == ({"a": "It lost a rare label."}, False)
