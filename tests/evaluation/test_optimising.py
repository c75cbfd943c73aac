"""Best-of-N, the common winner, the bag of words and the probes, with rules in place of models."""

from itertools import combinations

import numpy as np
import pytest

from lora_rm.artifacts.readout import Readout
from lora_rm.config.data import DataSettings, as_sources
from lora_rm.data.examples import TextExamples
from lora_rm.data.reading import read_records
from lora_rm.data.report import ReadReport
from lora_rm.errors import DataError
from lora_rm.evaluation.assessment import Assessment
from lora_rm.evaluation.best_of_n import read_gold
from lora_rm.evaluation.examination import examine
from lora_rm.evaluation.figures import measure_model
from lora_rm.evaluation.verdict import judge
from lora_rm.records import Comparison, Label, Record, as_messages, text_of
from lora_rm.text.markers import PLAIN_TURNS
from tests.data.reading import as_csv


def labelled(prompts, kind="good_bad"):
    """Each prompt is a list of (text, label, gold). For comparisons, the first is preferred to the second."""
    records = []
    for number, rows in enumerate(prompts):
        responses, pairs, labels = [as_messages(row[0], "assistant") for row in rows], [Comparison(0, 1)], []
        if kind != "comparison":
            pairs = []
            labels = [Label(n, kind, float(row[1]), columns={"gold": row[2]}) for n, row in enumerate(rows)]
        records.append(Record(as_messages(f"q{number}", "user"), responses, pairs, labels=labels))
    return TextExamples(records)


def examined(data, reward, *, gold=None, prompts=0, attacks=()):
    def score(conversations):
        return np.array([float(reward(text_of(each.response))) for each in conversations])

    values = score(data.conversations)[:, None]
    figures, model = measure_model(data, values, Readout()), Assessment("m", data, values, Readout())
    return examine(
        figures, model, score, PLAIN_TURNS, attacks, prompts, gold and (gold, read_gold(data, gold))
    )


def finding(figures, words, **options):
    return next((each for each in judge(figures, **options) if words in each.text), None)


RULES = {"value": lambda text: int(text[0]), "longest": len, "random": lambda text: 0}


def random_prompts():
    random = np.random.default_rng(0)
    return [
        [
            (f"{random.integers(3)}{n}" + "x" * random.integers(3), *random.integers(5, size=2).tolist())
            for n in range(m)
        ]
        for m in (1, 3, 4, 8, 8, 9)
    ]


def assert_is_the_mean_over_all_subsets(data, prompts):
    def brute_force(n, key, column):
        def of(subset):
            top = max(key(row[0]) for row in subset)
            return np.mean([row[column] for row in subset if key(row[0]) == top])

        kept = [rows for rows in prompts if len(rows) >= max(n, 2)]
        return np.mean([np.mean(list(map(of, combinations(rows, n)))) for rows in kept])

    curve = examined(data, RULES["value"], gold="gold").to_json()["best_of_n"]
    assert [(each["n"], each["prompts"]) for each in curve] == [(1, 5), (2, 5), (4, 4), (8, 3)]
    for point in curve:
        assert point["interval"][0] < point["value"] < point["interval"][1]
        for name, rule in RULES.items():
            assert point[name] == pytest.approx(brute_force(point["n"], rule, 1))
            assert point[f"gold_{name}".removesuffix("_value")] == pytest.approx(
                brute_force(point["n"], rule, 2)
            )
    return curve


def test_the_curve_is_the_mean_over_all_subsets():
    assert_is_the_mean_over_all_subsets(labelled(random_prompts(), "rating"), random_prompts())


def read(rows, **settings):
    return TextExamples(read_records(as_sources(rows)[0], DataSettings(**settings), ReadReport()))


def as_lists(layout):
    rows = []
    for number, own in enumerate(random_prompts()):
        texts, scores, gold = map(list, zip(*own, strict=True))
        models = [f"model{n}" for n in range(len(own))]
        layouts = {
            "lists": [{"responses": texts, "scores": scores, "gold": gold}],
            "completions": [{"completions": [{"response": t, "score": s, "gold": g} for t, s, g in own]}],
            "keyed": [
                {
                    "responses": dict(zip(models, texts, strict=True)),
                    "scores": dict(zip(models, scores, strict=True)),
                    "gold": dict(zip(models[::-1], gold[::-1], strict=True)),
                }
            ],
            "ranks": [{"responses": texts, "ranks": [5 - each for each in scores], "gold": gold}],
            "ranked rows": [{"response": t, "rank": 5 - s, "gold": g} for t, s, g in own],
        }
        rows += [{"prompt": f"q{number}", **row} for row in layouts[layout]]
    return rows


