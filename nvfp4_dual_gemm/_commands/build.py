"""`build`: compiles all of the library's kernels beforehand. It needs no GPU."""

import shutil
import time
from collections.abc import Sequence
from pathlib import Path

from nvfp4_dual_gemm import _jit
from nvfp4_dual_gemm._library import binaries, entry


def run(targets: Sequence[str] | None, output: Path | None) -> bool:
    try:
        targets = list(dict.fromkeys(targets or _jit.targets()))
    except RuntimeError as error:
        raise RuntimeError(f"{error} To build with no GPU, name a --target.") from None
    entry_point = entry.path()
    if output:
        output.mkdir(parents=True, exist_ok=True)
        shutil.copy(entry_point, output)
    wanted = [(binary, target) for target in targets for binary in binaries.all_for(target)]
    print(f"building {len(wanted)} binaries for {', '.join(targets)}", flush=True)
    start = time.perf_counter()
    for number, (binary, target, path) in enumerate(binaries.build_together(wanted), 1):
        if output:
            shutil.copy(path, output)
        seconds = time.perf_counter() - start
        print(f"[{number:2}/{len(wanted)}] {target:<11}{binary!s:<26}{seconds:6.1f} s", flush=True)
    print(f"they are in {output or _jit.cache_root()}")
    return True
