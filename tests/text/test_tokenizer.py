import json
import random
import threading

import pytest

from cism_core.api.errors import AbortedError, ModelError, PromptError
from cism_core.text import cuts
from cism_core.text import tokenizer as tokenizer_module
from cism_core.text.encoders import MAX_PIECE_BYTES, AddedToken
from cism_core.text.markers import BREAK, Markers
from cism_core.text.tokenizer import Tokenizer
from tests import reference
from tests.tiny import vocabulary

EXPECTED = reference.load("text")


@pytest.mark.parametrize("name", EXPECTED)
def test_ids_and_text_match_transformers(checkpoint, name):
    tokenizer = checkpoint(name).tokenizer
    assert [tokenizer.encode(text) for text in reference.TEXTS] == EXPECTED[name]["encoded"]
    assert [tokenizer.decode(ids) for ids in EXPECTED[name]["encoded"]] == EXPECTED[name]["decoded"]


@pytest.mark.parametrize("name", ["llama", "llama2"])
def test_a_token_gives_its_own_bytes(checkpoint, name):
    tokenizer = checkpoint(name).tokenizer
    assert b"".join(map(tokenizer.token_bytes, range(256))) == bytes(range(256))
    assert tokenizer.token_bytes(tokenizer.added_ids["</s>"]) == b"</s>"
    assert tokenizer.token_bytes(tokenizer.token_count) == b""


@pytest.mark.parametrize("name", ["llama2", "llama3"])
def test_a_prompt_gets_one_bos(checkpoint, name):
    tokenizer, bos = checkpoint(name).tokenizer, checkpoint(name).bos_id
    assert tokenizer.encode("") == [bos]
    assert tokenizer.encode("hello").count(bos) == tokenizer.encode("<s>hello").count(bos) == 1


@pytest.mark.parametrize("name", ["llama", "llama2"])
@pytest.mark.parametrize("text", ["hello", " hello", '": "</s>', f"日{BREAK}"])
def test_a_continuation_spells_exactly_its_text(checkpoint, name, text):
    tokenizer = checkpoint(name).tokenizer
    assert b"".join(map(tokenizer.visible_bytes, tokenizer.encode_continuation(text))) == text.encode()


def test_half_an_emoji_is_read_as_a_replacement_character(checkpoint):
    tokenizer = checkpoint("llama").tokenizer
    assert tokenizer.encode("ab\ud83d") == tokenizer.encode("ab\ufffd")


@pytest.mark.parametrize("name", ["llama", "llama2"])
def test_disarmed_text_comes_back_whole_and_holds_no_control_token(checkpoint, name):
    tokenizer = checkpoint(name).tokenizer
    markers = Markers(tokenizer.added_ids)
    pieces = [*tokenizer.added_ids, "<", "</", "s>", "|>", "a", " ", BREAK, *BREAK]
    generator = random.Random(0)
    texts = ["a" + "".join(generator.choices(pieces, k=8)) for _ in range(300)]
    texts += [
        "a" * length + "<|im_end|>" for length in range(2**16 - 11, 2**16 + 2)
    ]  # across a search window
    for text in texts:
        ids = tokenizer.encode_marked(markers.disarm(text))
        assert not set(ids) & set(tokenizer.added_ids.values())
        assert tokenizer.decode(ids) == text


def test_a_marker_matched_after_normalising_can_be_disarmed_too(checkpoint):
    tokenizer = checkpoint("gpt2").tokenizer
    assert tokenizer.encode("<|endoftext|>") == [50256]
    assert 50256 not in tokenizer.encode_marked(Markers(tokenizer.added_ids).disarm("<|endoftext|>"))


def test_other_threads_run_while_a_huge_prompt_is_encoded(checkpoint):
    tokenizer = checkpoint("llama").tokenizer
    ids, turns = [], 0
    worker = threading.Thread(target=lambda: ids.extend(tokenizer.encode("x" * MAX_PIECE_BYTES)))
    worker.start()
    while worker.is_alive():
        worker.join(0.0001)
        turns += 1
    assert ids == [ord("x")] * MAX_PIECE_BYTES
    assert turns > 32  # the most that turning the ids into a list, a slice at a time, could allow


def mixed_text(generator, markers, words):
    pieces = [*"aA1é日。、🙂'\"+/=,. \n\t", " the", "it's", "12345", "  ", "\r\n", "e\u0301", BREAK, *markers]
    return "".join(generator.choices(pieces, k=words))


