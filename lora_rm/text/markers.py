"""Find a chat template's turn markers, and escape them inside messages so that no text can forge a turn.

A zero-width space after the first character is enough: the tokenizer then reads the marker as text. A Jinja
preamble on the saved template does the same in plain transformers. It is removed on loading and made anew,
so a template's digest is the same with and without it.
"""

import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from os.path import commonprefix
from typing import Any

from lora_rm.errors import DataError
from lora_rm.records import Message
from lora_rm.text.adaptations import DEVELOPER_AS_SYSTEM, SAMPLE_TOOL, SYSTEM_AS_USER, Outline
from lora_rm.text.template import ChatTemplate

BREAK = "\N{ZERO WIDTH SPACE}"
PLAIN_TURNS = ("\n\nUser: ", "\n\nAssistant: ")
# A marker need not be a token of its own: [INST] is several in Llama 2.
_TAG = r"<[^<>\s]{1,40}>|\[/?[A-Za-z_]{1,30}\]"
# Many templates write an empty reasoning block into every reply.
_IN_REPLIES = re.compile(r"think|thought|reason|channel|tool.?call|function.?call", re.IGNORECASE)
# Generation also stops at, or pads with, tokens that neither the template nor the tokenizer's settings name.
_STOPS = re.compile(
    r"\W+(end.?of.?(text|turn|sentence)|eo[mst](_id)?|(\w+_)?pad(_id|ding)?)\W+", re.IGNORECASE
)
_BEFORE_RESULTS = re.compile(r"tool.?(respon|result)|observation", re.IGNORECASE)
_SAMPLE = "Zqz"
_NEVER = "ZqNeverz"
"""In place of what a template does not write."""

_PREAMBLE_START = (
    "{# lora_rm: turn markers inside a message stay text, and a reply's trailing end tokens are dropped. #}\n"
)
_PREAMBLE_END = "{# lora_rm: the model's own template follows. #}\n"
# As `Markers.tidied`.
_JINJA_TIDY = """\
{%- set lora_rm.value = messages[-1] if messages and messages[-1]['role'] == 'assistant' else {} -%}
{%- if lora_rm.value['content'] is string and not lora_rm.value['tool_calls'] -%}
  {%- set lora_rm.parts = lora_rm.value['content'].rpartition(REASONED) -%}
  {%- set lora_rm.answer = lora_rm.parts[2] -%}
  {%- if CALL not in lora_rm.answer -%}
    {%- if '`' not in lora_rm.answer and '{' not in lora_rm.answer -%}
      {%- set lora_rm.answer = lora_rm.answer | replace('\\u2018', "'") | replace('\\u2019', "'")
          | replace('\\u201c', '"') | replace('\\u201d', '"') -%}
    {%- endif -%}
    {%- set lora_rm.text = lora_rm.parts[0] + lora_rm.parts[1] + lora_rm.answer.rstrip() -%}
    {%- set messages = messages[:-1] + [dict(lora_rm.value, content=lora_rm.text)] -%}
  {%- endif -%}
{%- endif -%}
"""
_STRAIGHT_QUOTES = str.maketrans("\u2018\u2019\u201c\u201d", "''\"\"")
_PREAMBLE = re.compile(f"{re.escape(_PREAMBLE_START)}.*?{re.escape(_PREAMBLE_END)}", re.DOTALL)

# A macro can return only text, so this one leaves its result in `out.value`.
_JINJA_ESCAPE = """\
{%- macro lora_rm_escape(value, out) -%}
  {%- set own = namespace(parts=[]) -%}
  {%- if value is string -%}
    {%- set out.value = value REPLACEMENTS -%}
  {%- elif value is mapping -%}
    {%- for pair in value.items() -%}
      {{- lora_rm_escape(pair, out) -}}
      {%- set own.parts = own.parts + [out.value] -%}
    {%- endfor -%}
    {%- set out.value = dict(own.parts) -%}
  {%- elif value is iterable -%}
    {%- for item in value -%}
      {{- lora_rm_escape(item, out) -}}
      {%- set own.parts = own.parts + [out.value] -%}
    {%- endfor -%}
    {%- set out.value = own.parts -%}
  {%- else -%}
    {%- set out.value = value -%}
  {%- endif -%}
{%- endmacro -%}
{%- set lora_rm = namespace(messages=[], value=none) -%}
{%- for message in messages -%}
  {%- set lora_rm.value = message -%}
  {%- if message['role'] == 'assistant' and message['content'] is string -%}
    {%- for _ in message['content'] -%}
      {%- set text = lora_rm.value['content'].rstrip() -%}
      {%- if not text.endswith(ENDINGS) -%}{%- break -%}{%- endif -%}
      {%- for ending in ENDINGS if text.endswith(ending) -%}
        {%- set lora_rm.value = dict(message, content=text[:-(ending | length)]) -%}
        {%- break -%}
      {%- endfor -%}
    {%- endfor -%}
  {%- endif -%}
  {{- lora_rm_escape(lora_rm.value, lora_rm) -}}
  {%- set lora_rm.messages = lora_rm.messages + [lora_rm.value] -%}
{%- endfor -%}
{%- set messages = lora_rm.messages -%}
"""
_FIRST_AS_SYSTEM = """\
{%- if messages and messages[0]['role'] == ROLE -%}
  {%- set messages = [dict(messages[0], role='system')] + messages[1:] -%}
{%- endif -%}
"""
_FIRST_IN_USER_TURN = """\
{%- if messages[1:] and messages[0]['role'] == ROLE and messages[1]['role'] == 'user' -%}
  {%- set lora_rm.value = messages[:2] | map(attribute='content') | select | list -%}
  {%- if lora_rm.value | reject('string') | list == [] -%}
    {%- set messages = [dict(messages[1], content=lora_rm.value | join('\\n\\n'))] + messages[2:] -%}
  {%- endif -%}
{%- endif -%}
"""


