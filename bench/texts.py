"""The prose in the workloads. Its people and places are made up."""

import random
from typing import Annotated, Literal

import msgspec

ShortText = Annotated[str, msgspec.Meta(max_length=24)]


class Person(msgspec.Struct, forbid_unknown_fields=True):
    full_name: ShortText
    home_city: ShortText
    age_in_years: Annotated[int, msgspec.Meta(ge=0, le=120)]
    employment_status: Literal["employed", "unemployed", "retired"]
    has_driving_licence: bool


RECORDS = (
    "Maria Keller, 34, lives in Lisbon, works as a nurse and has a driving licence.",
    "Tom Okafor is a retired teacher of 71 from Leeds who never learned to drive.",
    "Priya Nair of Toronto is 26, is looking for work, and passed her driving test last year.",
    "At 48, Jonas Berg drives a bus for a living in Oslo, where he was born.",
)

QUESTIONS = (
    "When does the library open, and may I bring my lunch?",
    "Which room would suit a group of six?",
    "What happens if I return a book late?",
    "Thank you. Can you sum that up?",
)

# Each calls for well over 80 tokens, with little to copy from the question.
TALK = (
    "Explain how a refrigerator keeps food cold.",
    "Write a Python function that merges two sorted lists, and explain how it works.",
    "Write an email asking my landlord to repair the heating before the weekend.",
    "A train covers 180 km in 2.5 hours, then 120 km in 1.5 hours. Work out its average speed step by step.",
    "Tell me a story about a lighthouse keeper who finds a strange map.",
    "What are the pros and cons of working from home?",
)


def system_prompt(seed: int) -> str:
    """About 1,000 tokens, with a fresh number first."""
    dice = random.Random(seed)
    subjects = ("history", "travel", "music", "science", "poetry", "law", "art", "farming")
    rooms = (
        f"Room {room} holds the books on {dice.choice(subjects)}, seats {dice.randint(2, 9)} readers, "
        f"and is open until {dice.randint(4, 9)} in the evening."
        for room in range(10, 49)
    )
    return f"{dice.randrange(10**6)} is your desk. You answer questions about a library. {' '.join(rooms)}"


OLD_NAME, NEW_NAME = "Martin", "Daniel"
PASSAGE = (
    "Martin had kept the ferry for nineteen years, and in all that time he had missed only two crossings. "
    "He rose before light, walked down the lane with a flask of tea, and checked the ropes while the river "
    "was still grey. The first passengers were always the same: a baker going home, a nurse going to work, "
    "and a boy who carried a cello in a case larger than himself. Nobody spoke much at that hour. In spring"
    " the water ran high and brown, and the boat had to be pointed well upstream to land where it should. "
    "In summer there were visitors, who asked how deep it was and whether anyone had ever fallen in. When "
    "the council announced that a bridge would be built, the neighbours expected him to be angry. Instead "
    "he went to every meeting, studied the drawings, and told the engineers where the bank was soft. They "
    "moved the eastern pier by thirty yards on his advice. The work took three winters, and he watched all "
    "of it from the water, a little more of the sky crossed out each week. On the morning that the bridge "
    "opened, he went down the lane as usual, because he could not think what else to do. The baker was "
    "waiting on the jetty, and so was the nurse. The boy, who was by then a tall young man, arrived a "
    "minute later, out of breath. They said that the bridge was very fine, and that they would certainly "
    "try it one day. Then they took their usual seats, and Martin started the engine."
)
