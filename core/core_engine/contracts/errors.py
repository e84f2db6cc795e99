"""Errors whose message is written for the user: what was found, what was needed and what to do."""


class EngineError(Exception):
    """The base of every error that the engine raises on purpose."""


class ConfigError(EngineError, ValueError):
    """An engine argument or a checkpoint cannot be used."""


class PluginError(EngineError):
    """A plugin does not fit the core, its library or the model."""


class RequestError(EngineError, ValueError):
    """One request is refused. The engine goes on serving others."""
