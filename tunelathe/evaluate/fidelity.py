"""The step that measures how closely an engine follows the tuned model, token by token, on held-out answers."""

import torch

from tunelathe.data.tokens import read_cases
from tunelathe.engines.protocol import backend_of
from tunelathe.engines.torch_session import TorchSession
from tunelathe.models.tokenizer import ChatTokenizer
from tunelathe.work.base import Context, Inputs, Result
from tunelathe.work.benchmark import Fidelity

_ROWS = 16


def measure_fidelity(work: Fidelity, inputs: Inputs, context: Context) -> Result:
    cases = read_cases(inputs["eval"])
    if not cases:
        return Result({}, {"fidelity": None})
    sample = cases[:: max(1, len(cases) // _ROWS)][:_ROWS]
    tuned = TorchSession(inputs["weights"], ChatTokenizer(inputs["tokenizer"]))
    agreements, divergences = [], []
    with backend_of(work.engine).open_session(work.engine, inputs["engine"], context) as engine:
        for done, case in enumerate(sample):
            context.progress(done, len(sample), f"{done}/{len(sample)} rows")
            expected, actual = (
                torch.from_numpy(session.logits(case.prompt_ids, case.answer_ids)).double().log_softmax(-1)
                for session in (tuned, engine)
            )
            agreements.append(expected.argmax(-1) == actual.argmax(-1))
            divergences.append((expected.exp() * (expected - actual)).sum(-1))
        differing = sum(engine.encode(case.prompt_text) != case.prompt_ids for case in cases)
    if differing:
        context.notices.append(
            f"The engine's own tokenizer splits {differing} of {len(cases)} held-out prompts differently from "
            "training. Give it token ids made with its tokenizer.json, as this benchmark does."
        )
    fidelity = {
        "top1": torch.cat(agreements).double().mean().item(),
        "kl": torch.cat(divergences).mean().item(),
        "token_ids_match": not differing,
    }
    return Result({}, {"fidelity": fidelity, "tokens": len(torch.cat(agreements))})
