"""Checks and times the CUDA path on this machine's GPU, and writes one JSON report. `make test-gpu` runs it.

The tests run side by side with the compiling that the benchmarks will need. The benchmarks then run one at a time, on
an idle GPU. On the stand-in GPU every step runs too, but the report holds no figure, since none would mean anything.
"""

import argparse
import json
import os
import platform
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from xml.etree import ElementTree

import torch

from flower_vla_ros.models.accel.tiers import triton_obstacle
from flower_vla_ros.models.devices import gpu_obstacle

ROOT = Path(__file__).parents[2]
STAND_IN = "NULL_GPU_SM" in os.environ
GIB = 1 << 30
REFERENCES, AGAINST_CPU = "test/gpu/test_references_on_gpu.py", "test/gpu/test_against_the_cpu.py"
OTHER_TESTS = {
    "references, OpenVLA": (REFERENCES, "test_openvla"),
    "against the CPU, compiled": (AGAINST_CPU, "compiled"),
    "against the CPU, other tiers": (AGAINST_CPU, "not compiled"),
    "kernel values": ("test/cuda/test_kernel_values.py", ""),
}
QUICK_TESTS = {
    "references": (REFERENCES, "(tiny_pret_cfg_112-bfloat16 or libero_finetune) and not compiled"),
    "against the CPU": (AGAINST_CPU, "not compiled and not kernels"),
}
H100_TARGETS = {
    "flower": {"p50_ms": 8.5},
    "flower with kernels": {"p50_ms": 5},
    "node": {"node_share_p50_ms": 3},
    "server": {"chunks_per_s": 700},
    "openvla": {"p50_ms": 48},
}
PREPARE = """
import sys, numpy
from pathlib import Path
from importlib import import_module
from flower_vla_ros import Observation, load_policy
from flower_vla_ros.benchmarks import BenchSettings
suite, size, folder, batch = sys.argv[1:]
module = import_module(f"flower_vla_ros.benchmarks.{suite}")
checkpoint, options = module.write_checkpoint(Path(folder), BenchSettings(size=size, device="cuda"))
if int(batch):
    policy = load_policy(checkpoint, **options)
    images = dict.fromkeys(policy.spec.cameras, numpy.zeros((224, 224, 3), "uint8"))
    policy.predict_batch([Observation(images, "go")] * int(batch))
"""
"""Generates a benchmark's weights and, for a batch size above 0, leaves its compiled code in the cache."""


def all_tests():
    """A file and a selection for each process. Cases with the same frames share their compiled code, and a process."""
    sys.path.insert(0, str(ROOT / "test"))
    from support.reference_cases import GPU_CASES, MANIFESTS

    groups = defaultdict(list)
    for name, dtype in GPU_CASES:
        views = list(MANIFESTS[name]["images"].values())
        frames = f"{len(views) * len(views[0]['names'][0])} x {views[0]['height']} px"
        groups[f"references, {name.partition('_')[0]}, {frames}, {dtype}"].append(f"{name}-{dtype}")
    return {group: (REFERENCES, " or ".join(cases)) for group, cases in groups.items()} | OTHER_TESTS


def python(name, *arguments):
    print(f"Running: {name}\n", end="", flush=True)
    return subprocess.run([sys.executable, *map(str, arguments)], cwd=ROOT, capture_output=True, text=True)


def failure(process):
    return {"status": "failed", "output": (process.stdout + process.stderr)[-3000:]}


def run_tests(name, path, selection, scratch):
    results = scratch / f"{name}.xml"
    options = ["-p", "no:cacheprovider", f"--basetemp={scratch / name}", f"--junitxml={results}", "-k", selection]
    process = python(name, "-m", "pytest", path, *options)
    if process.returncode not in (0, 1) or not results.exists():
        return failure(process)
    cases = list(ElementTree.parse(results).iter("testcase"))

    def messages(*kinds):
        return {case.get("name"): part.get("message")[:800] for case in cases for part in case if part.tag in kinds}

    failed, skipped = messages("failure", "error"), messages("skipped")
    counts = {"passed": len(cases) - len(failed) - len(skipped), "skipped": len(skipped)}
    status = "failed" if process.returncode else "rehearsed" if STAND_IN else "passed"
    return {"status": status, **counts, "reasons_to_skip": sorted(set(skipped.values())), "failures": failed}


