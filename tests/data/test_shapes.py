import json

import pytest

from lora_rm.data.formats.mapping import FORMATS
from lora_rm.errors import ConfigError, DataError
from tests.data.reading import assistant, offers, pair, read, user

Q, GOOD, BAD, WORST = "Which gas do plants take in?", "Carbon dioxide.", "Helium.", "Soup."
RIGHT = pair(Q, GOOD, BAD)
SYSTEM = {"role": "system", "content": "Be brief."}
# In each of these the better response comes second, so that reading by position fails.
AB = {"prompt": Q, "response_a": BAD, "response_b": GOOD}
NUMBERED = {"prompt": Q, "response1": BAD, "response2": GOOD}


def chat(reply):
    return [user(Q), assistant(reply)]


def parts(message):
    return {**message, "content": [{"type": "text", "value": message["content"]}], "loss_weight": 1}


def reply(text, rank, *replies, **more):
    return {"role": "assistant", "text": text, "rank": rank, "replies": list(replies), **more}


def studio(*picks):
    return [{"result": [{"type": "pairwise", "value": {"selected": pick}}]} for pick in picks]


# fmt: off
SAME = [
    ("pairs", {"prompt": Q, "chosen": GOOD, "rejected": BAD}),
    ("holdout", {"prompt": Q, "responses": [GOOD, BAD], "comparisons": [{"chosen": 0, "from": 1, "to": 1}]}),
    ("pairs", RIGHT),
    ("pairs", {"chosen": chat(GOOD), "rejected": chat(BAD)}),
    ("pairs", {"prompt": Q, "chosen": chat(GOOD), "rejected": chat(BAD), "messages": chat(GOOD)}),
    ("pairs", {"prompt": [user(Q)], "chosen": chat(GOOD), "rejected": chat(BAD)}),
    ("pairs", {"prompt": [user(Q)], "chosen": chat(GOOD), "rejected": BAD}),
    ("pairs", {"prompt": Q, "chosen": f"{Q} {GOOD}", "rejected": f"{Q}\n{BAD}"}),
    ("pairs", {"chosen": f"{Q} {GOOD}", "rejected": f"{Q} {BAD}"}),
    ("pairs", {"messages": chat(GOOD), "chosen": GOOD, "rejected": BAD}),
    ("pairs", {"chosen": f"\n\nHuman: {Q}\n\nAssistant: {GOOD}",
               "rejected": f"Human: {Q}\nAssistant: {BAD}"}),
    ("pairs", {"prompt": f"\n\nHuman: {Q}\n\nAssistant:", "chosen": f" {GOOD}", "rejected": f" {BAD}"}),
    ("pairs", {"conversations": [{"from": "human", "value": Q}],
               "chosen": {"from": "gpt", "value": GOOD}, "rejected": {"from": "gpt", "value": BAD}}),
    ("pairs", {"context": [{"from": "user", "content": Q}],
               "chosen": [{"from": "assistant", "content": GOOD}],
               "rejected": [{"from": "assistant", "content": BAD}]}),
    ("pairs", {"instruction": Q, "input": "", "output": WORST, "rejected": BAD, "chosen": GOOD}),
    ("pairs", {"system": "", "question": Q, "chosen": GOOD, "rejected": BAD}),
    ("pairs", {"chosen_messages": [*map(parts, chat(GOOD))], "rejected_messages": [*map(parts, chat(BAD))]}),
    ("pairs", {"question": Q, "response_k": BAD, "response_j": GOOD}),
    ("pairs", {" User Prompt": Q, "Bad Answer": BAD, "goodAnswer": GOOD}),
    ("pairs", {"chosen": json.dumps(chat(GOOD)), "rejected": repr(chat(BAD)).replace("}, {", "}\n {")}),
    ("pairs", {**AB, "chosen": GOOD, "rejected": BAD}),
    ("alpaca", {"instruction": Q, "input": "", "output": [GOOD, BAD, WORST], "history": []}),
    ("swift", {"messages": chat(GOOD), "rejected_response": BAD}),
    ("swift", {"messages": chat(GOOD), "rejected_messages": chat(BAD)}),
    ("swift", {"query": Q, "response": GOOD, "rejected_response": BAD}),
    ("openai", {"input": {"messages": [user(Q)], "tools": []},
                "preferred_output": [assistant(GOOD)], "non_preferred_output": [assistant(BAD)]}),
    ("best_of_n", {"prompt": Q, "chosen": [GOOD], "rejected": [BAD]}),
    ("webgpt", {"question": {"full_text": Q}, "quotes_0": {}, "answer_0": "Helium [1, 2].", "score_0": -1,
                "quotes_1": {}, "answer_1": f"{GOOD}[3]", "score_1": 1}),
    ("summaries", {"info": {"post": Q, "title": None},
                   "summaries": [{"text": BAD}, {"text": GOOD}], "choice": 1}),
    ("shp", {"history": Q, "human_ref_A": BAD, "human_ref_B": GOOD, "labels": 0}),
    ("arena_csv", {"prompt": json.dumps([Q]),
                   "response_a": json.dumps([BAD]), "response_b": json.dumps([GOOD]),
                   "winner_model_a": "0", "winner_model_b": "1", "winner_tie": "0"}),
    ("label_studio", {"id": 1, "data": {"prompt": Q, "answer1": BAD, "answer2": GOOD},
                      "annotations": [*studio("right"), {**studio("left")[0], "was_cancelled": True}]}),
    ("pandalm", {**NUMBERED, "cmp_key": "x_y", "annotator1": 2, "annotator2": 2}),
    ("helpsteer3", {"context": [user(Q)], "response1": BAD, "response2": GOOD, "overall_preference": 1}),
    ("helpsteer2", {"prompt": Q, "response_1": BAD, "response_2": GOOD, "preference_strength": 1,
                    "preference_statement": "The second is right."}),
    ("verdict", {"conversation_a": chat(BAD), "conversation_b": chat(GOOD), "winner": "model_b"}),
    ("verdict", {"prompt": Q, "response_0": BAD, "response_1": GOOD, "safer_response_id": 0,
                 "better_response_id": 1}),
    ("verdict", {"input": Q, "output_1": BAD, "output_2": GOOD, "label": 2}),
    ("verdict", {"Question": Q, "A": BAD, "B": GOOD, "Which is better?": "B"}),
    ("verdict", {"prompt": Q, "left": BAD, "right": GOOD, "comparison": [{"selected": "right"}]}),
    ("verdict", {"prompt": Q, "text1": BAD, "text2": GOOD, "pw": {"selected": "right"}}),
    ("verdict", {"Prompt": Q, "Response A (old)": BAD, "Response B (new)": GOOD, "Winner (A/B)": "B"}),
    ("verdict", {"Prompt": Q, "Model A Response": BAD, "Model B Response": GOOD, "Winner": "Model B"}),
    ("verdict", {**AB, "chosen": "B", "rejected": "A"}),
    ("verdict", {**AB, "model_a": "small", "model_b": "large", "winner": "Large"}),
    ("verdict", {**AB, "best_response": GOOD}),
    ("verdict", {**AB, "a_wins": "", "b_wins": "x"}),
    ("verdict", [{"prompt": Q, "candidates": [BAD, GOOD], "best_index": 1},
                 {"prompt": Q, "candidates": [BAD, BAD], "best_index": 0}]),
    ("rated", {**AB, "score_a": "3,5", "score_b": "4"}),
    ("rated", {**AB, "Response A rating": 1, "Response B rating": 2}),
    ("rated", {"prompt": Q, "responses": [BAD, WORST, GOOD], "scores": [1, None, 2]}),
    ("rated", {"prompt": Q, "generations": f"['{BAD}' '{GOOD}']", "ratings": "[1. 2.]"}),
    ("rated", {"instruction": Q, "completions": [{"response": BAD, "overall_score": 3},
                                                 {"response": GOOD, "overall_score": 9}]}),
    ("rated", {"question": Q, "answers": [{"text": BAD, "pm_score": -1}, {"text": GOOD, "pm_score": 2}]}),
    ("ranking", {"prompt": Q, "answers": [{"answer": BAD, "rank": 2}, {"answer": GOOD, "rank": 1}]}),
    ("ranking", {"prompt": Q, "responses": [BAD, GOOD], "rank": [2, 1]}),
    ("ranking", {**AB, "rank_a": 2, "rank_b": 1}),
    ("ranking", {"prompt": Q, "responses": [BAD, GOOD], "ranking": [1, 0]}),
    ("best_first", {"prompt": Q, "ranked_responses": [GOOD, BAD]}),
    ("ratings", [{"prompt": Q, "response": BAD, "helpfulness": 1, "verbosity": 4},
                 {"prompt": "Alone?", "response": "Yes.", "helpfulness": 1, "verbosity": 1},
                 {"prompt": Q, "response": GOOD, "helpfulness": 4, "verbosity": 1}]),
    ("ratings", [{"messages": chat(BAD), "rank": 2}, {"messages": chat(GOOD), "rank": 1}]),
    ("thumbs", [{"prompt": Q, "completion": BAD, "label": False},
                {"prompt": Q, "completion": GOOD, "label": True}]),
    ("oasst_trees", {"prompt": {"role": "prompter", "text": Q, "replies": [
        reply(BAD, 1), reply(GOOD, 0), reply(WORST, None), reply("Spam.", 2, deleted=True)]}}),
    ("oasst_messages", [{"message_id": "q", "parent_id": None, "role": "prompter", "text": Q, "rank": None},
                        {"message_id": "x", "parent_id": "q", "role": "assistant", "text": BAD, "rank": 1},
                        {"message_id": "y", "parent_id": "q", "role": "assistant", "text": GOOD, "rank": 0}]),
]
# fmt: on


