"""What each rule finds in given predictions."""

import json

import pytest

from benchmarks import gate_simulation as simulation
from tunelathe.gate import lost_labels, usefulness
from tunelathe.gate.limits import endless_finding, running_on
from tunelathe.gate.regression import becomes_reference, regression_findings
from tunelathe.metrics.prediction import Prediction, distinct_pairs
from tunelathe.store.registry import Log
from tunelathe.store.version import Version

EXACT = "exact_match"


def predictions(answers, replies, prompts=None, metrics=(EXACT,)):
    return [
        Prediction(
            prompt=str(prompt),
            reference=answer,
            compared={"reply": reply, "answer": answer},
            scores=dict.fromkeys(metrics, float(reply == answer)),
        )
        for prompt, answer, reply in zip(prompts or range(len(answers)), answers, replies, strict=True)
    ]


def paired(answers, ours, theirs, **options):
    return distinct_pairs(predictions(answers, ours, **options), predictions(answers, theirs, **options))


def changed(better, worse, rows):
    """Pairs of which so many got better and worse, and the rest are right on both sides."""
    same = ["a"] * (rows - better - worse)
    return paired(["a"] * rows, ["a"] * better + ["b"] * worse + same, ["b"] * better + ["a"] * worse + same)


def outcome(finding):
    return "passed" if finding.passed else "undecided" if finding.undecided else "refused"


def against_production(pairs, metric=EXACT, **options):
    return regression_findings(pairs, metric, "production", 0.02, **options)


@pytest.mark.parametrize(
    ("better", "worse", "rows", "usual", "strict", "said"),
    [
        (1, 0, 7, "passed", "undecided", "likely to be as good, but that is not proven"),
        (0, 0, 10, "passed", "undecided", "not proven"),
        (3, 2, 72, "passed", "undecided", "better on 3, and worse on 2"),
        (2, 2, 72, "undecided", "undecided", "would do. Add rows to data.eval"),
        (100, 100, 200, "undecided", "undecided", "too few rows"),
        (0, 12, 72, "refused", "refused", "worse by more than the margin of 2 points"),
        (20, 25, 3000, "passed", "passed", "rules out a loss"),
        (20, 1, 200, "passed", "passed", "more than chance"),
    ],
)
def test_a_retrain_passes_if_it_is_proven_or_likely_as_good(better, worse, rows, usual, strict, said):
    pairs = changed(better, worse, rows)
    (finding,) = against_production(pairs)
    assert (outcome(finding), outcome(against_production(pairs, strict=True)[0])) == (usual, strict)
    assert said in finding.text


def test_the_number_of_rows_that_is_asked_for_would_do():
    needed = against_production(changed(0, 0, 10), strict=True)[0].figures.rows_needed
    assert [against_production(changed(0, 0, n), strict=True)[0].passed for n in (needed - 1, needed)] == [False, True]


