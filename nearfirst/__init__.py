"""A networked sensor emulator for distributed learning: the nearest answer first.

Names are imported on first use. Every command runs this module before it can handle SIGINT, so it
imports nothing at all, not even `typing`.
"""

TYPE_CHECKING = False  # type checkers treat this name as true
if TYPE_CHECKING:
    from nearfirst.api.async_connection import AsyncConnection, connect_async
    from nearfirst.api.connection import Connection, Reply, connect
    from nearfirst.api.estimators import NetworkClassifier, NetworkRegressor
    from nearfirst.api.experiments import compare, run, simulate
    from nearfirst.results.result import Comparison, Result
    from nearfirst.tables.options import ReadOptions
    from protocol.errors import NetworkError, UsageError

__all__ = [
    "AsyncConnection",
    "Comparison",
    "Connection",
    "NetworkClassifier",
    "NetworkError",
    "NetworkRegressor",
    "ReadOptions",
    "Reply",
    "Result",
    "UsageError",
    "compare",
    "connect",
    "connect_async",
    "run",
    "simulate",
]

_EXPORTS_BY_MODULE = {
    "nearfirst.api.async_connection": "AsyncConnection connect_async",
    "nearfirst.api.connection": "Connection Reply connect",
    "nearfirst.api.estimators": "NetworkClassifier NetworkRegressor",
    "nearfirst.api.experiments": "compare run simulate",
    "nearfirst.results.result": "Comparison Result",
    "nearfirst.tables.options": "ReadOptions",
    "protocol.errors": "NetworkError UsageError",
}

if not TYPE_CHECKING:  # or a type checker would accept any misspelt name

    def __getattr__(name: str) -> object:
        from importlib import import_module

        for module, names in _EXPORTS_BY_MODULE.items():
            if name in names.split():
                return getattr(import_module(module), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    from importlib.util import find_spec

    # `help` reads every listed attribute, so omit those whose import would fail.
    estimators = _EXPORTS_BY_MODULE["nearfirst.api.estimators"].split()
    return sorted({*globals(), *__all__}.difference(() if find_spec("sklearn") else estimators))
