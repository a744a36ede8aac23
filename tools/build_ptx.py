#!/usr/bin/env python3
"""Compiles kernels/src/cuda/source to the committed PTX, and checks with ptxas that no register spills.

Needs NVRTC 12.4 on the library path, and ptxas in $CUDASIM_PTXAS or on the PATH. This provides both:

    eval "$(bash tools/cuda-sim/build.sh target/sim)"
"""

import argparse
import ctypes
import hashlib
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

CUDA = Path(__file__).resolve().parent.parent / "kernels" / "src" / "cuda"
# PTX loads only on a driver at least as new as the compiler that made it.
NVRTC_VERSION = (12, 4)
OPTIONS = ["--std=c++17", "-default-device", "--fmad=false", "--ftz=false", "--prec-div=true", "--prec-sqrt=true"]
# Every source is built for the oldest architecture. These are built for a newer one as well.
OLDEST_ARCH = 61
NEWER_BUILDS = {"gemm_i8": 80, "grouped": 80}
CHECKED_ARCHS = [61, 80, 90]


def source_digest() -> str:
    """The unit tests of kernels/src/cuda/ptx.rs compute the same digest."""
    files = sorted((CUDA / "source").iterdir())
    return hashlib.sha256(b"".join(hashlib.sha256(file.read_bytes()).digest() for file in files)).hexdigest()


def load_nvrtc() -> ctypes.CDLL:
    try:
        nvrtc = ctypes.CDLL(f"libnvrtc.so.{NVRTC_VERSION[0]}")
    except OSError as error:
        sys.exit(f"cannot load NVRTC: {error}\n\n{__doc__}")
    major, minor = ctypes.c_int(), ctypes.c_int()
    nvrtc.nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    if (major.value, minor.value) != NVRTC_VERSION:
        sys.exit(f"found NVRTC {major.value}.{minor.value}\n\n{__doc__}")
    return nvrtc


def compile_source(nvrtc: ctypes.CDLL, source: Path, arch: int) -> str:
    program = ctypes.c_void_p()

    def text_of(what: str) -> str:
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
        text = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{what}")(program, text)
        return text.value.decode()

    if nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.read_bytes(), source.name.encode(), 0, None, None):
        sys.exit(f"NVRTC cannot open {source}")
    options = [*OPTIONS, f"--gpu-architecture=compute_{arch}", f"--include-path={source.parent}"]
    status = nvrtc.nvrtcCompileProgram(
        program, len(options), (ctypes.c_char_p * len(options))(*(option.encode() for option in options))
    )
    log = text_of("ProgramLog")
    if status or log:
        sys.exit(f"{source.name} does not compile cleanly for sm_{arch}:\n{log}")
    ptx = text_of("PTX")
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    return ptx


def check_registers(ptxas: str, ptx: Path, arch: int) -> None:
    """Prints each kernel's registers, and exits if one spills or has a stack frame."""
    command = [ptxas, "--verbose", f"--gpu-name=sm_{arch}", f"--output-file={os.devnull}", str(ptx)]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    pattern = r"properties for (\w+)\s+(\d+) bytes stack frame, (\d+) bytes spill stores.*?Used (\d+) registers"
    kernels = re.findall(pattern, result.stderr, re.DOTALL)
    if result.returncode or len(kernels) != ptx.read_text().count(".entry "):
        sys.exit(f"ptxas does not accept {ptx.name} for sm_{arch}:\n{result.stderr}")
    for name, stack_bytes, spill_bytes, registers in kernels:
        print(f"sm_{arch} {name:22} {registers:>3} registers")
        if int(stack_bytes) or int(spill_bytes):
            sys.exit(f"{name} spills {spill_bytes} bytes and has a stack of {stack_bytes} bytes on sm_{arch}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--check", action="store_true", help="write nothing; fail if the committed PTX would change")
    check_only = parser.parse_args().check
    ptxas = os.environ.get("CUDASIM_PTXAS") or shutil.which("ptxas") or sys.exit(f"cannot find ptxas\n\n{__doc__}")
    nvrtc = load_nvrtc()
    header = f"// Built by tools/build_ptx.py. Do not edit.\n// Source SHA-256: {source_digest()}\n"

    for source in sorted((CUDA / "source").glob("*.cu")):
        newer = NEWER_BUILDS.get(source.stem)
        for arch in [OLDEST_ARCH, newer] if newer else [OLDEST_ARCH]:
            path = CUDA / "ptx" / f"{source.stem}.sm_{arch}.ptx"
            ptx = header + compile_source(nvrtc, source, arch).rstrip() + "\n"
            if not path.exists() or path.read_text() != ptx:
                if check_only:
                    sys.exit(f"{path.name} is not what {source.name} compiles to; run tools/build_ptx.py")
                path.write_text(ptx)
            for device in CHECKED_ARCHS:
                if arch == (newer if newer and device >= newer else OLDEST_ARCH):
                    check_registers(ptxas, path, device)


if __name__ == "__main__":
    main()
