"""All that we use of JAX beyond its public interface.

A release of JAX may move any of it. Nothing is looked up at import, and each function that looks
something up raises `MovedError`, so that its caller can leave the program to XLA.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
import os
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax

from stridewise.errors import UnsupportedError

_OWN_SOURCE = os.path.join(os.path.dirname(jax.__file__), "_src", "")
# Functions in these files of JAX's wrap the user's, as a pullback does, so they count as user code.
_WRAPPERS = tuple(f"{_OWN_SOURCE}{name}.py" for name in ("api", "test_util", "tree_util"))

plain_jit = jax.jit  # as it is before a program sets `jax.jit = sw.jit`
_warned = False


class MovedError(UnsupportedError):
    """This release of JAX lacks something that we need."""

    def report(self, *, fallback: bool) -> None:
        """Raise, or else warn once in the life of the process."""
        global _warned
        if not fallback:
            raise self
        if not _warned:
            _warned = True
            warnings.warn(f"{self}. XLA runs the program instead.", RuntimeWarning, stacklevel=3)


@contextlib.contextmanager
def _looking_up() -> Iterator[None]:
    try:
        yield
    except (AttributeError, ImportError, LookupError, TypeError) as error:
        raise MovedError(
            f"this release of Stridewise does not work with JAX {jax.__version__} ({error!r})"
        ) from error


class LoweredCall(NamedTuple):
    """Where a function has just been lowered."""

    module: Any
    symbols: Any  # the module's symbol table
    platforms: tuple[str, ...]
    is_local: bool  # if not, XLA may shard the function's arrays across devices
    in_shard_map: bool
    is_exported: bool
    constants: list[Any]  # the arrays that it closes over, if JAX passes them as arguments


@functools.cache
def wrap_jit_lowering(wrapper: Callable[[str, LoweredCall, Callable[..., Any]], Any]) -> None:
    """Route each `jit` within a program through `wrapper(name, site, lower)`.

    `lower(name=...)` lowers the `jit` under another name.
    """

    def rule(context: Any, *args: Any, **params: Any) -> Any:
        lower = functools.partial(plain.rule, context, *args, **params)
        try:
            with _looking_up():
                name, module = params["name"], context.module_context
                site = LoweredCall(
                    module.module,
                    module.symbol_table,
                    tuple(module.platforms),
                    _is_local(module.axis_context),
                    bool(getattr(module.axis_context, "manual_axes", ())),
                    module.lowering_parameters.for_export,
                    _hoisted(params["jaxpr"]),
                )
        except MovedError as moved:
            moved.report(fallback=True)
            return lower()
        return wrapper(name, site, lower)

    with _looking_up():
        from jax.extend.core.primitives import jit_p
        from jax.interpreters import mlir

        plain = mlir._lowerings[jit_p]
        # Registering for the CPU alone would break multi-platform export of every jit.
        mlir.register_lowering(jit_p, rule, inline=plain.inline, cacheable=False)


class Program(NamedTuple):
    """A whole program that JAX is about to lower."""

    name: str
    platforms: tuple[str, ...]
    is_local: bool
    is_exported: bool
    is_users: bool  # false if it is all JAX's own code, as an eager `jnp` call is
    sole_jit: str | None  # the name of the `jit` that is all of the program, if one is
    constants: list[Any]  # as in a `LoweredCall`


@functools.cache
def wrap_module_lowering(wrapper: Callable[[Program, Callable[[], Any]], None]) -> None:
    """Route each whole program through `wrapper(program, lower)`. `lower` gives the module."""

    def lower_program(*args: Any, **kwargs: Any) -> Any:
        lower = functools.cache(lambda: plain(*args, **kwargs))
        try:
            with _looking_up():
                program = _describe(*args, **kwargs)
        except MovedError as moved:
            moved.report(fallback=True)
        else:
            wrapper(program, lambda: lower().module)
        return lower()

    with _looking_up():
        mlir: Any = importlib.import_module("jax._src.interpreters.mlir")
        plain, mlir.lower_jaxpr_to_module = mlir.lower_jaxpr_to_module, lower_program


@functools.cache
def after_module_lowering(finish: Callable[[Any], None]) -> None:
    """Hand each module to `finish`, once JAX has lowered all of it."""

    def lower_program(*args: Any, **kwargs: Any) -> Any:
        finish((lowered := plain(*args, **kwargs)).module)
        return lowered

    with _looking_up():
        mlir: Any = importlib.import_module("jax._src.interpreters.mlir")
        plain, mlir.lower_jaxpr_to_module = mlir.lower_jaxpr_to_module, lower_program


def wrap_calls(wrapper_for: Callable[[Any, Any], Callable[..., Any] | None]) -> None:
    """Offer each module that XLA compiles to `wrapper_for(module, executable)`.

    If that gives a wrapper, each call becomes `wrapper(plain, *args)`, on JAX's slow path.
    """

    def compile(computation: Any, *args: Any, **kwargs: Any) -> Any:
        executable = plain(computation, *args, **kwargs)
        with _looking_up():
            is_new = not isinstance(executable.unsafe_call, functools.partial)  # JAX caches them.
            if wrapper := is_new and wrapper_for(computation._hlo, executable):
                executable._unsafe_call = functools.partial(wrapper, executable.unsafe_call)
        return executable

    with _looking_up():
        pxla: Any = importlib.import_module("jax._src.interpreters.pxla")
        plain, pxla.MeshComputation.compile = pxla.MeshComputation.compile, compile


@functools.cache
def wrap_export_check(on_refusal: Callable[[ValueError], None]) -> None:
    """When `jax.export` refuses a module, `on_refusal` gets the error and may raise another."""

    def check(*args: Any, **kwargs: Any) -> Any:
        try:
            return plain(*args, **kwargs)
        except ValueError as refusal:
            on_refusal(refusal)
            raise

    with _looking_up():
        export: Any = importlib.import_module("jax._src.export._export")
        plain, export._check_module = export._check_module, check


def _describe(name: str, jaxpr: Any, **options: Any) -> Program:
    is_jit = len(jaxpr.eqns) == 1 and jaxpr.eqns[0].primitive.name == "jit"
    return Program(
        name,
        tuple(options["platforms"]),
        _is_local(options["axis_context"]),
        options["lowering_parameters"].for_export,
        name.startswith("jit") and _holds_user_code(jaxpr.jaxpr),
        jaxpr.eqns[0].params["name"] if is_jit else None,
        _hoisted(jaxpr),
    )


def _hoisted(closed: Any) -> list[Any]:
    core: Any = importlib.import_module("jax._src.core")
    return [array for array, _ in core.jaxpr_const_args(closed.jaxpr)]


def constants_of(lowered: Any) -> list[Any]:
    """The arrays that a lowered program takes before the caller's arguments."""
    with _looking_up():
        return list(lowered._lowering.const_args)