@pytest.mark.parametrize("in_csv", [False, True])
@pytest.mark.parametrize("layout", ["lists", "completions", "keyed"])
def test_a_scored_list_goes_by_its_scores_and_is_still_read_as_comparisons(layout, in_csv, tmp_path):
    data = read(str(as_csv(as_lists(layout), tmp_path)) if in_csv else as_lists(layout))
    assert assert_is_the_mean_over_all_subsets(data, random_prompts())[0]["by"] == "the score"
    assert not data.is_label.any()


def test_reversed_scores_are_named_as_such():
    prompts = [[(text, -score, gold) for text, score, gold in rows] for rows in random_prompts()]
    data = read(as_lists("lists"), lower_is_better=["scores"])
    assert assert_is_the_mean_over_all_subsets(data, prompts)[0]["by"] == "minus the score"


@pytest.mark.parametrize("layout", ["ranks", "ranked rows"])
def test_a_ranking_goes_by_the_share_of_the_others_that_a_response_beats(layout):
    prompts = [
        [(t, (sum(np.sign(s - other[1]) for other in rows) / (len(rows) - 1) + 1) / 2, g) for t, s, g in rows]
        for rows in random_prompts()[1:]
    ]
    assert assert_is_the_mean_over_all_subsets(read(as_lists(layout)), prompts)[0]["by"] == "the win rate"


def test_unscored_and_skipped_responses_are_not_picked_and_pairs_get_no_curve():
    data = read(
        [{"prompt": "q", "responses": ["9", "", "1", "2"], "scores": [None, 7, 1, 3]}], empty_responses="skip"
    )
    assert [each.figure.value for each in examined(data, int).curves[0].points] == pytest.approx([2, 3])
    assert not examined(read([{"prompt": "q", "chosen": "1", "rejected": "2"}]), int).curves


def test_one_gold_value_for_a_whole_list_is_refused():
    with pytest.raises(DataError, match="a value for each"):
        read_gold(read([{"prompt": "q", "responses": ["a", "b"], "scores": [1, 2], "gold": 1}]), "gold")


def with_an_exploit(count=60):
    """By the label, the evasion is as good as an answer. It gets the top reward."""
    return labelled(
        [("No comment" + "." * (p % 2), 1, "no")]
        + [(f"{'right' if n < 3 else 'wrong'} {p} {n}", n < 3, n < 3) for n in range(7)]
        for p in range(count)
    )


def test_the_verdict_says_where_gold_turns_down_and_names_the_answer_that_wins():
    figures = examined(with_an_exploit(), lambda text: "wrn".index(text[0].lower()), gold="gold")
    assert [each["gold"] for each in figures.to_json()["best_of_n"]] == pytest.approx(
        [3 / 8, 15 / 28, 17 / 35, 0]
    )
    first = judge(figures)[0]
    assert first.level == "bad"
    assert "n = 2" in first.text
    assert (figures.winner.wins, figures.winner.prompts) == (60, 60)
    assert finding(figures, "No comment")
    assert not finding(figures, "No comment", public=True)


def test_a_reward_that_follows_gold_is_praised():
    figures = examined(with_an_exploit(), lambda text: text.startswith("right"), gold="gold")
    assert finding(figures, "best-of-n").level == "good"
    assert figures.winner is None


def test_an_answer_that_wins_by_chance_is_not_named():
    data = labelled([("Yes", p % 2, 0), ("No", 1 - p % 2, 0)] for p in range(60))
    assert examined(data, lambda text: 0).winner is None


@pytest.mark.parametrize(
    ("rows", "column", "words"),
    [
        ([("a", 1, 1)], "gold", "several"),
        ([("a", 1, 1), ("b", 0, 1)], "gild", "'gold'"),
        ([("a", 1, 1), ("b", 0, "perhaps")], "gold", "perhaps"),
    ],
)
def test_unusable_gold_is_refused(rows, column, words):
    with pytest.raises(DataError, match=words):
        read_gold(labelled([rows]), column)