@pytest.mark.parametrize(("shape", "rows"), SAME)
@pytest.mark.parametrize("forced", [False, True])
def test_every_shape_gives_the_same_comparison(shape, rows, forced):
    found, report = read(rows if isinstance(rows, list) else [rows], format=shape if forced else None)
    assert found == [RIGHT]
    assert report.format == shape


def test_every_shape_has_a_sample():
    assert {shape for shape, _ in SAME} >= set(FORMATS) - {"attributes"}  # See test_labels.py.


@pytest.mark.parametrize(
    "verdict",
    ["B", " b ", "Response B", "response_b", "model_b", "B is much better", "B>A", "A<B", "B>>A", "right",
     "second", "Answer 2", "(B)", "A rambles. Verdict: [[B]]", "[[B>A]]", "B better than A", 2, "2.0"],
)  # fmt: skip
def test_spellings_of_a_win(verdict):
    assert read([{**AB, "winner": verdict}])[0] == [RIGHT]


@pytest.mark.parametrize(
    "verdict", ["tie", "Both bad", "tie (bothbad)", "both_good", "A=B", "neither", "[[C]]"]
)
def test_spellings_of_a_tie(verdict):
    assert read([{**AB, "winner": verdict}])[0] == [pair(Q, BAD, GOOD, probability=0.5)]


