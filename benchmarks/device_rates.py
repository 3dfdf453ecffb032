"""Measures the rates behind the time model on this machine's first GPU, or on one CPU thread.

python benchmarks/device_rates.py
"""

import time

import torch

from shardwright.torch.api import find_cluster


def seconds(work, repeats):
    def run():
        start = time.perf_counter()
        for _ in range(repeats):
            work()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        return (time.perf_counter() - start) / repeats

    return min(run() for _ in range(4))


def main():
    torch.set_num_threads(1)
    assumed = find_cluster(1).device(0)
    torch.set_default_device(assumed.platform)
    scale = 4 if assumed.platform == "cuda" else 1
    print(f"{assumed.name}: measured over assumed")
    for dtype, rate in (torch.float32, assumed.fp32_flops_per_s), (torch.bfloat16, assumed.half_flops_per_s):
        for size in 256 * scale, 512 * scale, 1024 * scale:
            a = torch.randn(size, size, dtype=dtype)
            print(f"  {dtype} product of side {size}: {2 * size**3 / seconds(lambda a=a: a @ a, 10) / rate:.2f}")
    for size in 2**18 * scale**2, 2**21 * scale**2, 2**24 * scale**2:
        a, b = torch.randn(2, size)
        rate = 3 * a.nbytes / seconds(lambda a=a, b=b: a + b, 10)
        print(f"  sum of {a.nbytes >> 20} MiB tensors: {rate / assumed.memory_bytes_per_s:.2f}")

    def chain(x=torch.ones(8, requires_grad=True)):  # noqa: B008
        for _ in range(200):
            x = torch.ops.aten.tanh.default(x)
        x.sum().backward()

    print(f"  time per tiny kernel, forward and backward: {seconds(chain, 5) / 400 / assumed.op_overhead_s:.2f}")


if __name__ == "__main__":
    main()
