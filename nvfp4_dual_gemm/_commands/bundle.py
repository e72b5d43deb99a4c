"""`bundle`: writes the contest's CUDA, and the builder, into submission.py or a file like it."""

import json
import re
from pathlib import Path

from nvfp4_dual_gemm import _paths, _sources
from nvfp4_dual_gemm._commands import packing
from nvfp4_dual_gemm._sources import CONTEST_KERNELS, CONTEST_LAUNCHER

MAX_BYTES = 160_000  # About what the smallest of the contest's runners takes.

# For each file that serves one target alone: the GPU, the root of its kernels, its capabilities.
ALONE = {
    "100a": ("a B200", "ops/contest/b200.cu", ["10.0"]),
    "120f": ("an RTX 50 or DGX Spark", "ops/contest/geforce.cu", ["12.0", "12.1"]),
}

# What a reader came for, in the order in which to read it. It keeps its comments in any bundle.
_FIRST = (
    *(f"kernels/sm100/{name}" for name in ("kernel", "tile", "loader", "multiply", "output", "")),
    *(f"kernels/sm120/{name}" for name in ("kernel", "tile", "loader", "multiply", "")),
    "epilogues/",
    "ptx/tcgen05",
    "host/tensor_map.h",
)
_ANY_GPU = "Ampere or any later GPU"
_MARKER = "# The rest is generated"
_GENERATED = '''\
SOURCES: dict[str, str] = {{}}
{sources}
{builder}{targets}

@cache
def operators() -> Any:
    """The launcher's operators. `run` takes the name of a config as an extra."""
    return load(_build_for(targets()[0]))


def _build_for(target: str) -> Path:
    return build(target, SOURCES, "{launcher}", ["{kernels}"])


if __name__ == "__main__":
    try:
        for _target in targets():
            print(f"built {{_build_for(_target)}}")
    except RuntimeError as error:
        sys.exit(str(error))
'''
_RULES = {
    re.compile("stream", re.IGNORECASE): 'the leaderboard rejects the letters "stream"',
    re.compile(r"[^\x00-\x7f]"): "the leaderboard takes only ASCII",
}
_CUDA_RULES = _RULES | {re.compile('"""'): "three quotes would end the string that holds this file"}


def run(check: bool, target: str | None, output: Path | None) -> bool:
    path = output or _paths.SUBMISSION
    if target and path.resolve() == _paths.SUBMISSION.resolve():
        raise RuntimeError(f"--target needs an --output other than {path}, which serves any GPU")
    fresh = _bundled(_paths.SUBMISSION.read_text(encoding="utf-8"), target)
    if path.is_file() and path.read_bytes() == fresh.encode():
        print(f"{path} is up to date")
    elif check:
        raise RuntimeError(f"{path} is stale: run `nvfp4-dual-gemm bundle`")
    else:
        path.write_text(fresh, encoding="ascii")
        print(f"wrote {path}: {len(fresh)} bytes")
    return True


def _bundled(submission: str, target: str | None) -> str:
    """What the file should hold. Raises if the leaderboard would refuse that."""
    marker = re.search(rf"(?m)^{_MARKER}.*\n", submission)
    if not marker:
        raise RuntimeError(f'{_paths.SUBMISSION} lacks the line that begins "{_MARKER}"')
    by_hand = submission[: marker.end()]
    builder = _paths.BUILDER.read_text(encoding="utf-8")
    gpu, kernels, capabilities = ALONE[target] if target else (_ANY_GPU, CONTEST_KERNELS, [])
    sources = _sources.gather([kernels, CONTEST_LAUNCHER])

    offences = _offences(_paths.SUBMISSION, by_hand, _RULES)
    offences += _offences(_paths.BUILDER, builder, _RULES)
    for file, source in sources.items():
        offences += _offences(_paths.CSRC / file, source, _CUDA_RULES)
    if offences:
        raise RuntimeError("\n".join(["cannot bundle:", *offences]))

    if not target:
        sources = packing.packed(sources, lambda file: file.startswith(_FIRST))
    texts = dict(sorted(sources.items(), key=lambda source: _place(source[0])))
    only = f"\n\nTARGETS = {json.dumps(dict.fromkeys(capabilities, target))}\n"
    fresh = by_hand.replace(_ANY_GPU, gpu) + _GENERATED.format(
        sources="".join(f'\nSOURCES["{file}"] = r"""\n{text}"""\n' for file, text in texts.items()),
        builder=builder,
        targets=only if target else "",
        launcher=CONTEST_LAUNCHER,
        kernels=kernels,
    )
    if len(fresh) > MAX_BYTES:
        raise RuntimeError(f"the bundle must fit {MAX_BYTES} bytes, but would take {len(fresh)}")
    return fresh


def _place(file: str) -> tuple[int, bool, str]:
    rank = next((i for i, start in enumerate(_FIRST) if file.startswith(start)), len(_FIRST))
    return rank, not file.startswith("kernels/"), file


def _offences(path: Path, text: str, rules: dict[re.Pattern[str], str]) -> list[str]:
    return [
        f"{path}:{number}: {why}"
        for number, line in enumerate(text.split("\n"), 1)
        for pattern, why in rules.items()
        if pattern.search(line)
    ]