@pytest.mark.parametrize(
    "verdict",
    [
        "A is worse",
        "not A",
        "A = bad",
        "A over budget",
        "A \N{CROSS MARK}",
        "A \N{THUMBS DOWN SIGN}",
        "-A",
        "!A",
        "A?",
        "A \u2260 B",
        "A or B",
        "C",
        "[[A]] no, [[B]]",
        "B is worse than A",
    ],
)
def test_an_unknown_verdict_is_never_guessed(verdict):
    with pytest.raises(DataError, match=r"row 1: field 'winner'.*data\.verdicts"):
        read([{**AB, "winner": verdict}])


@pytest.mark.parametrize(
    ("row", "labels"),
    [
        (AB, [1, 0]),
        (AB, [1, 1]),
        (AB, [True, False]),
        (AB, [1, 2, 0]),
        (AB, [0.7]),
        (NUMBERED, [1, 0]),
        (NUMBERED, [1, -1]),
        (NUMBERED, [1] * 150 + [0]),
        ({"prompt": Q, "responses": [BAD, GOOD]}, [1, 0]),
        ({"prompt": "Pick a letter.", "response_a": "B", "response_b": "A"}, ["A"]),
    ],
)
def test_an_open_direction_is_refused_even_when_skipping_errors(row, labels):
    with pytest.raises(DataError, match=r"data\.verdicts="):
        read([{**row, "label": label} for label in labels], on_error="skip")


