"""Refusing changes to a fit or a model, which its methods would not see."""

from typing import TYPE_CHECKING, ClassVar


class ReadOnly:
    """What the class defines cannot be assigned or deleted. Users may attach other attributes."""

    _remedy: ClassVar[str]
    # Names that the class lacks, but that users would expect to have an effect.
    _reserved: ClassVar[frozenset[str]] = frozenset()

    def _refuse_change(self, name: str) -> None:
        if not name.startswith("_") and (name in self._reserved or hasattr(type(self), name)):
            raise AttributeError(f"{name} cannot be changed. {self._remedy}")

    # A type checker that saw these would accept any misspelt attribute.
    if not TYPE_CHECKING:

        def __setattr__(self, name: str, value: object) -> None:
            self._refuse_change(name)
            super().__setattr__(name, value)

        def __delattr__(self, name: str) -> None:
            self._refuse_change(name)
            super().__delattr__(name)
