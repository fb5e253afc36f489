import random

import pytest

from cism_core import Choice, SamplingParams
from cism_core.text.decoding import Decoder


def deltas(tokenizer, prompt, tokens):
    return list(map(Decoder(tokenizer, prompt).feed, tokens))


@pytest.mark.parametrize("name", ["llama", "llama2"])
def test_a_character_split_across_tokens_arrives_whole(checkpoint, name):
    assert deltas(checkpoint(name).tokenizer, [65], "🙂語".encode()) == ["", "", "", "🙂", "", "", "語"]


def test_a_character_cut_by_the_limit_is_not_sent(checkpoint):
    assert "".join(deltas(checkpoint("llama").tokenizer, [65], "a🙂".encode()[:-1])) == "a"


def test_a_prompt_may_end_inside_a_character(checkpoint):
    data = "a🙂".encode()
    assert deltas(checkpoint("llama").tokenizer, list(data[:-1]), data[-1:]) == ["🙂"]


def test_sentencepiece_keeps_the_first_space_after_a_prompt_and_drops_it_at_the_start(checkpoint):
    tokenizer = checkpoint("llama2").tokenizer
    red = tokenizer.encode("red")[1:]
    assert deltas(tokenizer, tokenizer.encode("Roses are"), red) == [" red"]
    assert deltas(tokenizer, tokenizer.encode(""), red + red) == ["red", " red"]


@pytest.mark.parametrize("name", ["llama", "llama2"])
def test_the_prompt_and_the_deltas_join_up_to_the_whole_text(checkpoint, name):
    tokenizer = checkpoint(name).tokenizer
    generator = random.Random(1)
    for _ in range(300):
        prompt = tokenizer.encode(generator.choice(["", "hello", "日 "]))
        tokens = [*generator.choices(range(tokenizer.token_count), k=12), ord(".")]
        joined = tokenizer.decode(prompt) + "".join(deltas(tokenizer, prompt, tokens))
        assert joined == tokenizer.decode(prompt + tokens)


def test_a_sentencepiece_chat_reply_starts_with_a_space_only_if_it_continues_or_is_told_to(load):
    engine, hello = load("llama2"), [{"role": "user", "content": "hello"}]
    (red,) = engine.encode("red")[1:]
    params = SamplingParams(max_tokens=2, logit_bias={red: 100})
    requests = [
        engine.prepare_chat(hello, params),
        engine.prepare("hello", params),
        engine.prepare_chat(
            [*hello, {"role": "assistant", "content": "a"}], params, continue_final_message=True
        ),
        engine.prepare_chat(hello, SamplingParams(structure=Choice([" red"]))),
    ]
    assert [output.text for output in engine.complete(requests)] == [
        "red red",
        " red red",
        " red red",
        " red",
    ]