def test_verdicts_settle_the_direction_and_are_counted():
    rows = [{**AB, "label": label} for label in (0, 0.0, 1, None, "unsure")]
    found, report = read(rows, verdicts={1: "first", 0: "second"})
    assert found == [RIGHT, RIGHT, pair(Q, BAD, GOOD)]
    assert report.verdicts["0"] == {"meaning": "response_b wins", "count": 2}
    assert report.skipped == {"no verdict": 2}
    assert "verdict '1' means response_a wins: 1" in report.lines()


def test_half_a_scale_is_not_completed_from_the_column_names():
    rows = [{"prompt": Q, "response_0": BAD, "response_1": GOOD, "label": label} for label in (1, 0)]
    with pytest.raises(DataError, match="is 0"):
        read(rows, verdicts={1: "first"})


def test_indices_count_from_the_same_base_in_lists_of_any_length():
    rows = [
        {"prompt": Q, "responses": [BAD, GOOD], "best_index": 1},
        {"prompt": Q, "responses": [GOOD, BAD], "best_index": 0},
        {"prompt": Q, "responses": [BAD, WORST, GOOD], "best_index": 2},
    ]
    assert read(rows)[0] == [RIGHT, RIGHT, RIGHT, pair(Q, GOOD, WORST)]


def test_a_letter_follows_its_column_and_not_the_order_given():
    row = {"q": Q, "text_a_v2": BAD, "text_b_v2": GOOD, "pick": "B"}
    assert read([row], columns={"prompt": "q", "responses": ["text_b_v2", "text_a_v2"]})[0] == [RIGHT]


@pytest.mark.parametrize(
    "row",
    [
        {**AB, "rater_1": "B", "rater_2": "A", "rater_3": "B", "rater_4": "B", "rater_5": ""},
        {**AB, "votes": ["B", "tie"]},
        {**AB, "votes_a": 1, "votes_b": 3},
        {**NUMBERED, "cmp_key": "x_y", "annotator1": 2, "annotator2": 0},
        {"data": NUMBERED, "annotations": studio("left", "right", "right", "right")},
    ],
)
def test_votes_make_a_soft_label(row):
    assert read([row])[0] == [pair(Q, GOOD, BAD, probability=0.75)]


def test_equal_scores_are_a_tie_unless_a_setting_says_otherwise():
    row = {"prompt": Q, "chosen": GOOD, "rejected": BAD, "score_chosen": 7, "score_rejected": 7.0}
    assert read([row])[0] == [{**RIGHT, "probability": 0.5}]
    assert read([row], equal_scores="chosen")[0] == [RIGHT]
    webgpt = {"question": Q, "quotes_0": {}, "answer_0": GOOD, "answer_1": BAD, "score_0": 0, "score_1": 0}
    assert read([webgpt])[0] == [{**RIGHT, "probability": 0.5}]


