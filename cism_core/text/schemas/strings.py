"""The strings that a schema allows."""

from cism_core.text.schemas.formats import FORMATS
from cism_core.text.schemas.nodes import Conjunction, Node, count_range
from cism_core.text.schemas.patterns import PatternError, is_found, rewrite
from cism_core.text.schemas.probes import embedded, has_match, problem_with
from cism_core.text.schemas.rules import Scalar, repetition
from cism_core.text.schemas.spelling import EVERY_CHARACTER, every_spelling, usual_spellings

_CHARACTER = every_spelling(EVERY_CHARACTER)
ANY_STRING = f'/"{_CHARACTER}*"/'


def string_forms(parts: Conjunction) -> list[Scalar]:
    """The strings that fit all the parts: one form, or none if there is no such string."""
    least, most = count_range(parts, "Length")
    if most is not None and least > most:
        return []
    sized = f'/"{_CHARACTER}{repetition(least, most)}"/'
    terminals = [] if sized == ANY_STRING else [sized]
    patterns = _patterns(parts)
    for node, keyword, pattern in patterns:
        try:
            terminal = f'/"{rewrite(pattern, usual_spellings)}"/'
        except PatternError:
            schemas = [{"pattern": pattern} for _, _, pattern in patterns]
            lengths = {"minLength": least} | ({} if most is None else {"maxLength": most})
            expression = embedded({"type": "string", "allOf": schemas, **lengths})
            if not problem_with(expression):
                return [Scalar(expression, is_terminal=False)]
            node.relax(keyword, "is not valid, or needs look-around, a word boundary or a back-reference")
            continue
        if not terminals or has_match(" & ".join([*terminals, terminal])):
            terminals.append(terminal)
        elif node.findings.strict:
            return []
        else:
            node.relax(keyword, "cannot be met together with the string's other keywords")
    return [Scalar(" & ".join(terminals) or ANY_STRING)]


def string_fits(parts: Conjunction, text: str) -> bool:
    """Whether one string, from an "enum" or a "const", fits the other keywords."""
    least, most = count_range(parts, "Length")
    if len(text) < least or (most is not None and len(text) > most):
        return False
    for node, keyword, pattern in _patterns(parts):
        try:
            if not is_found(pattern, text):
                return False
        except PatternError as error:
            schema = {"type": "string", "pattern": pattern}
            if problem_with(embedded(schema)):
                node.relax(keyword, f"cannot be read ({error})")
            elif problem_with(embedded(schema | {"const": text})):
                return False
    return True


def _patterns(parts: Conjunction) -> list[tuple[Node, str, str]]:
    """Each pattern, with the node and the keyword that it comes from."""
    stated = [(node, "pattern", node.get("pattern")) for node in parts]
    stated += [(node, "format", FORMATS.get(str(node.keywords.get("format")))) for node in parts]
    return [(node, keyword, pattern) for node, keyword, pattern in stated if pattern]
