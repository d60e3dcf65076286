"""A numba type for LANES float32 values, with the operations that kernels need. Each rounds as IEEE 754 says."""

import math
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import float32, types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

from ekiden_engine.backends.cpu.compiler import helper
from ekiden_engine.backends.cpu.target import LANES

Vector = Any
I8, I16, I32, I64 = map(ir.IntType, (8, 16, 32, 64))
FLOATS = ir.VectorType(ir.FloatType(), LANES)
INTS = ir.VectorType(I32, LANES)
_HALVES = ir.VectorType(ir.HalfType(), LANES)
_BYTES = ir.VectorType(I8, LANES)
LINE_BYTES = 64


class _Primitive(types.Type):
    """A numba type that is held as one LLVM type."""


_LLVM_TYPES: dict[str, Any] = {}


@register_model(_Primitive)
class _PrimitiveModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _LLVM_TYPES[numba_type.name])


def primitive_type(name: str, llvm_type: Any) -> Any:
    """A new numba type, for an LLVM type that numba lacks."""
    _LLVM_TYPES[name] = llvm_type
    return _Primitive(name)


VECTOR = primitive_type(f"float32x{LANES}", FLOATS)


def emitted(result: Any, *parameters: Any, takes_types: bool = False) -> Callable[[Callable[..., Any]], Any]:
    """Turn `emit(builder, *values)`, which emits LLVM IR, into a function that kernels can call.

    `result` and `parameters` are numba types. A parameter of None takes its argument's type, and a result of None takes
    the first parameter's. With `takes_types`, `emit` gets the list of the parameters' types before their values.
    """

    def decorate(emit: Callable[..., Any]) -> Any:
        def define(typing: Any, *given: Any) -> Any:
            resolved = [parameter or argument for parameter, argument in zip(parameters, given, strict=True)]

            def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
                pairs = zip(cgutils.unpack_tuple(builder, values[0]), given, resolved, strict=True)
                cast = [context.cast(builder, *pair) for pair in pairs]
                value = emit(builder, resolved, *cast) if takes_types else emit(builder, *cast)
                return context.get_dummy_value() if result == types.void else value

            return (result or resolved[0])(types.StarArgTuple.from_types(given)), generate

        define.__name__ = emit.__name__
        return intrinsic(define)

    return decorate


def emit_call(b: Any, name: str, result: Any, *values: Any) -> Any:
    """Emit a call to the LLVM intrinsic or C function `name`, whose return type is `result`."""
    function_type = ir.FunctionType(result, [value.type for value in values])
    return b.call(cgutils.get_or_insert_function(b.module, function_type, name), values)


def emit_math(b: Any, name: str, *values: Any) -> Any:
    """Emit a call to an LLVM intrinsic on vectors, such as "fma"."""
    return emit_call(b, f"llvm.{name}.v{LANES}f32", FLOATS, *values)


def emit_splat(b: Any, scalar: Any, count: int = LANES) -> Any:
    """Emit a vector with `scalar` in every lane."""
    empty = ir.VectorType(scalar.type, count)(None)
    return b.shuffle_vector(b.insert_element(empty, scalar, I32(0)), empty, ir.VectorType(I32, count)(0))


def emit_load(b: Any, pointer: Any, offset: Any) -> Any:
    """Load float32 values, or widen float16 or int8 ones."""
    address = b.gep(pointer, [offset])
    if pointer.type.pointee == I8:
        return b.sitofp(b.load(b.bitcast(address, _BYTES.as_pointer()), align=1), FLOATS)
    if pointer.type.pointee == I16:
        return b.fpext(b.load(b.bitcast(address, _HALVES.as_pointer()), align=2), FLOATS)
    return b.load(b.bitcast(address, FLOATS.as_pointer()), align=4)


def emit_store(b: Any, pointer: Any, offset: Any, value: Any) -> None:
    b.store(value, b.bitcast(b.gep(pointer, [offset]), FLOATS.as_pointer()), align=4)


def emit_prefetch(b: Any, address: Any, to_write: bool = False) -> None:
    """Start reading a cache line into L2. Any address is safe."""
    line = b.bitcast(address, I8.as_pointer())
    emit_call(b, "llvm.prefetch.p0", ir.VoidType(), line, I32(int(to_write)), I32(2), I32(1))


def emit_advance_bytes(b: Any, pointer: Any, count: Any) -> Any:
    return b.bitcast(b.gep(b.bitcast(pointer, I8.as_pointer()), [count]), pointer.type)


def emit_part(b: Any, vector: Any, start: int, count: int) -> Any:
    """A shorter vector, of `count` lanes from `start` on."""
    return b.shuffle_vector(vector, vector, ir.VectorType(I32, count)(list(range(start, start + count))))


