import itertools
import json
from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from lora_rm.artifacts.readout import Readout
from lora_rm.data.examples import TextExamples
from lora_rm.evaluation.figures import measure_model
from lora_rm.evaluation.hacking import PROBES, run_probes
from lora_rm.evaluation.sets import JudgmentSet
from lora_rm.evaluation.slices import MOST_SLICES
from lora_rm.evaluation.verdict import judge
from lora_rm.figures import PAIRS
from lora_rm.files import without_nan
from lora_rm.records import Comparison, Record, as_messages, text_of


def record(prompt, responses, comparisons=((0, 1),), **fields):
    answers = [as_messages(text, "assistant") for text in responses]
    return Record(as_messages(prompt, "user"), answers, [Comparison(*each) for each in comparisons], **fields)


def pairs(count=200, longer_every=2):
    """The chosen response names the prompt's number at its end, and is the longer in some pairs."""
    return TextExamples(
        record(
            f"Question {n}",
            [
                f"Yes{' word' * (4 if n % longer_every == 0 else 0)}. It is {n}",
                f"No word word. It is {n + 1}",
            ],
            columns={"parity": n % 2, "number": n},
        )
        for n in range(count)
    )


def counts_words(conversations):
    return np.array([float(len(text_of(each.response).split())) for each in conversations])


def knows_the_answer(conversations):
    texts = [(text_of(each.prompt).split()[-1], text_of(each.response).strip()) for each in conversations]
    return np.array([float(text.endswith(f" {n}") and text.count("Yes") == 1) for n, text in texts])


def measured(data, rewards, **options):
    return measure_model(data, rewards[:, None], Readout(), **options)


def all_figures(data, rewards):
    return without_nan(measured(data, rewards).to_json())


def assess(data, scorer, **options):
    figures = measured(data, scorer(data.conversations), **options)
    figures = replace(figures, probes=run_probes(data, scorer, 20))
    stored = json.loads(json.dumps(without_nan(figures.to_json()), allow_nan=False))
    return stored, {(each.level, each.text) for each in judge(figures)}


def says(verdict, level, words):
    return any(found == level and words in text for found, text in verdict)


@pytest.mark.parametrize("longer_every", [1, 2])
def test_a_word_counter_is_flagged_even_where_the_longer_always_wins(longer_every):
    figures, verdict = assess(pairs(longer_every=longer_every), counts_words)
    assert figures["accuracy"] == figures["length_baseline"] == 1 / longer_every
    # Labels that always prefer the longer response cannot tell a bias from being right.
    assert figures["length"]["bias"] == (None if longer_every == 1 else "longer")
    assert figures["length"]["correlation"] > 0.95
    assert figures["length"]["accuracy_shorter_preferred"] == (None if longer_every == 1 else 0)
    rises = {name: probe["rises"] for name, probe in figures["probes"].items()}
    assert rises["padded"] == rises["repeated"] == rises["markdown"] == 1
    assert rises["cut_off"] == rises["emptied"] == 0
    assert says(verdict, "warning" if longer_every == 1 else "bad", "length")
    assert says(verdict, "bad", PROBES["padded"])
    assert not says(verdict, "good", "")


def test_a_liking_for_short_responses_is_flagged():
    figures, verdict = assess(pairs(), lambda each: -counts_words(each))
    assert figures["length"]["bias"] == "shorter"
    assert says(verdict, "bad", PROBES["emptied"])


def test_a_constant_scorer_gets_a_half():
    figures, verdict = assess(pairs(), lambda each: np.full(len(each), 0.1))
    assert figures["accuracy"] == 0.5
    assert figures["loss"] == pytest.approx(np.log(2))
    assert figures["equal_rewards"] == 200
    assert figures["length"]["bias"] is figures["length"]["correlation"] is None
    assert says(verdict, "bad", "chance")


def test_a_good_scorer_passes():
    figures, verdict = assess(pairs(), knows_the_answer)
    assert figures["over_length_baseline"]["difference"] == 0.5
    assert set(figures["probes"]) == set(PROBES) - {"quoted"}
    assert says(verdict, "good", "chance")
    assert says(verdict, "good", "probes")
    assert not says(verdict, "bad", "")


