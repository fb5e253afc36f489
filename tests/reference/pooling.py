"""Texts to embed and to rank. `python -m tests.reference.make_pooling` writes what others make of them."""

from tests.tiny import pooling as tiny_pooling
from tests.tiny.vocabulary import WORDS

REAL_EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
REAL_RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"


def words(count):
    """A text of that many tokens, in each of the tiny vocabularies."""
    known = WORDS.split()
    return " ".join(known[(n * n * 7 + n * 3) % len(known)] for n in range(count))


# Past one span of attention and one slice, past two, and past what the models take.
TINY_TEXTS = ["a", "Hello, wörld: 日本 x1!", words(270), words(530), words(900)]
TINY_QUERY = "what is the weather?"
# The words of a query and of a document. The pairs are on either side of each way to be cut, and of none.
PAIR_LENGTHS = [
    (4, 0),
    (800, 3),
    (800, 0),
    (3, 800),
    (400, 400),
    (400, 401),
    (401, 400),
    (500, 900),
    (900, 800),
]
PAIR_LENGTHS += [(800, 900), (250, 800), (800, 250)]
ODD_TEXTS = ["", "the", " the ", "\n\nit is.\n", "日本?"]  # whose edges may join a template's tokens
WINDOWED = words(1300)  # two whole windows, and a short one

QUERY = "When does the ferry leave?"
PASSAGES = [
    "The ferry leaves at nine, and comes back before the evening tide.",
    "Boats sail twice a day in summer; in winter, only if the river is calm.",
    "Roses are red.",
    "def area(r):\n\treturn 3.14159 * r ** 2  # naïve, Zürich, 東京 🙂",
    "Nobody spoke much at that hour, while the baker, the nurse and a boy with a cello waited to cross. "
    * 30,
]

PUBLISHED_EMBEDDERS = {  # with the most tokens that each takes
    "FacebookAI/xlm-roberta-base": 512,
    "intfloat/e5-small-v2": 512,
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2": 128,
}
LANGUAGES = [
    "query: Wann fährt die Fähre zu den Inseln?",
    "Паром отходит в девять часов утра.",
    "フェリーは九時に出航します。ＡＢＣ　ｶﾀｶﾅ",
    "تغادر العبّارة في التاسعة صباحًا.",
    "  नौका नौ बजे निकलती है।\n\nCafe\u0301  au\u00a0lait ",
]

SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
MPNET = "sentence-transformers/all-mpnet-base-v2"
# The middling ones are those whose probabilities rounding moves most. The last passes MPNet's furthest
# bucket.
CLASSIFIED = [
    "I loved every minute of it.",
    "The parcel came late, and the box was crushed.",
    "It was a film.",
    "Not bad, not good.",
    "The meeting is on Tuesday.",
    "Some of it worked and some of it did not",
    "Half of me liked it.",
    "Café ☕ 東京, 12.5%",
    " ".join(f"On day {day} the ferry left at {day % 12 + 1} and nobody minded." for day in range(22)),
]
TINY_CLASSIFIERS = {
    "one of three": {"id2label": {"0": "red", "1": "green", "2": "blue"}},
    "any of two": {"id2label": {"0": "a", "1": "b"}, "problem_type": "multi_label_classification"},
}


def build_classifier(name, folder):
    return tiny_pooling.build("bert-reranker", folder, **TINY_CLASSIFIERS[name])
