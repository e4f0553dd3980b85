"""Register type inference rules as Numba typing templates."""

from collections.abc import Callable
from typing import Any

from numba.core import types
from numba.core.typing import templates


def register_call_typing(function: Callable[..., Any], resolve: Callable[..., Any]) -> None:
    """Type calls of `function` with `resolve(*argument_types)`: a signature, or None."""

    class _CallTemplate(templates.AbstractTemplate):
        key = staticmethod(function)

        def generic(self, arguments: Any, keywords: Any) -> Any:
            return resolve(*arguments)

    templates.infer_global(function, types.Function(_CallTemplate))


def register_field_typing(type_class: type, resolve: Callable[[Any, Any, str], Any]) -> None:
    """Type attributes of `type_class` with `resolve(typing_context, owner_type, name)`."""

    @templates.infer_getattr
    class _FieldTemplate(templates.AttributeTemplate):
        key = type_class

        def generic_resolve(self, owner_type: Any, name: str) -> Any:
            return resolve(self.context, owner_type, name)
