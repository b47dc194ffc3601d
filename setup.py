"""Compiles the Cython kernels. Everything else is declared in pyproject.toml."""

import os
import sysconfig
import tempfile
import warnings
from pathlib import Path

import numpy
from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError, LinkError

IS_X86 = sysconfig.get_platform().lower().endswith(("x86_64", "amd64"))

# Neither math flag changes a result: they let sqrt and comparisons vectorise.
GNU_FLAGS = ["-O3", "-g0", "-fno-math-errno", "-fno-trapping-math", "-fno-strict-aliasing"]
GNU_FLAGS += ["-Wno-unused-function"]  # Cython emits converters that it never calls
# Register tiles take their sizes as arguments, which only inlining turns into constants.
GNU_SIMD_FLAGS = ["-DCYTHON_INLINE=inline __attribute__((always_inline))", "-fno-wrapv"]
# These keep small products out of a large stack frame and of memcpy. Clang refuses them.
GCC_SIMD_FLAGS = ["-fno-inline-functions-called-once", "-fno-tree-loop-distribute-patterns"]
AVX2 = ["-mavx2", "-mfma"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512dq", "-mavx512vl", "-mprefer-vector-width=512"]
INSTRUCTION_SETS = {
    "baseline": {"gnu": [], "msvc": []},
    "avx2": {"gnu": AVX2, "msvc": ["/arch:AVX2"]},
    "avx512": {"gnu": AVX512, "msvc": ["/arch:AVX512"]},
}
# (compile flags, link flags), tried in turn. The second GNU entry is for Apple's clang.
OPENMP = {
    "gnu": [(["-fopenmp"], ["-fopenmp"]), (["-Xpreprocessor", "-fopenmp"], ["-lomp"])],
    "msvc": [(["/openmp"], [])],
}
EMPTY = "int main(void) { return 0; }\n"
USES_OPENMP = "#include <omp.h>\nint main(void) { return omp_get_max_threads(); }\n"


class BuildKernels(build_ext):
    """Adds the flags that depend on the compiler."""

    def build_extensions(self) -> None:
        family = "msvc" if self.compiler.compiler_type == "msvc" else "gnu"
        openmp_compile, openmp_link = self.find_openmp(family)
        simd_flags = []
        if family == "gnu":
            simd_flags = GNU_SIMD_FLAGS + GCC_SIMD_FLAGS * self.builds(EMPTY, GCC_SIMD_FLAGS, [])
        for extension in self.extensions:
            name = extension.name.rpartition(".")[2]
            flags = list(GNU_FLAGS) if family == "gnu" else []
            if name in INSTRUCTION_SETS:
                flags += INSTRUCTION_SETS[name][family] + simd_flags
            if name == "parallel":
                flags += openmp_compile
                extension.extra_link_args = openmp_link
            extension.extra_compile_args = flags + os.environ.get("TAGI_CY_FLAGS", "").split()
        self.parallel = self.parallel or min(os.cpu_count() or 1, 8)
        super().build_extensions()

    def builds(self, program: str, compile_flags: list[str], link_flags: list[str]) -> bool:
        with tempfile.TemporaryDirectory() as folder:
            source = Path(folder, "probe.c")
            source.write_text(program)
            try:
                objects = self.compiler.compile([str(source)], folder, extra_postargs=compile_flags)
                self.compiler.link_executable(objects, "probe", folder, extra_postargs=link_flags)
            except CompileError, LinkError:
                return False
        return True

    def find_openmp(self, family: str) -> tuple[list[str], list[str]]:
        for flags in [] if os.environ.get("TAGI_CY_OPENMP") == "0" else OPENMP[family]:
            if self.builds(USES_OPENMP, *flags):
                return flags
        warnings.warn("Building without OpenMP: tagi_cy will run on one thread.", stacklevel=1)
        return [], []


extensions = [
    Extension(
        ".".join(source.with_suffix("").parts),
        [source.as_posix()],
        include_dirs=[numpy.get_include(), source.parent.as_posix()],
        depends=[part.as_posix() for part in source.parent.glob("*.inc")],
        define_macros=[("NPY_NO_DEPRECATED_API", "NPY_1_7_API_VERSION")],
    )
    for source in sorted(Path("tagi_cy").rglob("*.pyx"))
    if IS_X86 or not source.stem.startswith("avx")
]

setup(
    cmdclass={"build_ext": BuildKernels},
    ext_modules=cythonize(
        extensions,
        build_dir="build/cython",
        compiler_directives={
            "language_level": 3,
            "boundscheck": False,
            "wraparound": False,
            "cdivision": True,
            "auto_pickle": False,
        },
    ),
)