def platforms_of(lowered: Any) -> tuple[str, ...]:
    """The platforms that a program was lowered for."""
    with _looking_up():
        return tuple(lowered._lowering._platforms)


def _holds_user_code(jaxpr: Any) -> bool:
    """Whether this function, or a body or a branch in it, was written outside JAX itself."""
    from jax.extend.core import subjaxprs

    pending, seen = [jaxpr], set()
    while pending:
        if (jaxpr := pending.pop()) not in seen:
            place = jaxpr.debug_info.func_src_info or _OWN_SOURCE
            if _OWN_SOURCE not in place or any(file in place for file in _WRAPPERS):
                return True
            seen.add(jaxpr)
            pending += subjaxprs(jaxpr)
    return False


def _is_local(axes: Any) -> bool:
    """Whether XLA will not shard the arrays. It would gather a custom call's onto every device."""
    if hasattr(axes, "manual_axes"):
        return all(size == 1 or name in axes.manual_axes for name, size in axes.mesh.shape.items())
    return bool(getattr(axes, "num_devices", 1) == 1)


def static_arguments(fun: Any) -> dict[str, Any]:
    """The `static_argnums` and `static_argnames` of a `jax.jit`. Other functions have none."""
    is_jit = isinstance(fun, jax.stages.Wrapped) and not inspect.ismethod(fun)
    info = getattr(fun, "_jit_info", None) if is_jit else None
    keys = "static_argnums", "static_argnames"
    return {key: value for key in keys if (value := getattr(info, key, None))}


def forget_failed_calls(jitted: Any) -> None:
    """Clear the jit's call cache. After a call raises, JAX sends like calls down its slow path."""
    with contextlib.suppress(AttributeError):
        jitted._clear_cache()


def load_executable(client: Any, text: str, device: Any) -> Any:
    """Have XLA compile a module for one device."""
    with _looking_up():
        from jax.extend.backend import get_compile_options
        from jaxlib.xla_client import DeviceList

        return client.compile_and_load(text, DeviceList((device,)), get_compile_options(1, 1))
