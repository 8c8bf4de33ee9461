"""The steps that every kind of model has, and does in its own way."""

from tunelathe.evaluation.generate import generate_replies
from tunelathe.evaluation.selection import LOSS_FILE
from tunelathe.files import write_json
from tunelathe.model_kinds import kind_of
from tunelathe.models.encoder_folder import TRIAL
from tunelathe.models.folder import REWARD_HEAD
from tunelathe.models.load import release_memory
from tunelathe.work.base import Context, Inputs, Result
from tunelathe.work.kinds import Finetune, Generate, Likelihood, Merge, Validate


def train(work: Finetune, inputs: Inputs, context: Context) -> Result:
    return kind_of(work.train.objective).train(work, inputs, context)


def merge(work: Merge, inputs: Inputs, context: Context) -> Result:
    """Its key holds no settings, so what training left says what kind it is."""
    marks = {"rm": REWARD_HEAD, "classify": TRIAL}
    objective = next((objective for objective, name in marks.items() if (inputs["adapter"] / name).exists()), "sft")
    return kind_of(objective).merge(inputs, context)


def measure_likelihood(work: Likelihood, inputs: Inputs, context: Context) -> Result:
    return kind_of(work.objective).likelihood(work.objective, inputs, context)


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
