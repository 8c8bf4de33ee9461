"""The steps that every kind of model has, and does in its own way."""

from tunelathe.evaluation.generate import generate_replies
from tunelathe.evaluation.selection import LOSS_FILE
from tunelathe.files import write_json
from tunelathe.model_kinds import kind_of
from tunelathe.models.folder import REWARD_HEAD
from tunelathe.models.load import release_memory
from tunelathe.train.likelihood import score_sequences
from tunelathe.work.base import Context, Inputs, Result
from tunelathe.work.kinds import Generate, Likelihood, Merge, Validate


def merge(work: Merge, inputs: Inputs, context: Context) -> Result:
    """Its key holds no settings, so what training left says what kind it is."""
    has_head = (inputs["adapter"] / REWARD_HEAD).exists()
    return kind_of("rm" if has_head else "sft").merge(inputs, context)


def measure_likelihood(work: Likelihood, inputs: Inputs, context: Context) -> Result:
    kind = kind_of(work.objective)
    return score_sequences(kind.load, work.objective, kind.accuracy_metric, inputs, context)


def validate_candidate(work: Validate, inputs: Inputs, context: Context) -> Result:
    """Try a search's candidate on the validation rows. Only the winner's merged weights are worth storing."""
    kind = kind_of(work.objective)
    merged = {**inputs, "weights": kind.merge(inputs, context).outputs["model"]}
    measured = measure_likelihood(Likelihood(objective=work.objective), merged, context)
    figures = {"loss": kind.validation_loss(measured)}
    outputs = measured.outputs | {"loss": context.folder("loss")}
    write_json(outputs["loss"] / LOSS_FILE, figures)
    if kind.writes_replies(work.objective):
        release_memory()
        outputs |= generate_replies(Generate(engine=None, max_new_tokens=work.max_new_tokens), merged, context).outputs
    return Result(outputs, figures)
