"""The ways to get a model from a suite's rows. Each returns a function from rows to predictions."""

import pickle
from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
import torch
from scipy.sparse import vstack
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegressionCV, RidgeCV
from suite_sets import prediction

import lora_rm
from lora_rm.config.loading import load_config
from lora_rm.model.device import pick_device
from lora_rm.model.network import RewardNetwork

_STRENGTHS = np.logspace(-2, 2, 9)


def ours(rows, settings, folder):
    run = lora_rm.train(data=rows, output=folder / "run", settings=settings)
    loading = _loading(settings)
    return lambda judged: list(map(prediction, lora_rm.score(run, judged, settings=loading))), run.summary


def probes(folder, judged, settings, prompts):
    """How often each of `evaluate`'s probes fools the model that `ours` left in `folder`."""
    found = lora_rm.evaluate(folder / "run", judged, probes=prompts, settings=_loading(settings))["probes"]
    return {kind: probe["fooled"] for kind, probe in found.items()}


def _loading(settings):
    return {key: value for key, value in settings.items() if key == "model.dtype"}


def trl(rows, settings, folder):
    """One epoch of trl.RewardTrainer, with our backbone, quantization and rank, and no checkpointing."""
    from benchmark_contenders import stock_lora, stock_model, trl_arguments
    from datasets import Dataset
    from trl import RewardTrainer

    def chats(pairs):
        def turn(role, text):
            return [{"role": role, "content": text}]

        roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
        return Dataset.from_list([{key: turn(roles[key], row[key]) for key in roles} for row in pairs])

    config = load_config(None, settings)
    device, rate = pick_device(config.model), config.train.learning_rate
    options = {"learning_rate": rate} if rate else {}
    arguments = trl_arguments(
        config, device, folder, num_train_epochs=1, gradient_checkpointing=False, **options
    )
    model = stock_model(config, device, config.model.quantization)
    trainer = RewardTrainer(model, arguments, train_dataset=chats(rows), peft_config=stock_lora(config))
    trainer.train()

    @torch.inference_mode()
    def rewards(pairs, side):
        """In batches of one length, so that padding cannot matter."""
        texts = [row["prompt"] + row[side] for row in pairs]
        ids = trainer.processing_class.apply_chat_template(texts, return_dict=False)
        lengths, found = np.array(list(map(len, ids))), np.empty(len(ids))
        for length in np.unique(lengths):
            same = np.flatnonzero(lengths == length)
            batch = torch.tensor([ids[at] for at in same], device=device)
            found[same] = trainer.model.eval()(input_ids=batch).logits[:, 0].float().cpu().numpy()
        return found

    return lambda judged: rewards(chats(judged), "chosen") - rewards(chats(judged), "rejected"), {}


def words(rows, _settings, _folder):
    """A ridge regression on the TF-IDF of the responses' words and word pairs."""
    sides = ("chosen", "rejected") if "chosen" in rows[0] else ("response",)

    def texts(some, side):
        return [row[side].rpartition("\n\nAssistant:")[2] for row in some]

    vectorizer = TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True)
    vectorizer.fit([text for side in sides for text in texts(rows, side)])

    def features(some):
        first, *second = (vectorizer.transform(texts(some, side)) for side in sides)
        return first - second[0] if second else first

    own = features(rows)
    if "rating" in rows[0]:
        ridge = RidgeCV(_STRENGTHS).fit(own, [row["rating"] for row in rows])
        return lambda judged: ridge.predict(features(judged)), {}
    options = {"l1_ratios": (0,), "scoring": "neg_log_loss", "use_legacy_attributes": False}
    model = LogisticRegressionCV(Cs=_STRENGTHS, cv=3, fit_intercept="label" in rows[0], **options)
    if "label" in rows[0]:
        model.fit(own, [row["label"] for row in rows])
        return lambda judged: model.predict_proba(features(judged))[:, 1], {}
    # Each pair and its mirror image are neighbours, so that they stay in one fold.
    mirrored = vstack([sign * row for row in own for sign in (1, -1)])
    model.fit(mirrored, [True, False] * len(rows))
    return lambda judged: model.decision_function(features(judged)), {}


@contextmanager
def cached_features(path):
    """Keep the frozen backbone's features in a file. They hold only for runs that train no adapter."""
    known = pickle.loads(path.read_bytes()) if path.exists() else {}

    def remembering(compute):
        def features(model, batch, *depths):
            keys = [(len(model.blocks), repr(depths), each.ids.tobytes()) for each in batch.sequences]
            if any(key not in known for key in keys):
                known.update(zip(keys, compute(model, batch, *depths).cpu().numpy(), strict=True))
            return torch.from_numpy(np.stack([known[key] for key in keys])).to(model.device)

        # Loading checks the fast paths against each other, on two sequences.
        return lambda model, batch, *depths: (features if len(batch.sequences) > 2 else compute)(
            model, batch, *depths
        )

    both = {name: remembering(getattr(RewardNetwork, name)) for name in ("features", "features_by_depth")}
    with patch.multiple(RewardNetwork, **both):
        yield
    path.write_bytes(pickle.dumps(known))
