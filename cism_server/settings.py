"""The options of `cism serve`. Each is declared once, here or in `cism_core`, as a field with an `Option`.

Its flag, its variable, its help, its check and its keyword of `create_app` all follow from that field.
"""

import ipaddress
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

import msgspec
from msgspec import Meta, inspect

from cism_core import EngineOptions, LoadOptions, SettingError
from cism_core.api.options import ActPrecision, EngineKeywords, KvPrecision, Option, Precision

Seconds = Annotated[float, Meta(ge=0, le=1e9)]
LogLevel = Literal["debug", "info", "warning", "error", "critical"]

QUEUE_SIZE = 4096

_SWITCHES = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(
    ("0", "false", "no", "off"), False
)


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    """The server's own options, and those with which it loads and sets up models."""

    host: Annotated[str, Option("network", "ADDRESS", "address to listen on")] = "127.0.0.1"
    port: Annotated[
        int, Meta(ge=0, le=65535), Option("network", "PORT", "port to listen on; 0 takes a free one")
    ] = 8000
    api_key: Annotated[
        tuple[str, ...],
        Option("network", "KEY", "require this key, or one of several; CISM_API_KEY keeps them out of `ps`"),
    ] = ()
    no_api_key: Annotated[
        bool, Option("network", "", "let anyone who can reach an address beyond loopback use the models")
    ] = False
    allow_origin: Annotated[
        tuple[str, ...],
        Option("network", "ORIGIN", "let pages from this origin call the server; * allows all"),
    ] = ()
    allow_host: Annotated[
        tuple[str, ...], Option("network", "NAME", "accept this Host header on a loopback bind; * allows all")
    ] = ()
    allow_media_host: Annotated[
        tuple[str, ...],
        Option(
            "network", "HOST", "fetch pictures from this host, HOST:PORT or *.DOMAIN (default: from none)"
        ),
    ] = ()
    sse_keepalive: Annotated[
        Seconds,
        Option("network", "SECONDS", "send a comment on a stream that has been quiet this long; 0 is off"),
    ] = 15
    client_timeout: Annotated[
        float,
        Meta(gt=0, le=1e9),
        Option("network", "SECONDS", "drop a client that takes this long to send or to read"),
    ] = 30
    shutdown_grace: Annotated[
        Seconds, Option("network", "SECONDS", "time that open requests get after SIGTERM or Ctrl-C")
    ] = 25

    served_name: Annotated[
        tuple[str, ...], Option("model", "NAME", "what clients call the model; give one for each MODEL")
    ] = ()
    model_dir: Annotated[
        str | None, Option("model", "FOLDER", "folder whose models may be loaded over HTTP")
    ] = None
    on_demand: Annotated[
        bool, Option("model", "", "load prepared models, and those in --model-dir, when requests name them")
    ] = False
    idle_unload: Annotated[
        Seconds, Option("model", "SECONDS", "unload a model that was loaded on demand after this; 0 is never")
    ] = 600

    memory_mb: Annotated[
        Annotated[float, Meta(gt=0, le=2**30)] | None,
        Option(
            "machine", "MB", "budget for all models and their caches (default: nine tenths of free memory)"
        ),
    ] = None
    lock_pages: Annotated[bool, Option("machine", "", "keep the weights from being paged out")] = False
    keep_warm: Annotated[
        Seconds, Option("machine", "SECONDS", "read the weights this often while idle; 0 is off")
    ] = 0

    queue_size: Annotated[
        int,
        Meta(ge=1),
        Option("scheduling", "N", "open requests, running ones included, beyond which the answer is 429"),
    ] = QUEUE_SIZE

    server_tools: Annotated[
        tuple[Literal["calc"], ...],
        Option("other", "NAME", "tool that the server runs itself when a request declares it: calc"),
    ] = ()
    log_level: Annotated[
        LogLevel, Option("other", "LEVEL", f"the least that is logged: {', '.join(get_args(LogLevel))}")
    ] = "info"

    load_options: LoadOptions = LoadOptions()
    engine_options: EngineOptions = EngineOptions(queue_timeout=300)

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> Self:
        """The defaults, changed by what `check_options` has returned."""
        if "chat_template" in values:
            values = {**values, "chat_template": _read_template(values["chat_template"])}
        settings = cls(**fields_of(cls, values))
        if settings.api_key and settings.no_api_key:
            raise SettingError("--no-api-key is given, and so is a key, by --api-key or CISM_API_KEY")
        if not (settings.api_key or settings.no_api_key or is_loopback(settings.host)):
            raise SettingError(
                f"--host {settings.host} would let anyone who can reach this machine use the models; "
                "set CISM_API_KEY or --api-key, or give --no-api-key if that is what you want"
            )
        return msgspec.structs.replace(
            settings,
            load_options=LoadOptions(**fields_of(LoadOptions, values)),
            engine_options=msgspec.structs.replace(
                settings.engine_options, **fields_of(EngineOptions, values)
            ),
        )


