"""The bag-of-words baseline. Where it is nearly perfect, a few tokens give the labels away."""

import math
from dataclasses import dataclass, field

import numpy as np
from scipy.stats import rankdata

from lora_rm import metrics
from lora_rm.data.examples import Kind, TextExamples
from lora_rm.evaluation.estimates import auc, spearman, value_of
from lora_rm.records import text_of

_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u9fff"  # Thai to Khmer, kana and Chinese.
# A tag, a word, any other sign, or white space that stands out.
_TOKEN = rf"</?\w+>|[^\W{_UNSPACED}]+|\S|\s\s+|\n|^\s|\s$"
_FOLDS, _FEWEST_JUDGMENTS, _MOST_JUDGMENTS = 5, 20, 2000
_RIDGE = 10
_NEARLY_PERFECT = 0.95


@dataclass(frozen=True)
class Words:
    words_baseline: float = math.nan
    telling_tokens: list[str] = field(default_factory=list)


def measure_words(data: TextExamples) -> Words:
    """Of judgments of one kind: a ridge regression on which tokens occur, cross-validated by prompt."""
    from sklearn.feature_extraction.text import CountVectorizer
    from sklearn.linear_model import Ridge
    from sklearn.model_selection import GroupKFold, cross_val_predict

    usable = np.flatnonzero(data.is_label | data.decided)
    data = data.select(np.random.default_rng(0).permutation(usable)[:_MOST_JUDGMENTS])
    ids, sides = np.unique(data.sides.ravel(), return_inverse=True)
    texts = [text_of(data.conversations[each].response) for each in ids]
    if len(data) < _FEWEST_JUDGMENTS or len(np.unique(data.group)) < _FOLDS or not "".join(texts):
        return Words()
    vectorizer = CountVectorizer(token_pattern=_TOKEN, binary=True, dtype=np.float64)
    tokens, is_pairs = vectorizer.fit_transform(texts), data.kind[0] == Kind.COMPARISON
    features, wanted = tokens[sides[: len(data)]], rankdata(data.value)
    if is_pairs:
        features, wanted = features - tokens[sides[len(data) :]], data.value - 0.5
    model = Ridge(_RIDGE, fit_intercept=not is_pairs)
    predicted = cross_val_predict(model, features, wanted, groups=data.group, cv=GroupKFold(_FOLDS))
    if is_pairs:
        value = separation = metrics.accuracy(predicted, data.value)
    elif data.kind[0] == Kind.GOOD_BAD:
        value = separation = value_of(auc(predicted, data.is_good), len(data))
    else:
        # Equal ratings keep Spearman well below 1, and marks may give away only who has the top rating.
        value = value_of(spearman(predicted, wanted), len(data))
        half, quarter = (auc(predicted, wanted >= cut) for cut in np.quantile(wanted, [0.5, 0.75]))
        separation = np.fmax(value_of(half, len(data)), value_of(quarter, len(data)))
    if not separation >= _NEARLY_PERFECT:
        return Words(value)
    weights = np.abs(model.fit(features, wanted).coef_) * np.sqrt(features.getnnz(axis=0))
    heaviest = [each for each in np.argsort(-weights)[:5] if weights[each] >= weights.max() / 3]
    return Words(value, vectorizer.get_feature_names_out()[heaviest].tolist())
