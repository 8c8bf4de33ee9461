"""The peak memory and the artifact size that `plan` gives for each step.

Training's memory and all sizes are checked by benchmarks/estimates.py. The other steps' memory is a rule of thumb.
"""

from tunelathe.engines.protocol import backend_of
from tunelathe.models.layout import TOKENIZER_SOURCES
from tunelathe.pipeline.checks import Survey
from tunelathe.pipeline.step import Step
from tunelathe.recipe.engines import Engine
from tunelathe.train.fit import PROCESS_BYTES, device_of, peak_bytes
from tunelathe.work.benchmark import Fidelity, Quality, Speed
from tunelathe.work.data import FetchData, Tokenize
from tunelathe.work.engines import Build, Convert
from tunelathe.work.model import FetchModel, Finetune, Merge

_TOKEN_BYTES = 4.2


def estimate(step: Step, survey: Survey) -> tuple[float | None, float | None]:
    """Memory and size, in bytes. None where too little is known, or the step leaves only figures."""
    work, model, train = step.work, survey.footprint, survey.recipe.train
    tokenizer = sum(file.size() for name, file in survey.files.items() if name in TOKENIZER_SOURCES)
    if isinstance(work, FetchData):
        return PROCESS_BYTES, sum(file.size for file in work.files.values()) or None
    if isinstance(work, Tokenize):
        sample = survey.sample
        return PROCESS_BYTES, tokenizer + sample.tokens * _TOKEN_BYTES if sample and sample.is_whole else None
    if model is None:
        return None, None
    device = device_of(survey.pins.finetune, train)
    merged = model.parameters * (2 if device.is_gpu else 4)
    tensor_by_tensor = PROCESS_BYTES + 12 * max(weight.elements for weight in model.weights)

    def built(engine: Engine) -> float:
        return backend_of(engine).estimate_bytes(engine, model.weights) + tokenizer

    match work:
        case FetchModel():
            stored = survey.skeleton and survey.skeleton.bytes
            each = 2 if "16" in str(survey.config.get("dtype") or survey.config.get("torch_dtype")) else 4
            return PROCESS_BYTES, (stored or each * model.parameters) + tokenizer
        case Finetune():
            return peak_bytes(model, train, device), 4 * (model.parameters if train.method == "full" else model.adapter)
        case Merge():
            return tensor_by_tensor, merged + tokenizer
        case Build(engine=engine) if engine.backend == "gguf":
            return tensor_by_tensor, built(engine)
        case Build(engine=engine) | Convert(engine=engine):
            copies = 8 if engine.backend == "onnx" else 3
            return PROCESS_BYTES + copies * model.parameters, built(engine)
        case Quality(engine=engine) | Speed(engine=engine) if engine:
            return PROCESS_BYTES + 1.3 * built(engine), None
        case Fidelity(engine=engine):
            return PROCESS_BYTES + 1.3 * max(merged, built(engine)), None
    return PROCESS_BYTES + 1.3 * merged, None