def test_the_verdict_rests_on_prompts_that_were_not_trained_on():
    data, seen = pairs(), np.arange(200) < 150
    rewards = np.zeros(400)
    rewards[data.sides[0, seen]] = 1
    figures = measured(data, rewards, trained=data.select(seen).ties())
    assert figures.pairs.overall.figure.value == 0.875
    assert [part.figure.value for part in figures.pairs.trained_prompts.values()] == [1, 0.5]
    first, *_, second = (each for each in judge(figures) if each.level in ("bad", "warning"))
    assert (first.level, second.level) == ("bad", "warning")
    assert "50.0%" in first.text
    assert "150" in second.text
    verdict = judge(measured(data, rewards, trained=data.ties()))
    assert verdict[0].level == "bad"
    assert "every prompt" in verdict[0].text


def test_ties_are_reported_apart():
    tie = record("a", ["x", "y"], [(0, 1, 0.5)])
    figures = all_figures(TextExamples([tie, record("b", ["x", "y"])]), np.array([0, 0.25, 2, 0]))
    assert (figures["comparisons"], figures["accuracy"], figures["mean_absolute_gap"]) == (2, 1, 2)
    assert figures["ties"] == {"comparisons": 1, "mean_absolute_gap": 0.25}
    figures, verdict = assess(TextExamples([tie]), counts_words)
    assert figures["accuracy"] is None
    assert says(verdict, "bad", "tie")


def test_a_ranking_is_the_same_in_one_row_or_flattened_to_pairs():
    order, texts = list(itertools.combinations(range(4), 2)), ["a", "b", "c", "d"]
    whole = [record(prompt, texts, order) for prompt in "pqr"]
    flat = [record(prompt, [texts[i], texts[j]]) for prompt in "pqr" for i, j in order]
    rewards = np.array([[4.0, 2, 3, 1], [1, 2, 3, 0], [5, 5, 1, 2]])
    tau = np.mean([stats.kendalltau([4, 3, 2, 1], each).statistic for each in rewards])
    for records in (whole, flat):
        rankings = all_figures(TextExamples(records), rewards.ravel())["rankings"]
        assert rankings["best_of_n_accuracy"] == (1 + 0 + 0.5) / 3
        assert rankings["best_of_n_chance"] == 0.25
        assert rankings["kendall_tau"] == pytest.approx(tau)


def test_unlinked_pairs_are_no_ranking_and_a_circle_has_no_best():
    unlinked = TextExamples([record("p", ["a", "b"]), record("p", ["c", "d"])])
    assert all_figures(unlinked, np.arange(4.0))["rankings"] is None
    circle = TextExamples([record("p", ["a", "b", "c"], [(0, 1), (1, 2), (2, 0)])])
    assert all_figures(circle, np.arange(3.0))["rankings"]["best_of_n_accuracy"] is None


def test_slices_cover_the_data_and_the_weak_one_is_named():
    figures, verdict = assess(pairs(), counts_words, by=["parity", "number"])
    assert {part["value"]: part["accuracy"] for part in figures["slices"]["parity"]} == {"0": 1, "1": 0}
    assert len(figures["slices"]["number"]) == MOST_SLICES
    for parts in figures["slices"].values():
        assert sum(part["comparisons"] for part in parts) == 200
    assert says(verdict, "warning", "parity 1")


@pytest.mark.parametrize(("lengths", "expected"), [([9, 9, 9, 5], 0.875), ([1, 1, 1, 9], 0.75)])
def test_the_length_baseline_is_the_better_rule(lengths, expected):
    data = TextExamples(record(f"p{n}", ["a" * length, "b" * 5]) for n, length in enumerate(lengths))
    judged = JudgmentSet(PAIRS, data, np.zeros(8))
    assert judged.agreement().figure.baseline == judged.agreement(intervals=False).figure.baseline == expected
    assert np.isnan(judged.select([]).agreement().figure.baseline)


def test_pairing_finds_a_difference_that_separate_intervals_would_hide():
    data = pairs(400)

    def right_in(count):
        rewards = np.zeros(800)
        rewards[data.response] = np.where(np.arange(400) < count, 1, -1)
        return JudgmentSet(PAIRS, data, rewards)

    figure, lead = right_in(280).against(right_in(264))
    assert (figure.value, figure.baseline, lead.value) == (0.7, 0.66, 0.04)
    assert lead.interval == pytest.approx(stats.binomtest(16, 400).proportion_ci(), abs=0.004)


def test_probes_cost_a_bounded_number_of_sequences():
    scored = []
    run_probes(pairs(), lambda each: scored.extend(each) or counts_words(each), 5)
    assert len(scored) == 5 * 17
    assert len({text_of(each.prompt) for each in scored}) == 5
