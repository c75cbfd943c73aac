"""From the judge's reply to its verdict. A reply that does not clearly end in one is never guessed at."""

import math
import re
from dataclasses import dataclass
from typing import Any

from lora_rm.labelling.questions import Question

_REASON_CHARACTERS = 2000
_WORD = re.compile(r"[^\W_]+")
_SENTENCE_END = re.compile(r"\n|[.!?]\W*\s")
_QUOTE = re.compile(r"""["'`\u00ab\u00bb\u2018-\u201f]|^\s*>""")
# As in "B is better than A" and "I cannot say yes or no".
_NO_VERDICT_FOLLOWS = frozenset(
    ("than", "over", "to", "of", "in", "unlike", "beats", "versus", "vs", "or", "nor", "and", "not")
)


@dataclass(frozen=True)
class Answer:
    chance: float | None = None
    """That the response is good, or that the first of two is better."""
    reason: str = ""
    problem: str = ""
    """Why there is no chance."""


def read_answer(choice: dict[str, Any], question: Question) -> Answer:
    """`choice` is one of a chat completion's `choices`."""
    message, ending = choice["message"], choice.get("finish_reason")
    content = message.get("content") or ""
    if isinstance(content, list):
        content = "".join(part.get("text", "") for part in content)
    thoughts, _, reply = content.rpartition("</think>")
    thoughts = (
        message.get("reasoning_content") or message.get("reasoning") or thoughts.removeprefix("<think>")
    )
    # A reasoning model may give its reasons apart, and reply with the one word.
    reason = reply if len(reply.split()) > 1 else f"{thoughts}\n{reply}"
    reason = (message.get("refusal") or reason).strip()[-_REASON_CHARACTERS:]
    if ending == "length" or reply.lstrip().startswith("<think>"):
        return Answer(None, reason, "cut off")
    if ending == "content_filter" or message.get("refusal"):
        return Answer(None, reason, "refused")
    word = _last_word(reply, question)
    if word is None:
        return Answer(None, reason, "unreadable")
    tokens = (choice.get("logprobs") or {}).get("content") or []
    return Answer(_chance(word, tokens, question.words), reason)


def _last_word(reply: str, question: Question) -> str | None:
    found = list(_WORD.finditer(reply))
    if not found or found[-1][0].lower() not in question.words or "?" in reply[found[-1].end() :]:
        return None
    words, after = [each[0] for each in found], reply[found[-1].end() :]
    lead_in = _SENTENCE_END.split(reply[: found[-1].start()])[-1]
    before = [word for word in _WORD.findall(lead_in.lower()) if word not in ("response", "a")]
    if before and ":" not in lead_in[-4:] and (before[-1] in _NO_VERDICT_FOLLOWS or words[-1] == "a"):
        return None
    # How many of the last words must also stand in the judged text for them to be a quotation of it.
    is_marked = _QUOTE.search(after) or lead_in.lstrip().startswith(">")
    count = 1 if is_marked else 2 if len(before) > 1 else 3
    ending = f" {' '.join(words[-count:])} "
    is_copy = any(ending in f" {' '.join(_WORD.findall(text))} " for text in question.texts().values())
    return None if is_copy and len(words) >= count else words[-1].lower()


def _chance(word: str, tokens: list[dict[str, Any]], words: dict[str, float]) -> float:
    """The mean over the answers that could have stood in the last word's place, if the tokens tell them."""

    def spelled(token: dict[str, Any]) -> str:
        is_special = re.fullmatch(r"<.+>", token["token"])
        return "" if is_special else "".join(_WORD.findall(token["token"].lstrip("\u0120"))).lower()

    last = next(filter(spelled, reversed(tokens)), None)
    if word == "tie" or last is None or spelled(last) != word:
        return words[word]
    rivals = {each["token"]: each for each in [last, *(last.get("top_logprobs") or ())]}.values()
    odds = [(math.exp(each["logprob"]), words[spelled(each)]) for each in rivals if spelled(each) in words]
    total = sum(weight for weight, _ in odds)
    chance = sum(weight * value for weight, value in odds) / total if total else words[word]
    # A sampled word may be the less likely one. The label must still say what the reason says.
    return min(chance, 0.499) if words[word] == 0 else max(chance, 0.501)
