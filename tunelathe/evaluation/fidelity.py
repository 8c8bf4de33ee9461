"""The step that measures how closely an engine follows the tuned model, token by token, on held-out answers."""

from tunelathe.backends.build import model_folder
from tunelathe.backends.opening import open_session, torch_session
from tunelathe.data.tokens import read_cases
from tunelathe.inference.agreement import agreement
from tunelathe.inference.session import Capacity, NextTokens
from tunelathe.models.load import release_memory
from tunelathe.progress import Progress
from tunelathe.work.base import Context, Inputs, Result
from tunelathe.work.kinds import Fidelity

_ROWS = 16
_TOKENS_PER_ROW = 32  # on a server, each is a request


def measure_fidelity(work: Fidelity, inputs: Inputs, context: Context) -> Result:
    cases = read_cases(inputs["eval"])
    if not cases:
        return Result({}, {"fidelity": None})
    rows = [(case.prompt_ids, case.answer_ids[:_TOKENS_PER_ROW]) for case in cases[:: max(1, len(cases) // _ROWS)]]
    del rows[_ROWS:]
    expected = _tuned_predictions(rows, inputs, context)
    release_memory()
    capacity = Capacity(tokens=max(len(prompt) + len(answer) for prompt, answer in rows))
    actual = []
    folder = model_folder(work, inputs, context)
    with open_session(work.engine, folder, inputs["tokenizer"], context, capacity) as engine:
        for done, row in enumerate(rows):
            context.progress(Progress("the engine", len(rows) + done, 2 * len(rows)))
            actual.append(engine.next_tokens(*row))
        own_ids = engine.encode([case.prompt_text for case in cases])
    differing = sum(ids != case.prompt_ids for ids, case in zip(own_ids, cases, strict=True))
    if differing:
        context.notices.append(
            f"The {work.engine.backend} engine's own tokenizer splits {differing} of {len(cases)} held-out prompts "
            "differently from training. Give it token ids made with its tokenizer.json, as this benchmark does."
        )
    fidelity = agreement(zip(expected, actual, strict=True)) | {"token_ids_match": not differing}
    return Result({}, {"fidelity": fidelity, "tokens": sum(len(each.best) for each in actual)})


def _tuned_predictions(rows: list[tuple[list[int], list[int]]], inputs: Inputs, context: Context) -> list[NextTokens]:
    """The tuned model's predictions, made all at once so that it never needs memory beside the engine."""
    tuned = torch_session(inputs["weights"], inputs["tokenizer"])
    predictions = []
    for done, row in enumerate(rows):
        context.progress(Progress("the tuned model", done, 2 * len(rows)))
        predictions.append(tuned.next_tokens(*row))
    return predictions