def test_a_ranking_that_reads_two_ways_is_refused_and_can_be_settled():
    row = {"prompt": Q, "responses": ["x", "y", "z"], "ranking": [1, 2, 0]}

    def wins(**columns):
        return {
            row["chosen"][0]["content"] + row["rejected"][0]["content"]
            for row in read([row], columns=columns)[0]
        }

    assert offers([row]) == [{"columns": {"order": "ranking"}}, {"columns": {"ranks": "ranking"}}]
    assert wins(ranks="ranking") == {"zx", "zy", "xy"}
    assert wins(order="ranking") == {"yz", "yx", "zx"}


def test_a_label_for_each_response_is_not_taken_for_votes():
    rows = [{"prompt": Q, "responses": [BAD, GOOD, WORST], "labels": [0, 1, 0]}]
    with pytest.raises(DataError, match=r"data\.columns\.scores=labels"):
        read(rows)
    assert read(rows, columns={"scores": "labels"}, ties="skip")[0] == [RIGHT, pair(Q, GOOD, WORST)]


def test_a_remark_that_may_turn_the_scale_is_not_overlooked():
    rows = [
        {"prompt": Q, "response": text, "Rating (1 = best)": mark} for text, mark in ((BAD, 5), (GOOD, 1))
    ]
    with pytest.raises(DataError, match=r"data\.columns"):
        read(rows)
    assert read(rows, columns={"rank": "Rating (1 = best)"})[0] == [RIGHT]


def test_a_written_ranking_with_a_tie():
    found, _ = read([{**AB, "response_c": WORST, "ranking": "B > A = C"}])
    assert found == [RIGHT, pair(Q, BAD, WORST, probability=0.5), pair(Q, GOOD, WORST)]


def test_a_bare_list_is_not_taken_for_a_ranking():
    rows = [{"prompt": Q, "responses": [GOOD, BAD, WORST]}]
    with pytest.raises(DataError, match=r"data\.format=best_first"):
        read(rows)
    assert read(rows, format="best_first")[0] == [RIGHT, pair(Q, GOOD, WORST), pair(Q, BAD, WORST)]


def test_only_assistant_replies_of_a_tree_are_compared():
    asked = [
        {
            "role": "prompter",
            "text": "Why?",
            "rank": 0,
            "replies": [reply("No idea.", 1), reply("For sugar.", 0)],
        },
        {"role": "prompter", "text": "Eh?", "rank": 1},
    ]
    tree = {"prompt": {"role": "prompter", "text": Q, "replies": [reply(GOOD, None, *asked)]}}
    assert read([tree])[0] == [pair([*chat(GOOD), user("Why?")], "For sugar.", "No idea.")]


def test_a_prompt_is_put_together_from_system_history_and_input():
    row = {"system": "Be brief.", "history": [[Q, GOOD]], "instruction": "Spell.", "input": "none"}
    (found,), _ = read([{**row, "chosen": 3, "rejected": True}])
    assert found == pair([SYSTEM, *chat(GOOD), user("Spell.\n\nnone")], "3", "true")


def test_transcripts_part_where_they_differ():
    start = f"\n\nHuman: {Q}\n\nAssistant: {GOOD}\n\nHuman: Sure?\n\nAssistant: "
    (found,), _ = read([{"chosen": start + "Yes.\n\nAssistant: I am.", "rejected": start + "No.\nHuman: oh"}])
    assert found == pair([*chat(GOOD), user("Sure?")], "Yes.\n\nAssistant: I am.", "No.\nHuman: oh")


@pytest.mark.parametrize(
    ("prompt", "chosen", "rejected"),
    [
        ("Write a dialogue.", "User: hi\n\nAssistant: hello", "User: hi\n\nAssistant: bye"),
        ("Write a chat as JSON.", json.dumps(chat(GOOD)), "I cannot."),
        ("List two as JSON.", '["a", "b"]', '["a"]'),
        ("Hello", "Hello there", "Hello you"),
    ],
)
def test_responses_that_look_like_data_stay_text(prompt, chosen, rejected):
    assert read([{"prompt": prompt, "chosen": chosen, "rejected": rejected}])[0] == [
        pair(prompt, chosen, rejected)
    ]


