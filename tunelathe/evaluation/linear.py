"""TF-IDF features, and a linear head that scores each label or tag from any features, in bounded time and memory."""

import math
import warnings
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

Features = Any
"""A row for each text: a SciPy CSR matrix, or a NumPy array."""
Head = Callable[[Features], np.ndarray]
"""Gives a score for each row and label. A row's label is its highest, and its tags are those above 0."""

_MOST_FEATURES = 50_000
"""Of words, and as many of characters."""
_MOST_SVM_LABELS = 500
_MOST_SVM_WORK = 1_500_000_000
"""Stored feature values times labels, since a machine is fitted for each label."""
_PASSES_FOR_ONE_ROW = 600


def fit_tf_idf(texts: Sequence[str]) -> tuple[Features, Callable[[Sequence[str]], Features]]:
    """The features of the texts' words and characters, and what gives those of others. Not all may be blank."""
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.pipeline import make_union

    shared = {"sublinear_tf": True, "max_features": _MOST_FEATURES, "dtype": np.float32}
    vectorizer = make_union(
        TfidfVectorizer(token_pattern=r"\w+|[^\w\s]", ngram_range=(1, 2), **shared),
        TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), **shared),
    )
    return vectorizer.fit_transform(texts), vectorizer.transform


def fit_head(features: Features, targets: Sequence[Collection[int]], labels: int, *, are_tags: bool) -> Head:
    """Fit a linear SVM for each label. With too many labels or too much text for that, take each label's mean.

    `targets` has each row's labels as numbers below `labels`: one, or any number of tags. A label that no row has
    scores minus infinity, and one that every row has infinity.
    """
    from sklearn.preprocessing import MultiLabelBinarizer
    from sklearn.utils.extmath import safe_sparse_dot

    members = MultiLabelBinarizer(classes=range(labels), sparse_output=True).fit_transform(targets).T.tocsr()
    counts = members.getnnz(axis=1)
    varied = np.flatnonzero((counts > 0) & (counts < len(targets)))
    is_small = len(varied) <= _MOST_SVM_LABELS and len(varied) * features.size <= _MOST_SVM_WORK
    constants = np.where(counts, np.inf, -np.inf).astype(np.float32)
    if not len(varied):
        return lambda asked: np.tile(constants, (asked.shape[0], 1))
    fit = _machines if is_small else _means
    weights, biases = fit(features, members[varied], are_tags=are_tags)

    def scores(asked: Features) -> np.ndarray:
        found = np.tile(constants, (asked.shape[0], 1))
        found[:, varied] = safe_sparse_dot(asked, weights, dense_output=True) + biases
        return found

    return scores


def _machines(features: Features, members: Any, *, are_tags: bool) -> tuple[np.ndarray, np.ndarray]:
    """The weights, with a column for each label, and the biases. `members` has a row of 0 and 1 for each label."""
    if are_tags:
        # Unweighted, a machine learns to say no to a rare tag every time.
        fitted = [_machine(features, row.toarray()[0], "balanced") for row in members]
    else:
        fitted = [_machine(features, np.asarray(members.argmax(axis=0))[0], None)]
        if members.shape[0] == 2:  # one machine tells two labels apart, and scores the second
            fitted.insert(0, (-fitted[0][0], -fitted[0][1]))
    weights, biases = map(np.concatenate, zip(*fitted, strict=True))
    return np.ascontiguousarray(weights.T), biases


def _machine(features: Features, classes: np.ndarray, class_weight: str | None) -> tuple[np.ndarray, np.ndarray]:
    """More rows need fewer passes, which keeps its time in step with their number."""
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.svm import LinearSVC

    passes = max(2, round(_PASSES_FOR_ONE_ROW / math.sqrt(len(classes))))
    machine = LinearSVC(dual=True, tol=0.1, max_iter=passes, class_weight=class_weight, random_state=0)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        machine.fit(features, classes)
    return machine.coef_.astype(np.float32), machine.intercept_


def _means(features: Features, members: Any, *, are_tags: bool) -> tuple[Features, np.ndarray]:
    """Each label's mean, of length 1, and the biases. Sparse means stay so, which scikit-learn's own do not."""
    from scipy.sparse import csr_matrix
    from sklearn.preprocessing import normalize
    from sklearn.utils.extmath import row_norms

    sums = csr_matrix(members.astype(features.dtype) @ features)
    means = normalize(sums)
    # A tag is given from halfway between the score of its own rows and that of all rows.
    of_own_rows = row_norms(sums) / members.getnnz(axis=1)
    of_all_rows = means @ np.asarray(features.mean(axis=0)).ravel()
    biases = -(of_own_rows + of_all_rows) / 2
    return means.T.tocsr(), biases if are_tags else np.zeros_like(biases)
