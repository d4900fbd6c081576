"""A thin layer over llvmlite, to write a kernel's loops and arithmetic in Python and compile for this CPU."""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import binding, ir

INT, INT32, FLOAT, POINTER = ir.IntType(64), ir.IntType(32), ir.FloatType(), ir.PointerType()


def _operator(on_ints: str, on_floats: str, *condition: str) -> Callable[["Value", "Value | float"], "Value"]:
    def apply(left: "Value", right: "Value | float") -> "Value":
        is_float = getattr(left.raw.type, "element", None) == FLOAT
        emit = getattr(left.code, on_floats if is_float else on_ints)
        return Value(left.code, emit(*condition, left.raw, left.like(right)))

    return apply


class Value:
    """An integer or a vector in the generated code. Arithmetic on it emits instructions."""

    def __init__(self, code: ir.IRBuilder, raw: ir.Value) -> None:
        self.code, self.raw = code, raw

    def like(self, other: "Value | float") -> ir.Value:
        """Returns `other` as an LLVM value. A Python number becomes a constant of this value's type."""
        return (
            other.raw
            if isinstance(other, Value)
            else self.raw.type(int(other) if self.raw.type == INT else other)
        )

    __add__, __sub__ = _operator("add", "fadd"), _operator("sub", "fsub")
    __mul__, __truediv__ = _operator("mul", "fmul"), _operator("sdiv", "fdiv")
    __lt__, __gt__, equals = (_operator("icmp_signed", "fcmp_ordered", sign) for sign in ("<", ">", "=="))

    def unless(self, condition: "Value", other: "Value | float") -> "Value":
        """Selects `other` where `condition` is true, and this value elsewhere."""
        return Value(self.code, self.code.select(condition.raw, self.like(other), self.raw))

    def at_most(self, bound: "Value | float") -> "Value":
        """A NaN stays NaN, here and in `at_least`."""
        return self.unless(self > bound, bound)

    def at_least(self, bound: "Value | float") -> "Value":
        return self.unless(self < bound, bound)


