import random
import tracemalloc

from cism_core.text.stops import StopScanner, StopStrings


def scan(stops, pieces):
    scanner, sent = StopScanner(StopStrings(stops)), []
    for piece in pieces:
        text, match, _ = scanner.feed(piece)
        sent.append(text)
        if match:
            return sent, match
    return [*sent, scanner.flush()], None


def test_no_part_of_a_matched_stop_is_sent():
    assert scan(["5, 6"], [" 4,", " 5", ",", " 6,"]) == ([" 4,", " ", "", ""], "5, 6")


def test_held_text_is_released_on_a_mismatch_and_at_the_end():
    assert scan(["5, X"], [" 5", ",", " 6", " 5,"]) == ([" ", "", "5, 6", " ", "5,"], None)


def test_empty_stops_are_dropped():
    assert scan([""], ["ab"]) == (["ab", ""], None)


def test_the_text_after_a_match_is_returned():
    assert StopScanner(StopStrings(["<x>"])).feed("a<x>b") == ("a", "<x>", "b")


def test_any_cutting_agrees_with_a_plain_search():
    generator = random.Random(2)

    def word(longest):
        return "".join(generator.choices("abc", k=generator.randint(1, longest)))

    for _ in range(2000):
        stops, pieces = [word(7) + "a" for _ in range(4)], [word(4) for _ in range(8)]
        text = "".join(pieces)
        found = [(text.find(stop) + len(stop), text.find(stop), stop) for stop in stops if stop in text]
        _, start, stop = min(found, default=(0, len(text), None))
        sent, match = scan(stops, pieces)
        assert ("".join(sent), match) == (text[:start], stop)


def test_long_stop_strings_take_no_more_memory_than_their_own():
    stops = [chr(0x1F600 + number) * 256 for number in range(32)]
    tracemalloc.start()
    prepared = [StopStrings(stops) for _ in range(256)]
    size, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert size < 2**20
    assert StopScanner(prepared[0]).feed("a" + stops[5] + "b") == ("a", stops[5], "b")