@dataclass(frozen=True, slots=True)
class Markers:
    spellings: tuple[str, ...]
    endings: tuple[str, ...]
    """Those that generation stops at, or pads with."""
    within_replies: tuple[str, ...] = ()
    """Text with markers that the template itself writes inside one reply, as gpt-oss does after reasoning."""
    between: tuple[str, str] = PLAIN_TURNS
    """What the template writes from a reply to a user's text, and from that to the next reply."""
    after_reasoning: str = _NEVER
    after_result: str = _NEVER
    """What the template writes from a tool's result to the answer."""
    before_call: str = _NEVER
    """What it writes before the name of a tool that is called."""

    def escape(self, value: Any) -> Any:
        """A copy of a string, or of messages, with every marker escaped."""
        if isinstance(value, str):
            for spelling in self.spellings:
                if spelling in value:
                    value = value.replace(spelling, _escaped(spelling))
            return value
        if isinstance(value, Mapping):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        return [self.escape(item) for item in value] if isinstance(value, list | tuple) else value

    def escape_generated(self, text: str) -> str:
        """For a reply that is already in the template's layout."""
        if not self.within_replies:
            return str(self.escape(text))
        pieces = re.split(f"({_any_of(self.within_replies)})", text)
        return "".join(piece if index % 2 else self.escape(piece) for index, piece in enumerate(pieces))

    def without_endings(self, text: str) -> str:
        end = len(text)
        while True:
            stop = end
            while stop and text[stop - 1].isspace():
                stop -= 1
            if not (ending := next((each for each in self.endings if text.endswith(each, 0, stop)), None)):
                return text[:end]
            end = stop - len(ending)

    def tidied(self, reply: str) -> str:
        """Without differences that should not move a reward.

        Only the answer changes, since that is the same in a message and in rendered text. In code and in a
        tool's arguments, quotation marks do matter.
        """
        before, gap, answer = reply.rpartition(self.after_reasoning)
        if self.before_call in answer:
            return reply
        return before + gap + (answer if has_code(answer) else answer.translate(_STRAIGHT_QUOTES)).rstrip()

    def count(self, text: str) -> int:
        return sum(map(text.count, self.spellings))


def has_code(text: str) -> bool:
    return "`" in text or "{" in text


def _escaped(spelling: str) -> str:
    cut = len(spelling) - len(spelling.lstrip()) + 1
    return spelling[:cut] + BREAK + spelling[cut:]


