"""Twenty varied schemas, as programs write them."""


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def listing(items, least=0, most=3):
    return {"type": "array", "items": items, "minItems": least, "maxItems": most}


TEXT = {"type": "string"}
WORD = {"type": "string", "maxLength": 12}
INTEGER = {"type": "integer"}
FLAG = {"type": "boolean"}


def pet(kind, **properties):
    return record(kind={"const": kind}, **properties)


SCHEMAS = {
    "person": record(name=TEXT, age={"type": "integer", "minimum": 0, "maximum": 120}),
    "sentiment": {"enum": ["positive", "negative", "neutral", None, 3]},
    "temperature": {"type": "number", "exclusiveMinimum": -50, "maximum": 60.5},
    "colours": listing(WORD, least=1),
    "lottery numbers": {"type": "array", "items": INTEGER},
    "point": {"type": "array", "prefixItems": [{"type": "number"}, {"type": "number"}, WORD], "items": False},
    "settings": {"type": "object", "properties": {"dark_mode": FLAG, "font_size": INTEGER, "language": WORD}},
    "contact": record(phone={"type": ["string", "null"], "pattern": r"^\d{3}-\d{4}$"}, active=FLAG),
    "event": record(day={"type": "string", "format": "date"}, id={"type": "string", "format": "uuid"}),
    "order": {
        "$defs": {"Item": record(product=WORD, quantity={"type": "integer", "minimum": 1})},
        **record(items=listing({"$ref": "#/$defs/Item"}, least=1)),
    },
    "linked list": record(value=INTEGER, next={"anyOf": [{"$ref": "#"}, {"type": "null"}]}),
    "pet": {"oneOf": [pet("cat", lives=INTEGER), pet("dog", trained=FLAG)]},
    "employee": {"allOf": [record(name=WORD), record(salary=INTEGER)], "maxProperties": 2},
    "scores": {"type": "object", "additionalProperties": INTEGER, "maxProperties": 3},
    "matrix": listing(listing({"type": "integer", "minimum": -9, "maximum": 9}, 2, 2), 2, 2),
    "price": record(cents={"type": "integer", "multipleOf": 5}, currency={"enum": ["€", "£", "¥"]}),
    "address": record(city=TEXT, location=record(latitude={"type": "number"}, longitude={"type": "number"})),
    "greeting": record(
        **{"挨拶": {"type": "string", "minLength": 2, "maxLength": 20}, 'a "quoted" key': FLAG}
    ),
    "answer": {"anyOf": [WORD, INTEGER, listing(FLAG)]},
    "book": {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "definitions": {"Author": record(surname=WORD)},
        "additionalProperties": False,
        **record(
            title={"type": "string", "maxLength": 40}, author={"allOf": [{"$ref": "#/definitions/Author"}]}
        ),
    },
}
