"""From the judge's reply to its verdict. A reply that does not clearly end in one is never guessed at."""

import math
import re
from dataclasses import dataclass
from typing import Any

from lora_rm.labelling.questions import Question

FAILED = "failed"
"""The problem of a call that brought no reply, as on a row that is too long."""
_REASON_CHARACTERS = 2000
_WORD = re.compile(r"[^\W_]+")
_SENTENCE_END = re.compile(r"\n|[.!]\W*?\s|\u3002|, (?=so )")
_QUOTE = re.compile(r"""["'`\u00ab\u00bb\u2018-\u201f]|^\s*>""")
_MARKUP = re.compile(r"</?(answer|verdict)>|<\|\w+\|>|\\(boxed|text\w*)|[*_#]")
# Only these may lead up to the verdict. Any other word could turn it round, as in "Violations: No".
_VERDICT = re.compile(
    r"(?:(?:so|therefore|thus|overall|the|my|final|answer|verdict|conclusion|decision|judge?ment|result|choice"
    r"|winner|better|one|response|is|it|s|i|prefer|choose|which|good|by|does|meets?|guideline) )*"
    r"(?:a (?=tie))?(\w+)(?: is better)?"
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
    reason = reason.encode(errors="replace").decode()  # No file can hold half of a character.
    if ending in ("length", "abort", "error") or reply.lstrip().startswith("<think>"):
        return Answer(None, reason, "cut off")
    if ending == "content_filter" or message.get("refusal"):
        return Answer(None, reason, "refused")
    word = _last_word(reply, question)
    if word is None:
        return Answer(None, reason, "unreadable")
    tokens = (choice.get("logprobs") or {}).get("content") or []
    return Answer(_chance(word, tokens, question.words), reason)


def _last_word(reply: str, question: Question) -> str | None:
    """The verdict, if the last sentence says nothing else and is no quotation of the judged text."""
    plain = re.sub(r":\s+", ": ", _MARKUP.sub(" ", reply))  # A line break after a colon ends no sentence.
    last = next(filter(_WORD.search, reversed(_SENTENCE_END.split(plain))), "")
    found = _VERDICT.fullmatch(_words(last).lower())
    if not found or found[1] not in question.words or last.rstrip().endswith("?"):
        return None
    # Without quotation marks, it takes three words in common to tell a copy from a coincidence.
    count = 1 if _QUOTE.search(plain[plain.rindex(last) :].replace("'s ", " ")) else 3
    ending = _words(reply).split()[-count:]
    is_copy = any(f" {' '.join(ending)} " in f" {_words(text)} " for text in question.texts().values())
    return None if is_copy and len(ending) == count else found[1]


def _words(text: str) -> str:
    return " ".join(_WORD.findall(text))


def _chance(word: str, tokens: list[dict[str, Any]], words: dict[str, float]) -> float:
    """The mean over the answers that could have begun where the last word did, if the tokens tell them."""

    def letters(token: dict[str, Any]) -> str:
        return re.sub(r"^<.+>$|[^a-z]", "", token["token"].lower())

    # A tokenizer may split an answer, as into "T" and "ie".
    rest, first = word, None
    for token in filter(letters, reversed(tokens)):
        if not rest.endswith(letters(token)):
            break
        rest, first = rest.removesuffix(letters(token)), token
    if word == "tie" or rest or first is None:
        return words[word]
    rivals = {each["token"]: each for each in [first, *(first.get("top_logprobs") or ())]}.values()
    odds = [
        (math.exp(rival["logprob"]), value)
        for rival in filter(letters, rivals)
        for answer, value in words.items()
        if answer.startswith(letters(rival)) and rival["logprob"] is not None
    ]
    total = sum(weight for weight, _ in odds)
    chance = sum(weight * value for weight, value in odds) / total if total else words[word]
    # A sampled word may be the less likely one. The label must still say what the reason says.
    return min(chance, 0.499) if words[word] == 0 else max(chance, 0.501)