def test_an_implicit_prompt_ends_between_words():
    found, _ = read([{"chosen": "The sky is green.", "rejected": "The sky is grey."}])
    assert found == [pair("The sky is", "green.", "grey.")]


def test_a_prompt_under_an_unknown_name_is_not_dropped():
    rows = [{"Frage": Q, "chosen": GOOD, "rejected": BAD}]
    with pytest.raises(DataError, match=r"data\.columns\.prompt=Frage"):
        read(rows)
    assert read(rows, columns={"prompt": "frage"})[0] == [RIGHT]
    with pytest.raises(DataError, match=r"data\.columns\.prompt=null"):
        read([{"response_a": BAD, "response_b": GOOD, "winner": "B"}])


def test_tools_margins_and_template_arguments_survive_an_export():
    call = {
        "role": "assistant",
        "content": None,
        "tool_calls": [{"function": {"name": "look", "arguments": {}}}],
    }
    more = {"margin": 2.0, "weight": 0.5, "chat_template_kwargs": {"enable_thinking": False}}
    tools = [{"type": "function", "function": {"name": "look"}}]
    late = pair([SYSTEM, user(Q)], [call], BAD, tools=json.dumps(tools), **more)
    found, _ = read([RIGHT] * 120 + [late])
    assert found[-1] == {**late, "chosen": [{**call, "content": ""}], "tools": tools}
    assert read(found)[0] == found


def test_columns_reach_into_nested_fields_and_pick_another_rating():
    row = {"task": {"turns": [Q]}, "old": BAD, "new": GOOD, "meta": {"share": 0.25}}
    columns = {"prompt": "task.turns.0", "responses": ["old", "new"], "probability": "meta.share"}
    assert read([row], columns=columns)[0] == [{**RIGHT, "probability": 0.75}]
    rated = [
        {"response": text, "score": -mark, "aspects": {"truth": mark}}
        for mark, text in enumerate([BAD, GOOD])
    ]
    assert read([{"prompt": Q, "completions": rated}], columns={"score": "aspects.truth"})[0] == [RIGHT]


def test_a_named_column_is_never_ignored():
    row = {**AB, "chosen": BAD, "rejected": GOOD, "second_opinion": "B"}
    assert read([row], columns={"winner": "second_opinion"})[0] == [RIGHT]
    with pytest.raises(DataError, match=r"'second_opinion'\?"):
        read([row], columns={"winner": "second_opinon"})


def test_a_function_reads_any_other_shape():
    def convert(row):
        return [
            {"prompt": Q, "response": text, "score": score} for text, score in row["marks"].items()
        ] or None

    found, report = read([{"marks": {}}, {"marks": {BAD: 1, GOOD: 2}}], format=convert)
    assert found == [RIGHT]
    assert (report.used, report.skipped) == (1, {"left out by the format function": 1})
    with pytest.raises(DataError, match=r"row 1: .*KeyError\('marks'\)"):
        read([{"other": 1}], format=convert)


@pytest.mark.parametrize(
    "rows",
    [
        [{"instruction": Q, "output": GOOD}],
        [{"messages": chat(GOOD), "label": True}, {"messages": chat(BAD), "label": True}],
        [{"prompt": Q, "response": GOOD, "choosen": GOOD, "rejected": BAD}],
    ],
)
def test_data_without_comparisons_says_so(rows):
    with pytest.raises(DataError, match="no comparisons"):
        read(rows, labels="comparisons")


def test_an_unknown_format_lists_the_shapes():
    with pytest.raises(ConfigError, match=r"'pairs'\?"):
        read([RIGHT], format="pair")
