import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dflash_gguf.formats.errors import DFlashError
from dflash_gguf.runtime.options import SamplingParams
from dflash_gguf.runtime.text.detokenizer import Detokenizer

LETTERS = "aab€😀\ufffd"


def pushed(stream, *pieces):
    return [stream.push(piece) for piece in pieces]


def test_a_character_waits_for_its_last_byte():
    assert pushed(Detokenizer([]), b"a\xe2", b"\x82", b"\xacb") == ["a", "", "€b"]


def test_a_cut_character_is_replaced_at_the_end():
    stream = Detokenizer([])
    assert (stream.push(b"a\xe2\x82"), stream.flush(), stream.flush()) == ("a", "\ufffd", "")


def test_a_false_start_is_held_only_while_it_may_be_a_stop():
    stream = Detokenizer(["END"])
    assert pushed(stream, b"an E", b"N", b"EMY", b" EN") == ["an ", "", "ENEMY", " "]
    assert (stream.flush(), stream.stopped) == ("EN", None)


def test_nothing_follows_a_stop():
    stream = Detokenizer(["END"])
    assert pushed(stream, b"No E", b"ND more", b"more") == ["No ", "", ""]
    assert (stream.flush(), stream.stopped) == ("", "END")


@pytest.mark.parametrize("stop", ["", b"x", None])
def test_a_stop_must_be_text(stop):
    with pytest.raises(DFlashError, match=r"^stop: .*string"):
        SamplingParams(stop=[stop])


def before_first_stop(text, stops):
    for end in range(len(text) + 1):
        if lengths := [len(stop) for stop in stops if text[:end].endswith(stop)]:
            return text[: end - max(lengths)], True
    return text, False


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(
    parts=st.lists(st.text(LETTERS).map(str.encode) | st.binary(max_size=2), max_size=6),
    stops=st.lists(st.text(LETTERS, min_size=1, max_size=4), max_size=3),
    cuts=st.lists(st.integers(0, 40)).map(sorted),
)
def test_the_text_does_not_depend_on_the_cuts(parts, stops, cuts):
    data, stream = b"".join(parts), Detokenizer(stops)
    pieces = [data[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
    text = "".join(pushed(stream, *pieces)) + stream.flush()
    assert (text, bool(stream.stopped)) == before_first_stop(data.decode(errors="replace"), stops)
