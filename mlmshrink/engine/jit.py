"""Compiling kernels with Numba, and calling BLAS and LAPACK from inside them."""

import gc
import hashlib
import sys
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar, cast, overload

from llvmlite import binding, ir
from numba.core import caching, cgutils, codegen, compiler, config, types
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import CPUDispatcher
from numba.extending import get_cython_function_address, intrinsic

Function = TypeVar("Function", bound=Callable[..., Any])

_ROUTINES = {"blas": ("dgemm", "dtrsm"), "lapack": ("dpotrf", "dtrtri", "dposv", "dsyev", "dgesv")}
# Levels or rows at a time, so that several passes over them stay in cache.
TILE = 1024


@cache
def _source_digest() -> str:
    """A hash of all that a kernel can import: the engine and the modules at the package's root."""
    engine = Path(__file__).parent
    paths = sorted([*engine.rglob("[!.]*.py"), *engine.parent.glob("[!.]*.py")], key=str)
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


@cache
def _explain_the_wait() -> None:
    print(
        "mlmshrink is compiling its kernels. This takes a few seconds, on first use only.",
        file=sys.stderr,
    )


class _Cache(caching.FunctionCache):
    """Numba's own cache watches a kernel's file, and misses a helper or a constant in another."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        # Unlike the source's stamp, this is compared before the old argument types are unpickled.
        self._cache_file._version += _source_digest()

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        if (loaded := super().load_overload(sig, target_context)) is None:
            _explain_the_wait()
        return loaded


class _NoCache(caching.NullCache):
    def load_overload(self, sig: Any, target_context: Any) -> None:
        _explain_the_wait()


class _Library(codegen.JITCodeLibrary):
    def add_ir_module(self, ir_module: Any) -> None:
        """A copy of a subroutine at each of its calls would take as long to compile again."""
        for function in ir_module.functions:
            if not function.is_declaration:
                function.attributes.add("noinline")
        super().add_ir_module(ir_module)

    def _optimize_functions(self, ll_module: Any) -> None:
        """Leave all to the passes over the whole module, which come later and do the same."""
        ll_module.data_layout = self._codegen._data_layout


class _Compiler(compiler.Compiler):
    def compile_extra(self, func: Callable[..., Any]) -> Any:
        self.state.library = _Library(self.state.targetctx.codegen(), func.__qualname__)
        self.state.library.enable_object_caching()
        return super().compile_extra(func)


class _Kernel(CPUDispatcher):
    """Compiled even under ``NUMBA_DISABLE_JIT``, since `fortran` has no form in Python."""

    vectorised: bool

    def enable_caching(self) -> None:
        try:
            self._cache: Any = _Cache(self.py_func)
        except RuntimeError:
            # Neither the package nor the user's cache folder is writable.
            self._cache = _NoCache()

    def compile(self, sig: Any) -> Any:
        # Numba's versions of NumPy's functions obey that setting too.
        settings, changes = vars(config), {"DISABLE_JIT": 0, "LOOP_VECTORIZE": self.vectorised}
        changes["OPT"] = type(settings["OPT"])(2 if self.vectorised else 1)
        with global_compiler_lock:
            before = {name: settings[name] for name in changes}
            settings.update(changes)
            # Collecting garbage among the compiler's many small objects takes a fifth of its time.
            collecting = gc.isenabled()
            gc.disable()
            try:
                return super().compile(sig)
            finally:
                settings.update(before)
                if collecting:
                    gc.enable()


def _compiled(function: Function, vectorised: bool, **options: Any) -> Function:
    # Kernels take their scratch space as arguments, and so need no reference counts.
    options |= {"nopython": True, "nogil": True, "_nrt": False, "no_cfunc_wrapper": True}
    options |= {"error_model": "numpy", "fastmath": {"contract", "reassoc"}}
    compiled = _Kernel(function, locals={}, targetoptions=options, pipeline_class=_Compiler)
    compiled.vectorised = vectorised
    return cast(Function, compiled)


@overload
def kernel(function: Function, /) -> Function: ...
@overload
def kernel(*, vectorised: bool) -> Callable[[Function], Function]: ...
def kernel(function: Any = None, *, vectorised: bool = True) -> Any:
    """Compile on first use, free of the GIL, and keep the machine code for later processes.

    A kernel whose loops are short or scattered compiles faster if it is not ``vectorised``.
    """
    if function is None:
        return partial(kernel, vectorised=vectorised)
    compiled = _compiled(function, vectorised)
    compiled.enable_caching()
    return compiled


def subroutine(function: Function) -> Function:
    """Compile a function that only kernels call, and that is cached as a part of them."""
    return _compiled(function, False, no_cpython_wrapper=True)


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
    """``fortran("dpotrf", ("L", n, a, lda))`` calls SciPy's routine, and returns its info.

    An array stands for the address of its first element, a string for one argument a letter, and
    a tuple for its items. Calling by symbol, unlike by ctypes pointer, leaves the kernel cacheable.
    """
    if not isinstance(name, types.StringLiteral):
        return None

    def generate(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        info = cgutils.alloca_once_value(builder, ir.IntType(32)(0))
        addresses = _addresses(context, builder, arguments, values[1])
        addresses += [info] * (name.literal_value in _ROUTINES["lapack"])
        pointers = [builder.bitcast(address, cgutils.voidptr_t) for address in addresses]
        prototype = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t] * len(pointers))
        symbol = f"mlmshrink_{name.literal_value}"
        builder.call(cgutils.get_or_insert_function(builder.module, prototype, symbol), pointers)
        return builder.load(info)

    return types.int32(name, arguments), generate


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

for _library, _names in _ROUTINES.items():
    for _name in _names:
        _address = get_cython_function_address(f"scipy.linalg.cython_{_library}", _name)
        binding.add_symbol(f"mlmshrink_{_name}", _address)