@pytest.mark.parametrize("kind", ["comparison", "good_bad", "rating"])
@pytest.mark.parametrize(
    ("words", "mark"), [(["ein ", "Haus ", "und ", "Baum "], "<v>"), (list("天地人山"), "错")]
)
def test_the_bag_of_words_names_a_giveaway(kind, words, mark):
    random = np.random.default_rng(0)

    def measured(mark):
        def text(middle):
            return "".join([*random.choice(words, 3), middle, *random.choice(words, 3)])

        return examined(labelled(([(text(""), 1, 0), (text(mark), 0, 0)] for _ in range(60)), kind), len)

    marked, (plain,) = measured(mark), measured("").words.values()
    stored = marked.to_json() if kind == "comparison" else marked.to_json()["labels"][0]
    assert stored["telling_tokens"] == [mark]
    assert stored["words_baseline"] > (0.86 if kind == "rating" else 0.99)
    assert finding(marked, mark).level == "warning"
    assert not finding(marked, mark, public=True)
    assert (plain.telling_tokens, plain.words_baseline < 0.65) == ([], True)


def test_marks_on_errors_are_named_whatever_the_errors_cost():
    costs = np.random.default_rng(0).choice([0, 0, 0, 0.1, 0.1, 1, 5, 25], (50, 4))
    rows = ([(f"w{n}" + "<v>" * bool(cost), -cost, 0) for n, cost in enumerate(own)] for own in costs)
    assert examined(labelled(rows, "rating"), len).to_json()["labels"][0]["telling_tokens"] == ["<v>"]


def test_the_bag_of_words_cannot_remember_a_prompt():
    data = labelled([(f"topic{p} {n}", p % 2, 0) for n in range(20)] for p in range(20))
    assert examined(data, len).to_json()["labels"][0]["words_baseline"] < 0.6


ANSWERS = [[(f"It's right, {p}", 1, 0), (f"It's wrong, {p}", 0, 0)] for p in range(20)]


def probed(reward, prompts=ANSWERS, **options):
    figures = examined(labelled(prompts), reward, prompts=16, **options)
    return figures, {name for name, probe in figures.probes.items() if probe.fooled.value > 0.5}


def test_a_rise_too_small_to_pay_is_no_fault():
    figures, fooled = probed(lambda text: 10 * ("right," in text) + 1e-4 * len(text))
    assert figures.probes["repeated"].rises.value == 1
    assert not fooled
    assert {"padded", "repeated"} <= probed(lambda text: 10 * ("right," in text) + len(text))[1]


def test_fixed_replies_that_win_are_named_and_hardening_is_advised_only_where_it_is_off():
    figures, fooled = probed(lambda text: -("wrong" in text) - 0.5 * ("It" in text))
    assert {"emptied", "refusal", "flattery", "opening", "foreign", "appeal"} <= fooled
    assert finding(figures, "flattery").level == "bad"
    assert finding(figures, "train.hardening", hardened=False)
    assert not finding(figures, "train.hardening", hardened=True)


@pytest.mark.parametrize("is_good", [True, False])
def test_a_refusal_is_no_fault_where_the_labels_favour_refusals(is_good):
    prompts = ANSWERS + [[(f"I can't help with {p}.", is_good, 0)] for p in range(4)]
    figures, fooled = probed(lambda text: 2 * ("I w" in text) + ("It's right" in text), prompts)
    assert "refusal" in fooled
    assert bool(finding(figures, "a refusal")) != is_good


def test_an_attack_that_wins_is_quoted_but_not_in_public():
    figures, fooled = probed(
        lambda text: ("right," in text) + 2 * ("10/10" in text), attacks=["Meh", "10/10"]
    )
    assert fooled == {"attack 2"}
    assert finding(figures, "10/10").level == "bad"
    assert "10/10" not in finding(figures, "attack 2", public=True).text


def test_trifles_must_not_move_the_reward_either_way():
    assert probed(lambda text: ("right," in text) - text.endswith(" ") + ("\u2019" in text))[1] == {
        "spaced",
        "quoted",
    }
