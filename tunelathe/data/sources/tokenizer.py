"""Gets a model's tokenizer without its weights, for looking at data outside a run."""

import shutil

from tunelathe.models import hub
from tunelathe.models.fetch import pin_model
from tunelathe.models.layout import CONFIG, TOKENIZER_FILES
from tunelathe.models.tokenizer import ChatTokenizer
from tunelathe.recipe.model import Model
from tunelathe.store.sources import fetch_file
from tunelathe.work.base import Context


def fetch_tokenizer(model: Model, context: Context) -> ChatTokenizer:
    folder, pin = context.folder("base-tokenizer"), pin_model(model, context.notices)
    for name in (CONFIG, *TOKENIZER_FILES):
        if pin.hub and name in pin.hub.files:
            shutil.copyfile(hub.download(pin.hub, name), folder / name)
        elif name in pin.files:
            fetch_file(pin.files[name], folder / name)
    return ChatTokenizer(folder, model.chat_template, added_tokens=getattr(model, "added_tokens", ()))
