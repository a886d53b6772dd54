"""Runs a command on a stand-in GPU that computes nothing: `python launcher.py 86 pytest ...`.

torch's real CUDA dispatch, checks, allocator and graphs run on it, and so do Inductor, Triton and ptxas. Every value
that is read back is zero, and no time measured on it means anything. It needs x86-64 Linux, gcc, binutils, Python's
headers and a CUDA 13 build of torch. The first argument is the compute capability.
"""

import os
import re
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

CARDS = {
    75: (64, 40, 16),
    80: (163, 108, 40),
    86: (99, 82, 24),
    87: (163, 16, 16),
    89: (99, 128, 24),
    90: (227, 132, 80),
    120: (99, 170, 32),
}
"""By compute capability: KiB of shared memory for a block, multiprocessors, and GiB of memory."""
HERE = Path(__file__).resolve().parent
PACKAGES = Path(sysconfig.get_path("purelib"))
CALL = re.compile(r"(?:U |CUDAAPI |#define \w+ +(?:__CUDA_API_\w+\()?)((?:__cuda|cuda|cublas|cu)[A-Z]\w+)")


def build(folder):
    """Compiles null_gpu.c, with a stub for every other call that torch or Triton can make."""
    triton = PACKAGES / "triton/backends/nvidia"
    users = [
        PACKAGES / f"torch/lib/lib{name}.so" for name in ("torch_cuda", "c10_cuda", "torch_python", "caffe2_nvrtc")
    ]
    wanted = subprocess.check_output(["nm", "-Du", *users], text=True) + (triton / "include/cuda.h").read_text()
    names = set(CALL.findall(wanted)) - {"cuGetErrorString", "cublasLtGetVersion"}
    stubs = "".join(f"__attribute__((weak)) int {name}(void) {{ return 0; }}\n" for name in names)
    stubs += 'int cuGetErrorString(int code, const char **text) { *text = "null GPU"; return 0; }\n'
    (folder / "stubs.c").write_text(stubs)
    library, headers = folder / "libcuda.so.1", [f"-I{PACKAGES}/nvidia/cu13/include", f"-I{triton}/include"]
    flags = ["-shared", "-fPIC", "-w", "-Wl,-soname,libcuda.so.1", "-o", library]
    subprocess.run(["gcc", *flags, *headers, HERE / "null_gpu.c", folder / "stubs.c"], check=True)
    (folder / "libcuda.so").symlink_to(library)
    return library


def main(capability, *command):
    shared_kib, units, gib = CARDS[int(capability)]
    with tempfile.TemporaryDirectory(prefix="null-gpu-") as scratch:
        card = {"SM": capability, "SHARED": shared_kib << 10, "UNITS": units, "GIB": gib, "LOG": f"{scratch}/log"}
        settings = {f"NULL_GPU_{name}": str(value) for name, value in card.items()}
        settings |= {
            "LD_PRELOAD": str(build(Path(scratch))),
            "TRITON_LIBCUDA_PATH": scratch,
            "PYTHONPATH": os.pathsep.join(filter(None, [str(HERE), os.environ.get("PYTHONPATH")])),
            # Tuning on made-up times must never reach a cache that a real GPU reads.
            "TORCHINDUCTOR_CACHE_DIR": f"{scratch}/inductor",
            "TRITON_CACHE_DIR": f"{scratch}/triton",
            "PYTORCH_KERNEL_CACHE_PATH": scratch,
        }
        return subprocess.run(command, env=os.environ | settings).returncode


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
