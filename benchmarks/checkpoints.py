"""Measures `inspect`, `check` and `convert`, each as a whole process, and exits 1 if one misses its target.

    python benchmarks/checkpoints.py [SOURCE ...]

Each SOURCE is also timed under `inspect`. It needs both extras, Linux, and about 2 GB of temporary disk.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

MIB = 2**20
INSPECT_TARGET_S, CHECK_TARGET_S, CONVERT_BASE_BYTES = 0.7, 5, 128 * MIB
TENSOR_BYTES, TENSORS = 128 * MIB, 6

# A child inherits its parent's ru_maxrss, so each reports its own high-water mark.
COMMAND = """
import atexit, sys
from shardwright.cli import main

def report():
    peak = next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM"))
    print(peak, *{"torch", "jax", "tensorflow", "transformers"} & sys.modules.keys(), file=sys.stderr)

atexit.register(report)
main()
"""


def run(*arguments, repeats=1):
    """The median seconds, the peak resident bytes, and the frameworks that were imported."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        done = subprocess.run([sys.executable, "-c", COMMAND, *map(str, arguments)], capture_output=True, text=True)
        times.append(time.perf_counter() - start)
        if done.returncode > 1 or "Traceback" in done.stderr:
            sys.exit(done.stderr)
    peak_kib, *frameworks = done.stderr.splitlines()[-1].split()
    return median(times), int(peak_kib) * 1024, frameworks


def hollow_safetensors(path, tensor_bytes, count=580):
    """A sparse file, so that its size costs no disk."""
    entry = {"dtype": "U8", "shape": [tensor_bytes]}
    header = {f"h.{n}.w": entry | {"data_offsets": [n * tensor_bytes, (n + 1) * tensor_bytes]} for n in range(count)}
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + count * tensor_bytes)
    return path


def measure_inspect(folder, sources):
    sizes = {"580 KiB": 1024, "145 GiB": 256 * MIB}
    files = {f"safetensors of {label}": hollow_safetensors(folder / label, size) for label, size in sizes.items()}
    for label, source in (files | {source: source for source in sources}).items():
        seconds, _, frameworks = run("inspect", source, repeats=5)
        yield (
            f"inspect {label}: {seconds:.2f} s, frameworks {frameworks}",
            seconds < INSPECT_TARGET_S and not frameworks,
        )


def measure_check(folder):
    kinds = [f"{part}/{name}" for part in ("attention", "mlp") for name in ("q", "k", "v", "o", "up")]
    for count in 25_000, 50_000, 100_000:
        names = [f"layers/{n // 10}/{kinds[n % 10]}/kernel" for n in range(count)]
        (folder / "shapes.json").write_text(json.dumps(dict.fromkeys(names, (1024, 4096))))
        windows = [[[*kind.split("/"), "kernel"], [None, "model"]] for kind in kinds]
        cases = {
            "window rules": {"match": "window", "rules": windows},
            "search rules": {"match": "search", "rules": [["/".join(window), spec] for window, spec in windows]},
            "a spec each": dict.fromkeys(names, "(None,'model',)"),
            "all at fault": {"match": "window", "rules": [[["mlp"], ["mp", None, None]], [["absent"], None]]},
        }
        for label, rules in cases.items():
            (folder / "rules.json").write_text(json.dumps(rules))
            flags = "--rules", folder / "rules.json", "--mesh", "model=4"
            seconds, _, _ = run("check", folder / "shapes.json", *flags, repeats=3)
            yield f"check {count:,} tensors, {label}: {seconds:.2f} s", seconds < CHECK_TARGET_S


def measure_convert():
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
    import checkpoints

    arrays = {f"w{n}": checkpoints.random_bits((TENSOR_BYTES // 2**14, 4096), "float32", n) for n in range(TENSORS)}
    for writer in checkpoints.WRITERS:
        if writer is checkpoints.chunked_msgpack:  # its chunks are sized for tests
            continue
        with tempfile.TemporaryDirectory() as source, tempfile.TemporaryDirectory() as destination:
            _, peak_bytes, _ = run("convert", writer(Path(source), arrays), Path(destination) / "out.safetensors")
        text = (
            f"convert {writer.__name__}, {TENSORS} tensors of {TENSOR_BYTES // MIB} MiB: peak {peak_bytes // MIB} MiB"
        )
        yield text, peak_bytes < 2 * TENSOR_BYTES + CONVERT_BASE_BYTES


def main():
    missed = False
    with tempfile.TemporaryDirectory() as name:
        for results in measure_inspect(Path(name), sys.argv[1:]), measure_check(Path(name)), measure_convert():
            for text, met in results:
                print(text if met else f"{text}  MISSED", flush=True)
                missed |= not met
    sys.exit(missed)


if __name__ == "__main__":
    main()
