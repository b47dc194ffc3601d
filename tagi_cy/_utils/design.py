"""Rows of inputs that remember their columns' names."""

from collections.abc import Iterator
from typing import Any, Self

import numpy as np

from tagi_cy._utils.types import Names


class Design(np.ndarray):
    """An array (n, X) whose `names` a model matches to its own columns, as it does a data frame's.

    Copies and selections of rows keep the names. Anything else gives a plain array.
    """

    names: Names = None

    @classmethod
    def of(cls, x: np.ndarray, names: Names) -> Any:
        if not names:
            return x
        design = x.view(cls)
        design.names = names
        return design

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return np.asarray(array)[()] if return_scalar else np.asarray(array)

    def __getitem__(self, key: Any) -> Any:
        part = np.asarray(self)[key]
        of_rows = not isinstance(key, tuple) or (
            len(key) == 2 and isinstance(key[1], slice) and key[1] == slice(None)
        )
        whole = (
            of_rows and (self.ndim == 2 or key is None) and np.shape(part)[-1:] == self.shape[-1:]
        )
        return Design.of(part, self.names) if whole and part.ndim <= 2 else part

    def __iter__(self) -> Iterator[Any]:
        return (self[k] for k in range(len(self)))

    def copy(self, order: Any = "C") -> Self:
        return Design.of(np.array(self, order=order), self.names)  # type: ignore[no-any-return]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return Design.of, (np.asarray(self), self.names)

    def __deepcopy__(self, memo: Any) -> Self:
        return self.copy()

    def __repr__(self) -> str:
        return repr(np.asarray(self))
