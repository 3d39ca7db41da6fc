"""Compiling kernels with Numba, and calling BLAS and LAPACK from inside them."""

import contextlib
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
from llvmlite import binding, ir
from numba.core import cgutils, event, types
from numba.extending import get_cython_function_address, intrinsic

Function = TypeVar("Function", bound=Callable[..., Any])

_ROUTINES = {"blas": ("dgemm", "dtrsm"), "lapack": ("dpotrf", "dtrtri", "dsyev")}


def kernel(function: Function) -> Function:
    """Compile on first use, free of the GIL, and keep the machine code for later processes."""
    compiled = numba.njit(nogil=True, error_model="numpy", fastmath={"contract", "reassoc"})(
        function
    )
    # Numba raises when neither the package nor the user's cache folder is writable.
    with contextlib.suppress(RuntimeError):
        compiled.enable_caching()
    return cast(Function, compiled)


def _addresses(context: Any, builder: Any, kind: Any, value: Any) -> list[Any]:
    if isinstance(kind, types.Tuple | types.UniTuple):
        items = zip(kind.types, cgutils.unpack_tuple(builder, value), strict=True)
        return [address for item in items for address in _addresses(context, builder, *item)]
    if isinstance(kind, types.Array):
        return [context.make_array(kind)(context, builder, value).data]
    values = [value]
    if isinstance(kind, types.StringLiteral):
        values = [ir.IntType(8)(ord(letter)) for letter in kind.literal_value]
    elif isinstance(kind, types.Integer):
        values = [context.cast(builder, value, kind, types.int32)]
    return [cgutils.alloca_once_value(builder, value) for value in values]


def _fortran(_typing: Any, name: Any, arguments: Any) -> Any:
    """``fortran("dpotrf", ("L", n, a, lda, info))`` calls SciPy's copy of that routine.

    An array stands for the address of its first element, a string for one argument a letter, and
    a tuple for its items. Calling by symbol, unlike by ctypes pointer, leaves the kernel cacheable.
    """
    if not isinstance(name, types.StringLiteral):
        return None

    def generate(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        addresses = _addresses(context, builder, arguments, values[1])
        pointers = [builder.bitcast(address, cgutils.voidptr_t) for address in addresses]
        prototype = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t] * len(pointers))
        symbol = f"mlmshrink_{name.literal_value}"
        builder.call(cgutils.get_or_insert_function(builder.module, prototype, symbol), pointers)
        return context.get_dummy_value()

    return types.none(name, arguments), generate


fortran: Any = intrinsic(prefer_literal=True)(_fortran)


def _prefetch(_typing: Any, array: Any, index: Any) -> Any:
    """``prefetch(array, i)`` starts loading the i-th stored element, and does not wait for it."""

    def generate(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        (start,) = _addresses(context, builder, array, values[0])
        place = builder.gep(start, [context.cast(builder, values[1], index, types.intp)])
        arguments = [builder.bitcast(place, cgutils.voidptr_t), *map(ir.IntType(32), (0, 3, 1))]
        prototype = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
        hint = cgutils.get_or_insert_function(builder.module, prototype, "llvm.prefetch.p0")
        builder.call(hint, arguments)
        return context.get_dummy_value()

    return types.none(array, index), generate


prefetch: Any = intrinsic(_prefetch)


class _CompileNotice(event.Listener):
    """Explains the wait, once, when a kernel was not in the cache."""

    said = False

    def on_start(self, started: event.Event) -> None:
        if not self.said and started.data["dispatcher"].py_func.__module__.startswith("mlmshrink."):
            self.said = True
            print(
                "mlmshrink is compiling its kernels. This takes a few seconds, on first use only.",
                file=sys.stderr,
            )

    def on_end(self, ended: event.Event) -> None:
        """Numba requires this method."""


event.register("numba:compile", _CompileNotice())
for _library, _names in _ROUTINES.items():
    for _name in _names:
        _address = get_cython_function_address(f"scipy.linalg.cython_{_library}", _name)
        binding.add_symbol(f"mlmshrink_{_name}", _address)