class ServerKeywords(EngineKeywords, total=False):
    """The options of `create_app`, as editors and type checkers need them for `**options`."""

    host: str
    no_api_key: bool
    allow_origin: str | Sequence[str]
    allow_host: str | Sequence[str]
    allow_media_host: str | Sequence[str]
    sse_keepalive: float
    client_timeout: float
    shutdown_grace: float
    served_name: str | Sequence[str]
    model_dir: str | os.PathLike[str] | None
    on_demand: bool
    idle_unload: float
    memory_mb: float | None
    lock_pages: bool
    keep_warm: float
    server_tools: str | Sequence[str]
    log_level: LogLevel
    no_prefix_cache: bool
    precision: Precision
    act_precision: ActPrecision | None
    kv_precision: KvPrecision | None
    revision: str | None
    local_files_only: bool
    random_weights: bool
    threads: int | None
    kernel: str


class DeclaredOption(msgspec.Struct, frozen=True):
    """A field that has an `Option`, with the names that users know it by."""

    field: str
    annotation: Any
    default: object
    about: Option

    @property
    def keyword(self) -> str:
        """Its name. A switch that is on by default is named for turning it off."""
        return f"no_{self.field}" if self.default is True else self.field

    @property
    def flag(self) -> str:
        """Its name on the command line."""
        return "--" + self.keyword.replace("_", "-")

    @property
    def variable(self) -> str:
        """Its name in the environment."""
        return "CISM_" + self.keyword.upper()

    @property
    def is_list(self) -> bool:
        """Whether it takes several values."""
        return isinstance(self._kind, inspect.CollectionType)

    @property
    def _kind(self) -> inspect.Type:
        kind = inspect.type_info(self.annotation)
        return kind.types[0] if isinstance(kind, inspect.UnionType) else kind

    def convert(self, value: object) -> Any:
        """A value, or its text, as the field's type. Raises `SettingError` if it is not one in range."""
        try:
            return msgspec.convert(_parse(value, self._kind), self.annotation, strict=False)
        except msgspec.ValidationError as error:
            reason = str(error).partition(" - at `")[0].replace(" | null", "")
            names = f"{self.keyword} ({self.flag} or {self.variable}: {self.about.help})"
            raise SettingError(f"invalid {names}: {reason}") from None


def declared_options(*defaults: msgspec.Struct) -> dict[str, DeclaredOption]:
    """The options among the fields of these structs, by keyword. The structs' values are the defaults."""
    options = [
        DeclaredOption(field.name, field.type, default, note)
        for struct in defaults
        for field, default in zip(
            msgspec.structs.fields(struct), msgspec.structs.astuple(struct), strict=True
        )
        for note in get_args(field.type)
        if isinstance(note, Option)
    ]
    return {option.keyword: option for option in options}


SERVE_OPTIONS = declared_options(Settings(), Settings().load_options, Settings().engine_options)


def check_options(declared: Mapping[str, DeclaredOption], given: Mapping[str, object]) -> dict[str, Any]:
    """The values of the options that are set, by field. They come as values or as text; `None` is unset."""
    known = {option.field: option for option in declared.values()} | dict(declared)
    if unknown := given.keys() - known.keys():
        raise SettingError(f"unknown option: {', '.join(sorted(unknown))}")
    values = {}
    for name, value in given.items():
        option = known[name]
        if value is None:
            continue
        if name == option.field:
            values[name] = option.convert(value)
        elif option.convert(value):  # its `no_` form
            values[option.field] = False
    return values


def fields_of(kind: type[msgspec.Struct], values: Mapping[str, Any]) -> dict[str, Any]:
    """Those of `values` that are fields of `kind`."""
    return {name: value for name, value in values.items() if name in kind.__struct_fields__}


def _parse(value: object, kind: inspect.Type) -> object:
    """Parses the forms that people type and msgspec does not read. Anything else is returned as it is."""
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if isinstance(kind, inspect.CollectionType):
        entries = value if isinstance(value, list | tuple | set) else [value]
        parts = [part.strip() for entry in entries for part in str(entry).split(",")]
        return [_parse(part, kind.item_type) for part in parts if part]
    if not isinstance(value, str):
        return value
    with suppress(KeyError, ValueError):
        match kind:
            case inspect.BoolType():
                return _SWITCHES[value.lower()]
            case inspect.LiteralType():
                return value.lower()
            case inspect.IntType():
                return int(value)
            case inspect.FloatType():
                return float(value)
    return value


def is_loopback(host: str) -> bool:
    """Whether a name or address can only mean this machine."""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    mapped = address.ipv4_mapped if address.version == 6 else None  # as a dual-stack socket writes IPv4
    return (mapped or address).is_loopback


def is_template(value: str) -> bool:
    """Whether a value of `chat_template` is Jinja source, and not the name of a file."""
    return "{{" in value or "{%" in value


def _read_template(value: str) -> str:
    if is_template(value):
        return value
    try:
        source = Path(value).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise SettingError(f"cannot read --chat-template: {error}") from None
    if not is_template(source):
        raise SettingError(f"--chat-template {value} is empty, or holds no Jinja")
    return source
