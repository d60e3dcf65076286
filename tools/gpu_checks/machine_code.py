"""What a compiled kernel's machine code must show. It is read with the tools that Triton ships."""

import functools
import re
import subprocess
import tempfile
from collections import defaultdict
from typing import Any

import triton

Kernel = Any  # Triton's `CompiledKernel`.

_INSTRUCTION = re.compile(r"/\*[0-9a-f]{4,}\*/\s+(?:@!?U?P\w+\s+)?([A-Z][\w.]*)\s*([^;]*);")
_WGMMA_INPUT_REGISTERS = 4


def constant(kernel: Kernel, name: str) -> Any:
    """The value of one of its `tl.constexpr` arguments."""
    return kernel.src.constants[kernel.src.fn.arg_names.index(name),]


def disassemble(kernel: Kernel) -> list[tuple[str, list[str]]]:
    """Each instruction's name and operands."""
    listing = _dump(kernel.asm["cubin"], triton.knobs.nvidia.nvdisasm.path, "--print-code", "--no-dataflow")
    return [(name, operands.split(", ")) for name, operands in _INSTRUCTION.findall(listing)]


def stack_bytes(kernel: Kernel) -> int:
    """What it spills from registers."""
    usage = _dump(kernel.asm["cubin"], triton.knobs.nvidia.cuobjdump.path, "-res-usage")
    return int(re.findall(r"STACK:(\d+)", usage)[0])


def spills_among_products(kernel: Kernel) -> bool:
    """Whether it uses its stack between its first `wgmma` and its last, where the time goes."""
    names = [name for name, _ in disassemble(kernel)]
    products = [index for index, name in enumerate(names) if name.startswith("HGMMA")]
    return any(name.startswith(("LDL", "STL")) for name in names[products[0] : products[-1]])


def is_serialized(kernel: Kernel) -> bool:
    """Whether the assembler waits after each `wgmma`, as it does if it finds the sums in use while one runs."""
    names = [name for name, _ in disassemble(kernel)]
    return sum(name.startswith("WARPGROUP.DEPBAR") for name in names) >= sum(name.startswith("HGMMA") for name in names)


def check_multiply_adds(kernel: Kernel) -> None:
    """LLVM and the assembler may each fuse a multiply with an add, and neither must have. A packed one counts twice."""
    widths = re.findall(r"call [^@]*@llvm\.(?:nvvm\.)?fma\.(?:rn\.)?(?:v(\d+))?f(?:32)?\b", kernel.asm["llir"])
    asked = sum(int(width or 1) for width in widths)
    names = [name.partition(".")[0] for name, _ in disassemble(kernel)]
    found = names.count("FFMA") + 2 * names.count("FFMA2")
    assert found == asked > 0, f"{kernel.name} has {found} fused multiply-adds, and its source asks for {asked}"


def sum_layouts(kernel: Kernel) -> list[str]:
    """How each row of each float32 reduction is spread over threads, which fixes the order in which it is added.

    The number of rows, and of the warps that share them out, makes no difference.
    """
    text = kernel.asm["ttgir"]
    layouts = dict(re.findall(r"^(#\w+) = (#ttg\..*)$", text, re.MULTILINE))
    inputs = re.findall(r"tt\.reduce\.return.*\n\s*\}\) : \(tensor<\d+x(\d+)xf32, (#\w+)>\)", text)
    return [width + re.sub(r"warpsPerCTA = \[\d+", "warpsPerCTA = [any", layouts[name]) for width, name in inputs]


def check_sum_orders(attentions: list[Kernel]) -> None:
    """The kernels of attention for one size of head must all sum alike."""
    layouts: defaultdict[int, set[tuple[str, ...]]] = defaultdict(set)
    for kernel in attentions:
        layouts[constant(kernel, "sizes").dim].add(tuple(sum_layouts(kernel)))
    are_alike = all(len(each) == 1 and all(each) for each in layouts.values())
    assert are_alike, f"attention's kernels sum in different orders: {layouts}"


def check_input_orders(matmuls: list[Kernel]) -> None:
    """Triton may deal a tile's inputs out to `mma.sync` instructions in runs of `kWidth`, which changes the sums.

    It chooses that from the codes' width, and must choose alike for every tile of a form. The product that adds an
    adapter has the least width, whatever the form.
    """
    widths: defaultdict[object, set[int]] = defaultdict(set)
    for kernel in matmuls:
        found = re.findall(r"kWidth = (\d+)", kernel.asm["ttgir"])
        widths[constant(kernel, "form")].add(max(map(int, found), default=0))
    assert all(len(each) == 1 for each in widths.values()), f"the matmul's tiles sum in different orders: {widths}"


def check_keeps_subnormals(kernel: Kernel) -> None:
    """Small FP8 and FP4 numbers are subnormal for a moment as they are expanded."""
    assert not re.search(r"\bmul(\.rn)?\.ftz", kernel.asm["ptx"]), f"{kernel.name} flushes subnormal numbers to zero"


def loads_ahead(kernel: Kernel) -> bool:
    """Whether its loop has only asynchronous loads. Any other would stall it for a trip to memory, at every tile."""
    loops = re.findall(r"scf\.for .*?scf\.yield", kernel.asm["ttgir"], re.DOTALL)
    return not any("tt.load" in loop for loop in loops)


def is_fenced(kernel: Kernel) -> bool:
    """Whether a fence follows each wait for copies to shared memory, before a matrix instruction reads them."""
    ptx = kernel.asm["ptx"]
    return all(
        ptx.rfind("cp.async.wait_group", 0, mma.start()) <= ptx.rfind("fence.proxy.async", 0, mma.start())
        for mma in re.finditer(r"wgmma\.mma_async|tcgen05\.mma", ptx)
    )


def check_wgmma_inputs(kernel: Kernel) -> None:
    """A `wgmma` reads its input registers until the next wait. Assemblers before 13.3 can reuse them sooner."""
    in_use: set[int] = set()
    for name, operands in disassemble(kernel):
        if name.startswith("WARPGROUP.DEPBAR"):
            in_use.clear()
        elif name.startswith("HGMMA"):
            if first := re.fullmatch(r"R(\d+)", operands[1]):
                in_use.update(range(int(first[1]), int(first[1]) + _WGMMA_INPUT_REGISTERS))
        elif target := re.fullmatch(r"R(\d+)", operands[0]):
            width = 4 if ".128" in name else 2 if ".64" in name or ".WIDE" in name else 1
            written = range(int(target[1]), int(target[1]) + width)
            assert in_use.isdisjoint(written), f"{kernel.name}: {name} overwrites the input of a running wgmma"


@functools.cache  # A listing takes a second, and several checks and models ask for the same one.
def _dump(cubin: bytes, *command: str) -> str:
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        return subprocess.run([*command, file.name], capture_output=True, text=True, check=True).stdout
