"""Text is read as it was written, or refused with the setting that would read it."""

import gzip
import json
import os
import sys

import pytest

from lora_rm.config.data import as_sources
from lora_rm.data.sources.stream import read_rows, scan_rows
from lora_rm.errors import DataError

ENGLISH = ["Where is my order?", "It left the depot this morning."] * 10
WESTERN = {
    "German": ["Welche Größe hätten Sie gern?", "Viel Spaß…", "Schöne Grüße aus München, und ein „Gruß“."],
    "French": ["Où est le café ?", "«\xa0Merci, tout est réglé\xa0»", "«\xa0Et voilà\xa0», à très bientôt."],
    "Spanish": ["¿Dónde está mi pedido?", "Llegará mañana, señora.", "¡Muchísimas gracias!"],
    "Swedish": ["Filen är för stor.", "Försök igen."],
    "Portuguese": ["Não recebi a informação.", "“AMANHÃ” é tarde.", "A solução está disponível."],
    "an apostrophe": ["I don\u2019t know."] * 40,
    "one word": ["Müller"],
    "English": [*ENGLISH, "We\u2019re sorry \u2013 the “express” fee is £5."],
}
OTHERS = {
    "cp1250": "Paczka będzie jutro, dziękuję za cierpliwość.",
    "iso8859-2": "Please send it to Michał at the office.",
    "iso8859-15": "Votre colis a été expédié hier pour 5 €.",
    "cp1254": "Kargonuz yar\u0131n gelecek, teşekkürler.",
    "cp1251": "Посылка придёт завтра.",
    "cp932": "ソフトを更新してください。",
    "gbk": "您的订单明天送到。",
    "cp850": "Le fichier est défini par la règle.",
    "cp1257": "Iš viršaus žemyn.",
    "mac-roman": "Welche Größe hätten Sie gern? Schöne Grüße.",
}
FORMS = {
    "a.csv": lambda notes: "prompt,response,note\r\n" + "".join(f'Hi,Yes,"{each}"\r\n' for each in notes),
    "a.jsonl": lambda notes: "".join(json.dumps({"note": each}, ensure_ascii=False) + "\n" for each in notes),
    "a.json": lambda notes: json.dumps([{"note": each} for each in notes], ensure_ascii=False, indent=1),
}


@pytest.fixture(params=FORMS)
def path(request, tmp_path):
    return tmp_path / request.param


def write(path, notes, encoding):
    path.write_bytes(FORMS[path.name](notes).encode(encoding, "surrogateescape"))


def notes_in(path, **settings):
    return [row.fields["note"] for row in read_rows(as_sources({"path": path, **settings})[0])]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8"])
@pytest.mark.parametrize("language", WESTERN)
def test_western_text_needs_no_setting(path, language, encoding):
    write(path, WESTERN[language], encoding)
    assert notes_in(path) == WESTERN[language]


@pytest.mark.parametrize("encoding", OTHERS)
def test_another_encoding_is_refused_until_it_is_named(path, encoding):
    notes = [*ENGLISH, OTHERS[encoding]]
    write(path, notes, encoding)
    with pytest.raises(DataError, match=r"line \d\d: .*data\.encoding") as caught:
        notes_in(path)
    assert "\\udc" not in ascii(str(caught.value))
    assert notes_in(path, encoding=encoding) == notes


@pytest.mark.parametrize("text", ["Un café.", "We\u2019re sorry.", "注文", "👍", *OTHERS.values()])
def test_bad_bytes_cost_a_utf8_file_only_their_rows(path, text):
    write(path, ["D\udce9j\udce0 vu, d\udce9sol\udce9.", text], "utf-8")
    bad, good = scan_rows(as_sources(path)[0])
    assert (bad.fields, good.fields["note"]) == ({}, text)
    with pytest.raises(DataError, match=r"0xE9 after .*data\.encoding"):
        notes_in(path)


def test_a_bad_byte_beside_the_only_accent_is_refused(path):
    write(path, ["Un café, d\udce9solation."], "utf-8")
    with pytest.raises(DataError, match=r"0xE9 after .*data\.encoding"):
        notes_in(path)


def test_a_bad_byte_in_a_header_is_refused(tmp_path):
    (tmp_path / "a.csv").write_bytes(b"prompt,response,r\xe9f\n" + "Hi,Un café,1\n".encode())
    with pytest.raises(DataError, match=r"line 1: .*data\.encoding"):
        notes_in(tmp_path / "a.csv")


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_the_whole_file_decides(tmp_path, pack):
    notes = ["x" * 2**21, *WESTERN["German"]]
    content, path = FORMS["a.csv"](notes).encode("cp1252"), tmp_path / "a.csv"
    path.write_bytes(pack(content))
    assert notes_in(path) == notes
    path.write_bytes(pack(content + "Hi,Yes,Un café\n".encode()))
    with pytest.raises(DataError, match=r"line 3: .*data\.encoding"):
        notes_in(path)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_pipe_is_read_once(monkeypatch, pack):
    reading, writing = os.pipe()
    os.write(writing, pack(FORMS["a.csv"](WESTERN["French"]).encode("cp1252")))
    os.close(writing)
    with os.fdopen(reading, encoding="utf-8") as pipe:
        monkeypatch.setattr(sys, "stdin", pipe)
        assert notes_in("-") == WESTERN["French"]