class Function:
    """Builds a function that takes integers and returns nothing. Addresses are integers, in bytes."""

    def __init__(self, module: ir.Module, name: str, arguments: int, lanes: int) -> None:
        self.raw = ir.Function(module, ir.FunctionType(ir.VoidType(), [INT] * arguments), name)
        self._code = ir.IRBuilder(self.raw.append_basic_block())
        self.arguments = [self._value(each) for each in self.raw.args]
        self.lanes, self._floats, self._ints = lanes, ir.VectorType(FLOAT, lanes), ir.VectorType(INT32, lanes)

    def finish(self) -> None:
        self._code.ret_void()

    def integer(self, number: "int | Value") -> Value:
        return number if isinstance(number, Value) else self._value(INT(number))

    def vector(self, number: float) -> Value:
        return self._value(self._floats(number))

    def when(self, condition: Value) -> Any:
        return self._code.if_then(condition.raw)

    @contextmanager
    def loop(self, start: "int | Value", stop: Value, step: int = 1) -> Iterator[Value]:
        index = Variable(self.integer(start))
        with self.repeat(lambda: index.get() < stop):
            yield index.get()
            index.set(index.get() + step)

    @contextmanager
    def repeat(self, condition: Callable[[], Value]) -> Iterator[None]:
        self._code.branch(top := self._code.append_basic_block())
        self._code.position_at_end(top)
        with self.when(condition()):
            yield
            self._code.branch(top)

    def call(self, function: "Function | Value", *arguments: Value) -> None:
        """Calls another `Function`, or the C function at an address."""
        kind = ir.FunctionType(ir.VoidType(), [INT] * len(arguments)).as_pointer()
        target = function.raw if isinstance(function, Function) else self._code.inttoptr(function.raw, kind)
        self._code.call(target, [each.raw for each in arguments])

    def read(self, address: Value) -> Value:
        """Reads an integer. Like `write` and `count_down`, it is atomic and orders memory across threads."""
        return self._value(self._code.load_atomic(self._pointer(address), "acquire", 8, typ=INT))

    def write(self, address: Value, number: "int | Value") -> None:
        self._code.atomic_rmw("xchg", self._pointer(address), self.integer(number).raw, "acq_rel")

    def count_down(self, address: Value) -> Value:
        """Subtracts 1, and returns the new value."""
        return self._value(self._code.atomic_rmw("sub", self._pointer(address), INT(1), "acq_rel")) - 1

    def save_float_mode(self, address: Value) -> None:
        """Stores this thread's MXCSR register, which controls rounding and the flushing of denormals."""
        self._intrinsic("x86.sse.stmxcsr", ir.VoidType(), self._pointer(address))

    def load_float_mode(self, address: Value) -> None:
        self._intrinsic("x86.sse.ldmxcsr", ir.VoidType(), self._pointer(address))

    def first_lanes(self, count: Value) -> Value:
        """Returns a mask of the first `count` lanes, for `load` and `store`."""
        counts = self._splat(self._code.trunc(count.at_most(self.lanes).raw, INT32))
        return self._value(self._ints(list(range(self.lanes)))) < counts

    def load(self, address: Value, mask: Value | None = None) -> Value:
        return self._load(address, mask, self._floats, "f32")

    def load_bools(self, address: Value, mask: Value | None) -> Value:
        return self._load(address, mask, ir.VectorType(ir.IntType(8), self.lanes), "i8") > 0

    def store(self, address: Value, vector: Value, mask: Value | None = None) -> None:
        if mask is None:
            self._code.store(vector.raw, self._pointer(address), align=4)
        else:
            arguments = vector.raw, self._pointer(address), INT32(4), mask.raw
            self._intrinsic(f"masked.store.v{self.lanes}f32.p0", ir.VoidType(), *arguments)

    def broadcast(self, address: Value) -> Value:
        return self._splat(self._code.load(self._pointer(address), typ=FLOAT))

    def multiply_add(self, a: Value, b: Value, c: Value) -> Value:
        return self._intrinsic(f"fma.v{self.lanes}f32", self._floats, a.raw, b.raw, c.raw)

    def shuffle(self, a: Value, b: Value, indices: list[int]) -> Value:
        return self._value(self._code.shuffle_vector(a.raw, b.raw, self._ints(indices)))

    def _value(self, raw: ir.Value) -> Value:
        return Value(self._code, raw)

    def _pointer(self, address: Value) -> ir.Value:
        return self._code.inttoptr(address.raw, POINTER)

    def _load(self, address: Value, mask: Value | None, kind: ir.Type, name: str) -> Value:
        if mask is None:
            return self._value(self._code.load(self._pointer(address), typ=kind, align=1))
        arguments = self._pointer(address), INT32(1), mask.raw, kind(0)
        return self._intrinsic(f"masked.load.v{self.lanes}{name}.p0", kind, *arguments)

    def _splat(self, raw: ir.Value) -> Value:
        empty = ir.VectorType(raw.type, self.lanes)(ir.Undefined)
        first = self._value(self._code.insert_element(empty, raw, INT32(0)))
        return self.shuffle(first, first, [0] * self.lanes)

    def _intrinsic(self, name: str, result: ir.Type, *arguments: ir.Value) -> Value:
        module, name = self.raw.module, f"llvm.{name}"
        kind = ir.FunctionType(result, [each.type for each in arguments])
        return self._value(
            self._code.call(module.globals.get(name) or ir.Function(module, kind, name), arguments)
        )


class Variable:
    """A value that a loop or a branch changes. It ends up in a register."""

    def __init__(self, first: Value) -> None:
        self._code = first.code
        with self._code.goto_entry_block():
            self._slot = self._code.alloca(first.raw.type)
        self.set(first)

    def get(self) -> Value:
        return Value(self._code, self._code.load(self._slot))

    def set(self, value: Value) -> None:
        self._code.store(value.raw, self._slot)


def compiled(*functions: Function) -> list[Callable[..., None]]:
    """Compiles functions of one module. Calling the compiled functions releases the GIL."""
    binding.check_jit_execution()  # raises if executable memory is forbidden, where LLVM would crash
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    # Code for 8 lanes is plain AVX2 on every CPU, so an AVX-512 machine can test what other machines run.
    features = binding.get_host_cpu_features().flatten() + ",-avx512f" * (functions[0].lanes == 8)
    machine = binding.Target.from_triple(binding.get_process_triple()).create_target_machine(
        binding.get_host_cpu_name(), features, jit=True
    )
    module = binding.parse_assembly(str(functions[0].raw.module))
    module.verify()
    passes = binding.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.run(module, binding.create_pass_builder(machine, binding.create_pipeline_tuning_options()))
    engine = binding.create_mcjit_compiler(module, machine)
    engine.finalize_object()
    addresses = [engine.get_function_address(each.raw.name) for each in functions]
    engine.detach()  # keeps the code alive until the process exits
    kinds = (ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * len(each.arguments)) for each in functions)
    return [kind(address) for kind, address in zip(kinds, addresses, strict=True)]