def test_a_refusal_claims_no_more_than_the_rows_show():
    needed = against_production(changed(7, 14, 140))[0].figures.rows_needed
    times = ((needed - 1) // 140, needed // 140 + 1)
    assert [outcome(against_production(changed(7 * n, 14 * n, 140 * n))[0]) for n in times] == ["undecided", "refused"]


@pytest.mark.parametrize("easy", [0, 15])
def test_models_that_both_score_next_to_nothing_are_told_apart_by_chrf(easy):
    answers = ["A fine day."] * 500
    good, bad = (answers[:easy] + [reply] * (500 - easy) for reply in ("A fine day", "Yes."))
    assert [finding.passed for finding in against_production(paired(answers, bad, good))] == [True, False]
    assert [finding.passed for finding in against_production(paired(answers, good, bad))] == [True, True]
    assert [becomes_reference(paired(answers, *sides), EXACT) for sides in ((good, bad), (good, good))] == [True, False]


def test_one_exact_match_by_luck_does_not_hold_back_far_better_text():
    answers = [f"The parcel {n} left on a fine day." for n in range(72)]
    near, lucky = [answer[:-1] for answer in answers], answers[:1] + ["Yes."] * 71
    assert [finding.passed for finding in against_production(paired(answers, near, lucky))] == [True]
    assert not against_production(paired(answers, ["Yes."] * 72, lucky))[0].passed


def test_repeated_rows_are_no_evidence():
    (finding,) = against_production(paired(*[["a"] * 200] * 3, prompts=[1, 2] * 100), strict=True)
    assert (finding.passed, finding.figures.rows) == (False, 2)


def test_macro_f1_refuses_what_the_share_of_right_rows_would_pass():
    answers = ["usual"] * 3000 + ["rare"] * 20
    pairs = paired(answers, ["usual"] * 3020, answers, metrics=(EXACT, "macro_f1"))
    (by_rows,), (by_labels,) = (against_production(pairs, metric) for metric in (EXACT, "macro_f1"))
    assert (outcome(by_rows), outcome(by_labels)) == ("passed", "refused")
    assert "macro_f1 is 49.8% against 100.0%" in by_labels.text


@pytest.mark.parametrize(
    ("rows", "wrong", "dropped", "lost", "unsure"),
    [
        (5, 5, [], ["rare"], []),
        (4, 4, [], [], ["rare"]),
        (2, 2, ["rare"], ["rare"], []),
        (6, 2, [], [], ["rare"]),
        (100, 20, [], [], []),
        (100, 21, [], ["rare"], []),
    ],
)
def test_a_label_is_lost_only_beyond_the_limit_and_beyond_chance(rows, wrong, dropped, lost, unsure):
    answers = ["rare"] * rows + ["usual"] * 100
    pairs = paired(answers, ["usual"] * wrong + answers[wrong:], answers)
    finding = lost_labels.fall_finding(pairs, "production", 0.2, has_labels=True, dropped=dropped)
    assert (finding.passed, finding.figures.lost, finding.figures.unsure) == (not lost, lost, unsure)
    assert ("a rare label" in finding.sendable().text) == (rows == 4)


def test_one_lost_label_of_ten_thousand_is_found():
    answers = [f"label {number}" for number in range(10_000)] + ["label 7"] * 5
    pairs = paired(answers, ["label 8" if each == "label 7" else each for each in answers], answers)
    assert lost_labels.fall_finding(pairs, "production", 0.05, has_labels=True).figures.lost == ["label 7"]


@pytest.mark.parametrize(("wrong", "passed"), [(12, False), (3, True)])
def test_a_field_that_falls_is_named_although_the_average_rises(wrong, passed):
    def records(wrong_cities, wrong_days):
        rows = ({"city": n >= wrong_cities, "when": {"day": n >= wrong_days}} for n in range(40))
        return list(map(json.dumps, rows))

    pairs = paired(records(0, 0), records(wrong, 0), records(0, 15))
    finding = lost_labels.fall_finding(pairs, "production", 0.05, has_labels=False)
    assert (finding.passed, f"city from 100% to {1 - wrong / 40:.0%} on 40 rows" in finding.text) == (passed, True)


def test_free_text_has_no_label_to_lose():
    answers = [f"Answer {n}" for n in range(9)]
    assert lost_labels.fall_finding(paired(answers, [""] * 9, answers), "production", 0, has_labels=False) is None


@pytest.mark.parametrize(("right", "expected"), [(0, "refused"), (25, "refused"), (27, "undecided"), (40, "passed")])
def test_a_first_version_must_be_proven_to_beat_the_commonest_answer(right, expected):
    answers = list("abcd") * 25
    rows = predictions(answers, answers[:right] + ["e"] * (100 - right))
    assert outcome(usefulness.guess_finding(rows, EXACT, has_labels=True, needs_proof=True)) == expected


def test_on_free_text_a_first_version_is_judged_by_chrf():
    answers = [
        f"The parcel of {name} {n} left {name * 2}." for n in range(5) for name in ("Ab", "Cdef", "Ghijkl", "Mn")
    ]
    near, noise = [answer[:-1] for answer in answers], ["zzzz"] * 20
    found = [
        usefulness.guess_finding(predictions(answers, each), EXACT, has_labels=False, needs_proof=True)
        for each in (near, noise)
    ]
    found += [
        usefulness.base_finding(paired(answers, near, each), EXACT, has_labels=False, strict=False)
        for each in (noise, near)
    ]
    assert [(each.passed, "chrf is" in each.text) for each in found] == [(True, True), (False, True)] * 2


@pytest.mark.parametrize(
    ("worse", "beats_production", "passed"), [(2, False, True), (16, False, False), (16, True, True)]
)
def test_only_a_clear_loss_to_the_baseline_is_refused(worse, beats_production, passed):
    finding = usefulness.baseline_finding(changed(0, worse, 100), "judge", "tf-idf", beats_production=beats_production)
    assert (finding.passed, f"{100 - worse}.0% against 100.0% for the baseline" in finding.text) == (passed, True)


@pytest.mark.parametrize(("worse", "rows", "passed"), [(35, 100, False), (2, 72, True), (30, 3000, True)])
def test_an_engine_is_refused_for_a_loss_beyond_chance_and_the_margin(worse, rows, passed):
    assert usefulness.engine_finding(changed(0, worse, rows), EXACT, 0.02).passed == passed


def test_a_student_may_be_a_little_below_its_teacher():
    assert [usefulness.teacher_finding(changed(0, n, 100), EXACT, 0.1).passed for n in (12, 25)] == [True, False]


def test_on_free_text_a_student_is_compared_by_chrf():
    pairs = paired(["A fine day."] * 40, ["Yes."] * 40, ["A fine day"] * 40)
    assert not usefulness.teacher_finding(pairs, EXACT, 0.1).passed


def test_a_few_replies_may_run_on_and_a_users_own_limit_is_no_fault():
    def endless(count):
        return [True] * count + [False] * (100 - count)

    assert [bool(endless_finding(endless(count))) for count in (3, 20)] == [False, True]
    assert endless_finding(endless(20), allowed=0.25) is None
    cut = [Prediction(scores={}, stopped=False, reply="A long", reference="A long answer")]
    assert [running_on(cut, has_own_limit=each) for each in (True, False)] == [[False], [True]]


def test_the_reference_follows_promotions_by_hand_and_rollbacks():
    log = Log(name="m")

    def promote(digest, reference=None):
        change = log.promotion(Version(folders={"model": digest}), "production", "A test.")
        log.changes.append(change.model_copy(update={"reference": reference}))
        return log.reference("production")

    assert [promote("a"), promote("b", reference=1), promote("c")] == [1, 1, 3]
    log.changes.append(log.rollback("production", "A test."))
    assert (log.reference("production"), promote("c")) == (1, 3)


def test_at_72_rows_a_better_candidate_is_promoted_and_a_far_worse_one_is_not():
    assert simulation.promoted_share(72, 0.03, 1000) >= 0.75
    assert simulation.promoted_share(72, -0.1, 1000) < 0.01


@pytest.mark.parametrize(("rows", "trials"), [(72, 40), (1000, 6)])
def test_a_year_of_slightly_worse_retrains_loses_under_two_points(rows, trials):
    assert simulation.loss_in_a_year(rows, trials) < 0.02


@pytest.mark.slow
def test_without_the_reference_many_rows_would_let_the_losses_add_up():
    assert simulation.loss_in_a_year(3000, 15) < 0.02 < 0.05 < simulation.loss_in_a_year(3000, 2, has_reference=False)


def test_among_150_labels_chance_is_rarely_taken_for_a_lost_one():
    assert simulation.label_refusals(150, 10, 0.7, 150) < 0.05
    assert simulation.label_refusals(150, 10, 0.9, 20, loses_one=True) > 0.8
