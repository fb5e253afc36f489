"""What a client means by a model's name."""

from collections.abc import Collection

from cism_core.store.names import matching_names
from cism_server.errors import ApiError


def full_name(name: str, known: Collection[str]) -> str | None:
    """The one known name that `name` means, if any."""
    fitting = matching_names(name, known)
    if not fitting:  # as Ollama's clients spell it
        fitting = matching_names(name.removesuffix(":latest").removeprefix("hf.co/"), known)
    if len(fitting) > 1:
        message = f"{name} may mean {' or '.join(fitting)}. Say which."
        raise ApiError("model_not_found", message, "model", name)
    return fitting[0] if fitting else None


def missing_model(name: str | None, known: Collection[str], on_demand: bool = False) -> ApiError:
    """The error for a name that is none of the `known` ones: the loaded, or the library's too."""
    subject = f"The model {(name or '')[:200]!r}"
    if on_demand:
        absent = f"{subject} is not on this server."
        present = f"It has: {', '.join(known)}." if known else "It has no models."
        present = f"A request never downloads a model: add one with `cism prepare MODEL`. {present}"
    else:
        absent = f"{subject} is not loaded."
        present = f"Loaded: {', '.join(known)}." if known else "No model is loaded."
    return ApiError("model_not_found", f"{absent} {present}" if name else present, "model", name)
