import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dflash_gguf.formats.text import MAX_JSON_DEPTH, decode_text, parse_json, read_json, read_text
from support.checkpoints import refused

MARKED = ["utf-8", "utf-8-sig", "utf-16"]
# JSON starts with ASCII, so it needs no mark.
ENCODINGS = [*MARKED, "utf-32", "utf-16-le", "utf-16-be"]


@pytest.mark.parametrize("encoding", MARKED)
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_every_way_of_saving_gives_the_same_text(encoding, line_end):
    text = "Déjà vu?\n日本語 🙂\n"
    saved = text.replace("\n", line_end)
    assert decode_text(saved.encode(encoding), "prompt") == text
    assert decode_text(saved.encode(encoding), "prompt", keep_line_ends=True) == saved


def test_the_mark_gives_the_byte_order():
    assert decode_text("\ufeff日本".encode("utf-16-be"), "prompt") == "日本"


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("café".encode("cp1252"), "byte 3 is not valid UTF-8"),
        ("Hi".encode("utf-16")[:-1], "not valid UTF-16"),
        ("Hi".encode("utf-16-le"), "zero bytes"),
        ("Hi".encode("utf-32"), "zero bytes"),
        (b"started\0\nstopped\n", "zero bytes"),
        (b".\0./a\0./b\0", "zero bytes"),
        (b"a\0b\0README\0c\0\n", "zero bytes"),
    ],
)
def test_what_is_not_text_is_refused(data, message):
    with refused(f"prompt: .*{message}"):
        decode_text(data, "prompt")


def test_comments_and_trailing_commas_pass_but_strings_keep_theirs():
    data = b'{"a": [1, 2, /* two */ ], // note\n "b": "x,] // y \\" ,}",\n}'
    assert parse_json(data, "f") == {"a": [1, 2], "b": 'x,] // y " ,}'}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "empty"),
        ("[1]", "JSON object"),
        ('{/* a\nb */\n"a": }', "offset 16"),
        ('{"a": 1, "a": 2}', "'a' is given twice"),
        ('{"a":' * (MAX_JSON_DEPTH + 1) + "1" + "}" * (MAX_JSON_DEPTH + 1), "nests deeper"),
        ("[" * 1_000_000, "nests deeper"),
        ('{"a": ' + "9" * 100_000 + "}", "not valid JSON"),
        ("{," + '/*"\\' * 500_000, "not valid JSON"),
        ("[" + "[]," * 5_000_000, "too many values"),
    ],
    ids=range(9),
)
def test_bad_json_is_refused_with_its_cause(text, message):
    with refused(message):
        parse_json(text.encode(), "f")


def test_an_oversized_file_is_refused_unread(tmp_path):
    path = tmp_path / "config.json"
    with path.open("wb") as file:
        file.truncate(1 << 36)
    with refused("limit of 16 MiB"):
        read_json(path)


_VALUES = st.recursive(
    st.integers() | st.text(',]}/*"\\ é'), lambda inner: st.lists(inner, max_size=3), max_leaves=8
)


@settings(derandomize=True, deadline=None)
@given(st.dictionaries(st.text(), _VALUES, min_size=1), st.sampled_from(ENCODINGS))
def test_leniency_changes_no_value(value, encoding):
    text = json.dumps(value, indent=1, ensure_ascii=False).removesuffix("}") + ",}"
    assert parse_json(text.encode(encoding), "f") == value


def test_a_template_that_opens_with_a_token_is_no_web_page(tmp_path):
    (path := tmp_path / "chat_template.jinja").write_text("<s>{{ messages }}")
    assert read_text(path) == "<s>{{ messages }}"
