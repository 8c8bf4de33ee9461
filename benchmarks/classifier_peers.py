"""The classifier's peers, each as a program: a frozen encoder with a scikit-learn head, and SetFit.

A peer's head is scored at several strengths of its penalty, and gets the best.
"""

import csv
import sys
from pathlib import Path

from sentence_transformers import SentenceTransformer
from sklearn.linear_model import LogisticRegression

STRENGTHS = (1, 10, 100)
BATCH_SIZE = 128


def read(path):
    with Path(path).open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    return [row["prompt"] for row in rows], [row.get("completion") for row in rows]


def best_score(encoder, train, test):
    """On the test rows that no training row repeats, which are those that tunelathe scores."""
    texts, labels = read(train)
    seen = {"".join(text.casefold().split()) for text in texts}
    asked = [
        (text, label) for text, label in zip(*read(test), strict=True) if "".join(text.casefold().split()) not in seen
    ]
    questions, answers = map(list, zip(*asked, strict=True))
    known, new = (encoder.encode(each, batch_size=BATCH_SIZE) for each in (texts, questions))
    return max(LogisticRegression(C=c, max_iter=1000).fit(known, labels).score(new, answers) for c in STRENGTHS)


def fitted(model, train):
    encoder = SentenceTransformer(model, device="cpu")
    texts, labels = read(train)
    return encoder, LogisticRegression(C=10, max_iter=1000).fit(encoder.encode(texts), labels)


def frozen(model, train, test):
    print(best_score(SentenceTransformer(model, device="cpu"), train, test))


def setfit(model, train, test, folder):
    """With the 20 pairs of each kind for each row that its paper uses. Its default, all pairs, is 16 times as many."""
    from datasets import Dataset
    from setfit import SetFitModel, Trainer, TrainingArguments

    texts, labels = read(train)
    classifier = SetFitModel.from_pretrained(model)
    arguments = TrainingArguments(output_dir=folder, num_iterations=20, save_strategy="no", report_to="none")
    Trainer(classifier, arguments, Dataset.from_dict({"text": texts, "label": labels})).train()
    print(best_score(classifier.model_body, train, test))


def predict(model, train, file, output):
    encoder, head = fitted(model, train)
    texts, _ = read(file)
    with Path(output).open("w", newline="", encoding="utf-8") as written:
        csv.writer(written).writerows(
            zip(texts, head.predict(encoder.encode(texts, batch_size=BATCH_SIZE)), strict=True)
        )


if __name__ == "__main__":
    {"frozen": frozen, "setfit": setfit, "predict": predict}[sys.argv[1]](*sys.argv[2:])
