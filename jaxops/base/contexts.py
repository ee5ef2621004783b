"""Context managers that also decorate, and leave the decorated function fit for cloudpickle."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclasses.dataclass
class Context:
    """Enters `make(*arguments)`, anew for each decorated call. A generator would not pickle."""

    make: Callable[..., contextlib.AbstractContextManager[Any]]
    arguments: tuple[Any, ...] = ()
    _entered: list[contextlib.AbstractContextManager[Any]] = dataclasses.field(default_factory=list)

    def __enter__(self) -> None:
        context = self.make(*self.arguments)
        context.__enter__()
        self._entered.append(context)

    def __exit__(self, *error: Any) -> None:
        self._entered.pop().__exit__(*error)

    def __call__(self, fn: Function) -> Function:
        make, arguments = self.make, self.arguments

        @functools.wraps(fn)
        def decorated(*args: Any, **kwargs: Any) -> Any:
            with make(*arguments):
                return fn(*args, **kwargs)

        return decorated  # type: ignore[return-value]