def emit_fold(b: Any, value: Any, combine: Callable[[Any, Any], Any]) -> Any:
    """Combine the upper half of the lanes with the lower, until one lane is left."""
    while half := value.type.count // 2:
        value = combine(emit_part(b, value, 0, half), emit_part(b, value, half, half))
    return b.extract_element(value, I32(0))


def emit_larger(b: Any, x: Any, y: Any) -> Any:
    return b.select(b.fcmp_ordered(">", x, y), x, y)


advance_bytes = emitted(None, None, types.int64)(emit_advance_bytes)
load = emitted(VECTOR, None, types.int64)(emit_load)
store = emitted(types.void, None, types.int64, VECTOR)(emit_store)
splat = emitted(VECTOR, float32)(emit_splat)
maximum = emitted(VECTOR, VECTOR, VECTOR)(emit_larger)


@emitted(None, None, types.int64)
def advance(b: Any, pointer: Any, count: Any) -> Any:
    """The pointer `count` elements further on."""
    return b.gep(pointer, [count])


@emitted(None, None, None)
def cast_like(b: Any, model: Any, pointer: Any) -> Any:
    """`pointer`, with the type of `model`."""
    return b.bitcast(pointer, model.type)


@emitted(types.boolean, None)
def is_null(b: Any, pointer: Any) -> Any:
    return cgutils.is_null(b, pointer)


@emitted(VECTOR, None, types.int64, types.int64, float32)
def load_before(b: Any, pointer: Any, offset: Any, end: Any, filler: Any) -> Any:
    """Like `load`, with `filler` in place of the values from `end` on. Those are read, so they must be mapped."""
    count = emit_splat(b, b.trunc(b.sub(end, offset), I32))
    inside = b.icmp_signed("<", INTS(list(range(LANES))), count)
    return b.select(inside, emit_load(b, pointer, offset), emit_splat(b, filler))


@emitted(VECTOR, VECTOR, VECTOR, VECTOR)
def fma(b: Any, x: Any, y: Any, addend: Any) -> Any:
    return emit_math(b, "fma", x, y, addend)


@emitted(VECTOR, VECTOR, VECTOR, VECTOR, VECTOR)
def where_at_least(b: Any, x: Any, bound: Any, then: Any, otherwise: Any) -> Any:
    """In each lane, `then` if x >= bound, and else `otherwise`."""
    return b.select(b.fcmp_ordered(">=", x, bound), then, otherwise)


@emitted(float32, VECTOR)
def lane_max(b: Any, x: Any) -> Any:
    return emit_fold(b, x, lambda left, right: emit_larger(b, left, right))


@emitted(VECTOR, VECTOR)
def exp_nonpositive(b: Any, x: Any) -> Any:
    """e**x for x <= 0, to about 2e-7. Under -70 it is 0, so that no product with a float16 is subnormal and slow."""

    def constant(value: float) -> Any:
        return FLOATS([value] * LANES)

    rounder = constant(1.5 * 2**23 + 127)  # Leaves round(x / ln 2) + 127 in the low bits of the sum.
    shifted = emit_math(b, "fma", x, constant(1 / math.log(2)), rounder)
    power, rest = b.fsub(shifted, rounder), x
    for part_of_ln2 in (355 / 512, math.log(2) - 355 / 512):
        rest = emit_math(b, "fma", power, constant(-part_of_ln2), rest)
    series = constant(1 / math.factorial(6))
    for degree in reversed(range(6)):
        series = emit_math(b, "fma", series, rest, constant(1 / math.factorial(degree)))
    scale = b.bitcast(b.shl(b.bitcast(shifted, INTS), INTS([23] * LANES)), FLOATS)
    tiny = b.fcmp_ordered("<", x, constant(-70.0))
    return b.fmul(b.select(tiny, constant(0.0), series), b.select(tiny, constant(0.0), scale))


def _define_operator(python_operator: Any, instruction: str) -> None:
    """Make a Python operator on two vectors compile to an LLVM instruction."""
    apply = emitted(VECTOR, VECTOR, VECTOR)(lambda b, x, y: getattr(b, instruction)(x, y))
    overload(python_operator, jit_options={"forceinline": True})(
        lambda x, y: (lambda x, y: apply(x, y)) if x == y == VECTOR else None
    )


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")


@emitted(types.void, None)
def _claim_line(b: Any, address: Any) -> None:
    emit_prefetch(b, address, to_write=True)


@helper
def claim(floats: Any, count: int) -> None:
    """Prefetch, for writing, the `count` floats that a task is about to write.

    Taking the next task waits until this one's writes have landed, so it pays to own their cache lines early.
    """
    for index in range(0, count, LINE_BYTES // 4):
        _claim_line(advance(floats, index))


@helper
def largest(values: Any, start: int, end: int) -> float:
    """The maximum of a range of whole vectors."""
    best = splat(-math.inf)
    for index in range(start, end, LANES):
        best = maximum(load(values, index), best)
    return lane_max(best)