def run_benchmark(name, arguments, obstacle):
    if obstacle:
        return {"status": "not run", "reason": obstacle}
    process = python(name, "-m", "flower_vla_ros", "bench", *arguments, "--device", "cuda", "--json")
    if process.returncode or "Trying the slower tier" in process.stderr:
        return failure(process)
    if STAND_IN:
        return {"status": "rehearsed"}
    return {"status": "measured", "h100_target": H100_TARGETS[name], **json.loads(process.stdout)}


def machine():
    card = torch.cuda.get_device_properties(0)
    packages = [name for name in ("torch", "triton", "transformers") if find_spec(name)]
    return {
        "gpu": card.name,
        "compute_capability": f"{card.major}.{card.minor}",
        "gpu_memory_gib": round(card.total_memory / GIB, 1),
        "cores": os.cpu_count(),
        "python": platform.python_version(),
        "cuda": torch.version.cuda,
        **{name: metadata.version(name) for name in packages},
    }


def run_all(scratch, quick):
    size, weights, memory_gib = "small" if quick else "full", scratch / "weights", machine()["gpu_memory_gib"]
    no_triton = triton_obstacle(torch.device("cuda"))
    no_openvla = "OpenVLA needs 16 GiB of GPU memory." if memory_gib < 16 and not quick else None
    tests = {
        name: test
        for name, test in (QUICK_TESTS if quick else all_tests()).items()
        if not (no_triton and "kernel" in name)
    }

    def prepare(suite, batch):
        # A failure here shows again, with its message, in the benchmark.
        python(f"preparing {suite}, batch {batch}", "-c", PREPARE, suite, size, weights, batch)

    prepare("model", 0)
    host_gib = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / GIB
    with ThreadPoolExecutor(max(1, int(min(os.cpu_count(), memory_gib / 6, host_gib / 10)))) as pool:
        running = {name: pool.submit(run_tests, name, *test, scratch) for name, test in tests.items()}
        if not (quick or no_openvla):
            pool.submit(prepare, "openvla", 0)
        for batch in () if quick or no_triton else (32, 16, 8, 4, 2):
            pool.submit(prepare, "model", batch)
    runs, clients = (2, 2) if quick else (50, 32)
    small_frames = ["--camera-width", 224, "--camera-height", 224]
    benchmarks = {
        "flower": (["model"], None),
        "flower with kernels": (["model", "--kernels"], no_triton and f"It needs Triton, but {no_triton}."),
        "node": (["node"], None if find_spec("rclpy") and find_spec("mujoco") else "It needs ROS 2 and MuJoCo."),
        "server": (["server", "--clients", clients, *small_frames], None),
        "openvla": (["openvla"], no_openvla),
    }
    shared = ["--size", size, "--weights", weights, "--runs", runs]
    return {
        "tests": {name: future.result() for name, future in running.items()},
        "benchmarks": {name: run_benchmark(name, own + shared, why) for name, (own, why) in benchmarks.items()},
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("runs/gpu-report.json"), help="Where to write the report.")
    parser.add_argument("--quick", action="store_true", help="Run a few of the tests, and benchmark small models.")
    given, started_s = parser.parse_args(), time.monotonic()
    if obstacle := gpu_obstacle():
        sys.exit(f"No GPU can be used. {obstacle} Without one, run make test-cuda.")
    with tempfile.TemporaryDirectory(prefix="flower-gpu-") as scratch:
        steps = run_all(Path(scratch), given.quick)
    duration = {} if STAND_IN else {"duration_s": round(time.monotonic() - started_s)}
    report = {
        "format_version": 1,
        "stand_in": STAND_IN,
        "quick": given.quick,
        "machine": machine(),
        **duration,
        **steps,
    }
    given.output.parent.mkdir(parents=True, exist_ok=True)
    # The report is meant to be sent, and a traceback would name the user's home.
    given.output.write_text(json.dumps(report, indent=1).replace(f"{Path.home()}/", "~/") + "\n")
    outcomes = steps["tests"] | steps["benchmarks"]
    for name, outcome in outcomes.items():
        print(
            f"{name}: {outcome['status']}",
            outcome.get("output") or outcome.get("failures") or outcome.get("reason", ""),
        )
    print(f"The report is {given.output}.")
    sys.exit(any(outcome["status"] == "failed" for outcome in outcomes.values()))


if __name__ == "__main__":
    main()
