"""What the library raises. Each message is one line that names the cause."""


class CismError(Exception):
    """The base of every error that the library raises on purpose."""


class ModelError(CismError):
    """A model is missing, damaged, unsupported or too large."""


class SettingError(CismError, ValueError):
    """A load-time setting has a value that cannot be honoured."""