@pytest.mark.parametrize("name", EXPECTED)
def test_a_text_that_is_cut_gets_the_ids_of_the_whole(checkpoint, monkeypatch, name):
    tokenizer = checkpoint(name).tokenizer
    text = mixed_text(random.Random(3), sorted(tokenizer.added_ids)[:3], 1500)
    whole = tokenizer.encode(text)
    for module in (cuts, tokenizer_module):
        monkeypatch.setattr(module, "PIECE_LENGTH", 16)
    monkeypatch.setattr(tokenizer_module, "MAX_PIECE_BYTES", 1000)  # so that it must be cut
    assert tokenizer.encode(text) == whole


def test_a_text_is_not_cut_where_a_token_may_span_two_words(monkeypatch):
    source = vocabulary.sentencepiece()
    words = source["model"]["vocab"]
    words["a▁"] = len(words)
    source["model"]["merges"].insert(0, ["a", "▁"])
    tokenizer = Tokenizer(json.dumps(source | {"added_tokens": [], "post_processor": None}), {})
    text = "a a a b " * 50
    whole = tokenizer.encode(text)
    for module in (cuts, tokenizer_module):
        monkeypatch.setattr(module, "PIECE_LENGTH", 3)
    assert words["a▁"] in whole and tokenizer.encode(text) == whole


@pytest.mark.parametrize("unit", ["x", "🙂", " ", "7"])
def test_a_huge_stretch_without_the_end_of_a_word_is_refused(checkpoint, unit):
    with pytest.raises(PromptError, match="without the end of a word"):
        checkpoint("llama").tokenizer.encode(unit * (MAX_PIECE_BYTES // len(unit.encode()) + 1))


def test_encoding_and_decoding_stop_when_they_are_cancelled(checkpoint):
    tokenizer, cancel = checkpoint("llama").tokenizer, threading.Event()

    def endless():
        yield from [65] * 100_000
        cancel.set()
        while True:
            yield 65

    with pytest.raises(AbortedError):
        tokenizer.decode(endless(), cancel=cancel)
    with pytest.raises(AbortedError):
        tokenizer.encode("word " * 100_000, cancel=cancel)


def test_a_long_text_is_decoded_whole_unless_it_is_over_the_limit(checkpoint):
    tokenizer, text = checkpoint("llama").tokenizer, "a" + "🙂" * 20_000
    assert tokenizer.decode(text.encode(), max_bytes=80_001) == text
    with pytest.raises(PromptError, match="80,000 bytes"):
        tokenizer.decode(text.encode(), max_bytes=80_000)


def test_padding_and_truncation_left_over_from_training_are_ignored():
    source = vocabulary.byte_level() | {
        "truncation": {"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0},
        "padding": {
            "strategy": {"Fixed": 9},
            "direction": "Right",
            "pad_to_multiple_of": None,
            "pad_id": 0,
            "pad_type_id": 0,
            "pad_token": "</s>",
        },
    }
    assert Tokenizer(json.dumps(source), {}).encode("XYZX") == list(b"XYZX")


def test_tokens_that_only_the_tokenizer_config_lists_are_added():
    source = json.dumps(vocabulary.byte_level())
    count = Tokenizer(source, {}).token_count
    assert Tokenizer(source, {}, [AddedToken("<|end|>", special=True)]).encode("<|end|>") == [count]


def test_added_tokens_decode_as_their_kind_of_vocabulary_spells_them():
    for source, word, text in [
        (vocabulary.sentencepiece(), "▁▁▁", "   "),
        (vocabulary.byte_level(), "éé", "éé"),
    ]:
        tokenizer = Tokenizer(json.dumps(source), {}, [AddedToken(word)])
        assert tokenizer.token_bytes(tokenizer.added_ids[word]) == text.encode()


def test_reply_tags_show_even_when_they_are_special():
    tokenizer = Tokenizer(json.dumps(vocabulary.byte_level()), {}, [AddedToken("<think>", special=True)])
    assert tokenizer.decode(tokenizer.encode("<s><think>a")) == "<think>a"


def test_the_older_sentencepiece_layout_encodes_as_the_newer_does(checkpoint):
    steps = [
        {"type": "Prepend", "prepend": "▁"},
        {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
    ]
    source = vocabulary.sentencepiece() | {
        "normalizer": {"type": "Sequence", "normalizers": steps},
        "pre_tokenizer": None,
    }
    assert Tokenizer(json.dumps(source), {}).encode(reference.TEXTS[0]) == EXPECTED["llama2"]["encoded"][0]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"decoder": {"type": "BPEDecoder", "suffix": "</w>"}}, "BPEDecoder"),
        ({"pre_tokenizer": {"type": "Unheard"}}, "not valid"),
        ({"model": 3}, "not valid"),
    ],
)
def test_a_tokenizer_that_cannot_be_read_is_refused(changes, cause):
    with pytest.raises(ModelError, match=cause):
        Tokenizer(json.dumps(vocabulary.byte_level() | changes), {})