def find_markers(tokenizer: Any, template: ChatTemplate | None, new_tokens: Iterable[str]) -> Markers:
    """Read them from what the template writes between sample messages. An encoder has no template."""
    added = {token.content: token.special for token in tokenizer.added_tokens_decoder.values()}
    # Vocabularies also add white space and plain words as tokens.
    tokens = {text for text, special in added.items() if special or re.fullmatch(_TAG, text)}
    tokens = {text for text in tokens if len(text.strip()) > 1}
    endings = {
        tokenizer.eos_token,
        tokenizer.pad_token,
        tokenizer.sep_token,
        *filter(_STOPS.fullmatch, tokens),
    }
    endings -= {None, *new_tokens}
    spellings = endings | {tokenizer.bos_token, tokenizer.cls_token} - {None}
    if template is None:
        return Markers(_ordered(spellings), _ordered(endings))

    pattern = re.compile(f"{_any_of(tokens)}|{_TAG}")

    def markers_in(text: str) -> list[str]:
        return [found for found in pattern.findall(text) if not _IN_REPLIES.search(found)]

    header = template.opening_of_reply
    _, to_reply, to_user, _, closing = gaps = _gaps(
        template, _samples("user", "assistant", "user", "assistant"), 4
    )
    spellings.update(*map(markers_in, gaps[1:]))
    endings.update(markers_in(to_user)[:1], markers_in(closing.removesuffix(header)))
    if not markers_in(to_user) and len(to_user.strip()) > 1:
        spellings.add(to_user.rstrip(" "))  # Plain words, such as "\n\nHuman:", are all that ends a reply.
    for role in ("system", "developer"):
        for gap in _gaps(template, _samples(role, "user", "assistant"), 3)[:2]:
            # A template's own instructions may name tags that are no markers, so only a gap's ends count.
            found = markers_in(gap)
            spellings.update(found[-2:], tokens.intersection(found), filter(gap.lstrip().startswith, found))

    call = {"id": "call00000", "type": "function", "function": {"name": "f", "arguments": {"key": _SAMPLE}}}
    calling = [*_samples("user"), {"role": "assistant", "content": "", "tool_calls": [call]}]
    result = {**_samples("tool")[0], "name": "f", "tool_call_id": call["id"]}
    _, to_call, after_call = _gaps(template, calling, 2)
    in_call = {each for each in markers_in(to_call + after_call) if not _BEFORE_RESULTS.search(each)}
    to_result, after_result = _gaps(template, [*calling, result, *_samples("assistant")], 4)[2:4]
    if not to_result:  # The template has results, perhaps, but no calls.
        to_result, after_result = _gaps(template, [*calling, result, *_samples("assistant")], 3)[1:3]
    # Where a tool's result is a user turn with tags in it, as in Qwen, the tags alone are no markers.
    if to_user.strip() not in to_result:
        spellings.update(set(markers_in(to_result + after_result)) - in_call)
        endings.update([each for each in markers_in(to_result) if _BEFORE_RESULTS.search(each)][:1])

    thinking = {"role": "assistant", "content": _SAMPLE, "reasoning_content": _SAMPLE}
    to_answer = _gaps(template, [*_samples("user"), thinking], 3)[2]
    within = set(markers_in(to_reply.partition(header)[2] if header else "")) & spellings - endings
    if header.strip() and header in to_answer:
        within |= {to_answer, to_answer.partition(header)[0] + header}
    between = (to_user, gaps[3]) if to_user else PLAIN_TURNS
    before_call = re.split(r"\bf\b", to_call)[0][len(commonprefix([to_call, gaps[3]])) :]  # noqa: RUF071
    parts = (gap if gap.strip() else _NEVER for gap in (to_answer, after_result, before_call))
    return Markers(_ordered(spellings | endings), _ordered(endings), _ordered(within), between, *parts)


def _samples(*roles: str) -> list[Message]:
    return [{"role": role, "content": _SAMPLE} for role in roles]


def _gaps(template: ChatTemplate, messages: list[Message], samples: int) -> list[str]:
    """The text around the samples. All gaps are empty if the template refuses or loses one."""
    count = samples + 1
    options = {"tools": [SAMPLE_TOOL]} if any("tool_calls" in message for message in messages) else {}
    with suppress(DataError):
        if len(gaps := template.render_adapted(messages, options).split(_SAMPLE)) == count:
            return gaps
    return [""] * count


def _ordered(spellings: Iterable[str]) -> tuple[str, ...]:
    return tuple(sorted(spellings, key=lambda text: (-len(text), text)))


def _any_of(spellings: Iterable[str]) -> str:
    return "|".join(map(re.escape, _ordered(spellings))) or "(?!)"


def without_preamble(source: str) -> str:
    return _PREAMBLE.sub("", source)


def has_tidying(source: str) -> bool:
    return any("| replace('\\u2018'" in preamble for preamble in _PREAMBLE.findall(source))


def preamble_for(template: ChatTemplate, markers: Markers, tidies: bool) -> str:
    values = {
        "REPLACEMENTS": " ".join(
            f"| replace({_literal(spelling)}, {_literal(_escaped(spelling))})"
            for spelling in markers.spellings
        ),
        "ENDINGS": f"({''.join(f'{_literal(ending)}, ' for ending in markers.endings)})",
        # A message has been escaped by the time that it is tidied.
        "REASONED": _literal(markers.escape(markers.after_reasoning)),
        "CALL": _literal(markers.escape(markers.before_call)),
    }
    source = _JINJA_ESCAPE + _JINJA_TIDY if tidies else _JINJA_ESCAPE
    lines = re.sub("|".join(values), lambda name: values[name[0]], source)
    response = Outline([{"role": "assistant", "content": "x"}], is_response=True)
    for role in ("developer", "system"):
        prompt = Outline([{"role": each, "content": "x"} for each in (role, "user")], is_response=False)
        adaptations = template.search.find(prompt, response, {}).adaptations
        if SYSTEM_AS_USER in adaptations:
            lines += _FIRST_IN_USER_TURN.replace("ROLE", _literal(role))
        elif DEVELOPER_AS_SYSTEM in adaptations:
            lines += _FIRST_AS_SYSTEM.replace("ROLE", _literal(role))
    return _PREAMBLE_START + lines + _PREAMBLE_END


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\N{ZERO WIDTH SPACE}", "\\u200b")
