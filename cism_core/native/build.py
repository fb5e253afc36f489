"""Builds the compiled modules. setuptools loads this file by its path, so it imports nothing of CISM's.

With CISM_SANITIZE=1 they get Cython's bounds checks, AddressSanitizer and UndefinedBehaviorSanitizer.
"""

import os
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from Cython.Build import cythonize
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError, LinkError

FOLDER = Path("cism_core/native")
# Contraction or fast-math would let the compiler round differently for each instruction set.
FLAGS = ["-O3", "-g0", "-ffp-contract=off", "-fno-fast-math", "-fno-math-errno", "-fno-strict-aliasing"]
# Unrolled tiles read the same addresses, and take several times longer to instrument.
SANITIZE = ["-O1", "-g1", "-DCISM_NO_UNROLL", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
NO_COMPILER = (
    "cism: no working C compiler with Python's headers was found. Install them (Debian and Ubuntu: "
    "apt install build-essential python3-dev; macOS: xcode-select --install), or name a compiler with CC="
)
NO_OPENMP = (
    "cism: the C compiler has no OpenMP. Install it (macOS: brew install libomp; Clang on Debian and "
    "Ubuntu: apt install libomp-dev), or name a compiler that has it with CC="
)


class BuildNative(build_ext):
    """Translates with Cython, and compiles with OpenMP and exact arithmetic."""

    def finalize_options(self) -> None:
        """Makes every module depend on every header."""
        headers = [str(path) for path in sorted(FOLDER.rglob("*.h")) + sorted(FOLDER.rglob("*.pxd"))]
        for extension in self.distribution.ext_modules or ():
            extension.include_dirs = [str(FOLDER)]
            extension.depends = headers  # this also puts them in the sdist
        super().finalize_options()
        self.parallel = self.parallel or os.cpu_count()
        self.force = True  # what lies in the build folder may have been built with other flags

    def build_extensions(self) -> None:
        """Builds all the modules, side by side."""
        sanitize = os.environ.get("CISM_SANITIZE") == "1"
        compile_flags, link_flags = self._openmp_flags()
        checks = SANITIZE if sanitize else []
        directives = {"boundscheck": sanitize, "wraparound": False, "cdivision": True, "language_level": 3}
        translated: Any = cythonize(  # type: ignore[no-untyped-call]
            self.extensions, build_dir=self.build_temp, compiler_directives=directives, quiet=True, force=True
        )
        for extension, result in zip(self.extensions, translated, strict=True):
            extension.sources = result.sources
            extension.extra_compile_args = FLAGS + compile_flags + checks
            extension.extra_link_args = link_flags + checks
        self._compile_side_by_side()
        super().build_extensions()

    def _compile_side_by_side(self) -> None:
        """setuptools takes a module's sources in turn, and the kernels' are most of the build."""
        in_turn = self.compiler.compile

        def together(sources: list[str], **options: Any) -> list[str]:
            with ThreadPoolExecutor(self.parallel) as pool:
                return list(pool.map(lambda source: in_turn([source], **options)[0], sources))

        self.compiler.compile = together

    def _openmp_flags(self) -> tuple[list[str], list[str]]:
        """The flags to compile and to link with. Ends the build in one line if there are none."""
        if not self._builds("#include <Python.h>\nint probe(void) { return 0; }", [], []):
            sys.exit(NO_COMPILER)
        choices = [(["-fopenmp"], ["-fopenmp"])] + [
            (["-Xpreprocessor", "-fopenmp", f"-I{prefix}/include"], [f"-L{prefix}/lib", "-lomp"])
            for prefix in ("/opt/homebrew/opt/libomp", "/usr/local/opt/libomp")
        ]
        for flags in choices:
            if self._builds("#include <omp.h>\nint probe(void) { return omp_get_max_threads(); }", *flags):
                return flags
        sys.exit(NO_OPENMP)

    def _builds(self, code: str, compile_flags: list[str], link_flags: list[str]) -> bool:
        with tempfile.TemporaryDirectory() as folder:
            source = Path(folder, "probe.c")
            source.write_text(code)
            try:
                objects = self.compiler.compile([str(source)], folder, extra_postargs=compile_flags)
                self.compiler.link_shared_object(objects, "probe.so", folder, extra_postargs=link_flags)
            except (CompileError, LinkError):
                return False
        return True
