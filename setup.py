"""Builds the observer, a C library that ctypes loads. All else about the package is in setup.cfg."""

import os
import platform
import shlex
import shutil
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

NATIVE = Path("rank0util/observe/native")
MACHINE = platform.machine()
# The hooks rely on calls through the PLT: see observer.h.
FLAGS = ["-O2", "-Wall", "-Wextra", "-shared", "-fPIC", "-fplt", "-fvisibility=hidden"]
COMPILER = shlex.split(os.environ.get("CC", "cc"))
HAS_COMPILER = bool(COMPILER and shutil.which(COMPILER[0]))
ZIG = [sys.executable, "-m", "ziglang", "cc", "-s", "-target", f"{MACHINE}-linux-gnu.2.17"]


class BuildLibrary(build_ext):
    def get_ext_filename(self, name: str) -> str:
        return os.path.join(*name.split(".")) + ".so"

    def build_extension(self, extension: Extension) -> None:
        target = Path(self.get_ext_fullpath(extension.name))
        target.parent.mkdir(parents=True, exist_ok=True)
        compiler = COMPILER if HAS_COMPILER else ZIG
        self.spawn([*compiler, *FLAGS, *extension.sources, "-o", str(target), "-ldl", "-lpthread"])


class WheelForEveryPython(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


if platform.libc_ver()[0] == "glibc" and MACHINE in ("x86_64", "aarch64"):
    sources = sorted(map(str, NATIVE.glob("*.c")))
    setup(
        ext_modules=[Extension("rank0util.observe.libobserver", sources, depends=[f"{NATIVE}/observer.h"])],
        cmdclass={"build_ext": BuildLibrary, "bdist_wheel": WheelForEveryPython},
        setup_requires=[] if HAS_COMPILER else ["ziglang"],
    )
else:
    setup()
