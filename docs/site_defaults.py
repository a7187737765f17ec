"""Show a default in the API reference as its value, such as 200, instead of its constant, such as QUEUE_SIZE."""

import griffe


class DefaultValues(griffe.Extension):
    def on_function(self, *, func: griffe.Function, **_: object) -> None:
        for parameter in func.parameters:
            parameter.default = _resolve_default(parameter.default, func.modules_collection)


def _resolve_default(default: str | griffe.Expr | None, modules: griffe.ModulesCollection) -> str | griffe.Expr | None:
    if not isinstance(default, griffe.ExprName | griffe.ExprAttribute):
        return default
    try:
        value = _resolve_default(modules[default.canonical_path].value, modules)
    except (KeyError, AttributeError, griffe.AliasResolutionError):  # not a constant of this package
        return default
    return value if isinstance(value, str) else default
