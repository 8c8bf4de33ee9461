"""A classifier's training and replies on CUDA."""

import pytest
import torch

from tests.support.models import save_tiny_encoder
from tunelathe.models.classifier import load_base_encoder
from tunelathe.recipe.train import Train
from tunelathe.train.classifier.heads import CosineHead
from tunelathe.train.classifier.rows import LabelledRows
from tunelathe.train.classifier.tuning import Tuning

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]


@pytest.mark.parametrize("are_tags", [False, True])
def test_what_it_learns_on_the_gpu_holds_on_the_cpu(are_tags, tmp_path):
    encoder = load_base_encoder(save_tiny_encoder(tmp_path / "encoder"), 0)
    assert encoder.transformer.device.type == "cuda"
    texts = [torch.tensor([2, 4 + n % 6, *range(15, 16 + n % 7), 3]).numpy() for n in range(84)]
    rows = LabelledRows(texts, [[n % 3] for n in range(84)], 3)
    head = CosineHead(encoder.outputs(rows.ids), rows.targets, are_tags=are_tags)
    settings = Train(objective="classify", epochs=20, learning_rate=1e-3)

    list(Tuning(encoder, head, rows, settings, tmp_path, are_tags=are_tags).run())

    logits = head.as_dense()(encoder.cpu().outputs(rows.ids))
    assert logits.argmax(1).tolist() == [n % 3 for n in range(84)]
