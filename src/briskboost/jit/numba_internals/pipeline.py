"""A Numba compiler pipeline with only the passes that kernels need.

Kernels have no closures, `with` blocks or reference counts. Also, `njit` would optimize and
assemble each jitable function separately, then again inside each of its callers.
"""

import functools
import gc
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir
from numba.core import codegen, compiler, config, typed_passes, untyped_passes
from numba.core.compiler_machinery import PassManager

_PASSES = (
    untyped_passes.TranslateByteCode,
    untyped_passes.FixupArgs,
    untyped_passes.ReconstructSSA,
    typed_passes.NopythonTypeInference,
    typed_passes.PreLowerStripPhis,
    typed_passes.NativeLowering,
    typed_passes.NoPythonBackend,
)
# LLVM optimizes a function again in each caller that inlines it.
_MAX_INLINED_INSTRUCTIONS = 400


def add_loop_hint(last_block: Any, hint_name: str, *operands: int) -> None:
    """Attach `llvm.loop` metadata to a loop's back edge. It must be self-referential."""
    module = last_block.module
    hint = module.add_metadata([f"llvm.loop.{hint_name}", *map(ir.IntType(32), operands)])
    loop_id = ir.MDValue(module, [hint], name=str(len(module.metadata)))
    loop_id.operands = loop_id, hint
    last_block.terminator.set_metadata("llvm.loop", loop_id)


def _set_vector_width(function: Any, vector_width: int) -> None:
    visited_blocks: set[int] = set()
    for block in function.blocks[1:]:
        if any(id(target) in visited_blocks for target in block.terminator.operands):
            add_loop_hint(block, "vectorize.width", vector_width)
        visited_blocks.add(id(block))


class _JitableLibrary(codegen.JITCodeLibrary):
    """LLVM code that is optimized only as part of the kernel that calls it."""

    vector_width = 0
    """The vectorization factor of each loop, or 0 for LLVM's choice. See `jitable`."""

    def add_ir_module(self, module: Any) -> None:
        # LLVM prints a remark if a loop has a width hint but cannot be vectorized.
        use_vector_width = self.vector_width and not (
            config.BOUNDSCHECK or self._has_external_calls()
        )
        for function in module.functions:
            n_instructions = sum(len(block.instructions) for block in function.blocks)
            if (
                n_instructions > _MAX_INLINED_INSTRUCTIONS
                and "alwaysinline" not in function.attributes
            ):
                function.attributes.add("noinline")
            if use_vector_width:
                _set_vector_width(function, self.vector_width)
        super().add_ir_module(module)

    def _has_external_calls(self) -> bool:
        """Return whether a transitive callee calls the C library, as for `erf`."""
        modules = (
            callee._final_module
            for callee in self.get_callees()
            if isinstance(callee, _JitableLibrary)
        )
        names = (function.name for module in modules for function in module.functions)
        return not all(name.startswith(("llvm.", "_Z")) for name in names)

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def finalize(self) -> None:
        self._finalized = True

    def get_callees(self) -> dict[Any, None]:
        """Return the transitively linked libraries, as an ordered set."""
        libraries = dict.fromkeys(self._linking_libraries)
        for library in self._linking_libraries:
            if isinstance(library, _JitableLibrary):
                libraries |= library.get_callees()
        return libraries


class _KernelLibrary(_JitableLibrary):
    def finalize(self) -> None:
        module, callees = self._final_module, self.get_callees()
        entries = {function.name for function in module.functions if not function.is_declaration}
        # Link Numba's functions last, because LLVM links only those already referenced.
        for library in sorted(callees, key=lambda callee: not isinstance(callee, _JitableLibrary)):
            is_jitable = isinstance(library, _JitableLibrary)
            source = library._final_module if is_jitable else library._get_module_for_linking()
            module.link_in(source, preserve=True)
        for function in module.functions:
            if not function.is_declaration and function.name not in entries:
                function.linkage = llvm.Linkage.internal
        tuning = llvm.create_pipeline_tuning_options(speed_level=3)
        tuning.loop_vectorization = True
        builder = llvm.create_pass_builder(self._codegen._tm, tuning)
        builder.getModulePassManager().run(module, builder)
        self._finalize_final_module()


@functools.cache
class _CachedTypingContext:
    """Memoizes Numba's typing context, which resolves calls like `a + b` thousands of times."""

    def __init__(self, context: Any) -> None:
        self._context = context
        self._resolve = functools.cache(lambda *call: context.resolve_function_type(*call, {}))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)

    def resolve_function_type(self, function: Any, arguments: Any, keywords: Any) -> Any:
        if keywords:
            return self._context.resolve_function_type(function, arguments, keywords)
        return self._resolve(function, tuple(arguments))


class KernelPipeline(compiler.CompilerBase):
    def define_pipelines(self) -> list[PassManager]:
        state = self.state
        state.typingctx = _CachedTypingContext(state.typingctx)
        library_class = _JitableLibrary if state.flags.no_compile else _KernelLibrary
        state.library = library_class(state.targetctx.codegen(), state.func_id.func_qualname)
        state.library.vector_width = getattr(state.func_id.func, "vector_width", 0)
        state.library.enable_object_caching()
        passes = PassManager("briskboost")
        for compiler_pass in _PASSES:
            passes.add_pass(compiler_pass, compiler_pass._name)
        passes.finalize()
        return [passes]

    def compile_extra(self, function: Any) -> Any:
        # Compilation allocates millions of objects, which the collector would scan repeatedly.
        was_gc_enabled = gc.isenabled()
        gc.disable()
        try:
            return super().compile_extra(function)
        finally:
            if was_gc_enabled:
                gc.enable()
