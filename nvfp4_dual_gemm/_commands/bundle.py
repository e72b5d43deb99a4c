"""`bundle`: writes the builder, and the CUDA that the contest needs, into submission.py."""

import re
from pathlib import Path

from nvfp4_dual_gemm import _paths, _sources
from nvfp4_dual_gemm._sources import CONTEST_KERNELS, CONTEST_LAUNCHER

MAX_BYTES = 160_000  # About what the smallest of the contest's runners takes.

_MARKER = "# The rest is generated"
_GENERATED = '''\
{builder}

SOURCES: dict[str, str] = {{}}
{sources}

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


def run(check: bool) -> bool:
    path = _paths.SUBMISSION
    text = path.read_text(encoding="utf-8")
    fresh = _bundled(text)
    if fresh == text:
        print(f"{path} is up to date")
    elif check:
        raise RuntimeError(f"{path} is stale: run `nvfp4-dual-gemm bundle`")
    else:
        path.write_text(fresh, encoding="ascii")
        print(f"wrote {path}: {len(fresh)} bytes")
    return True


def _bundled(submission: str) -> str:
    """What submission.py should hold. Raises if the leaderboard would refuse that."""
    marker = re.search(rf"(?m)^{_MARKER}.*\n", submission)
    if not marker:
        raise RuntimeError(f'{_paths.SUBMISSION} lacks the line that begins "{_MARKER}"')
    by_hand = submission[: marker.end()]
    builder = _paths.BUILDER.read_text(encoding="utf-8")
    sources = _sources.gather([CONTEST_LAUNCHER, CONTEST_KERNELS])

    offences = _offences(_paths.SUBMISSION, by_hand, _RULES)
    offences += _offences(_paths.BUILDER, builder, _RULES)
    for file, source in sources.items():
        offences += _offences(_paths.CSRC / file, source, _CUDA_RULES)
    if offences:
        raise RuntimeError("\n".join(["cannot bundle:", *offences]))

    fresh = by_hand + _GENERATED.format(
        builder=builder,
        sources="".join(
            f'\nSOURCES["{file}"] = r"""\n{_abridged(file, text)}"""\n'
            for file, text in sources.items()
        ),
        launcher=CONTEST_LAUNCHER,
        kernels=CONTEST_KERNELS,
    )
    if len(fresh) > MAX_BYTES:
        raise RuntimeError(f"the bundle must fit {MAX_BYTES} bytes, but would take {len(fresh)}")
    return fresh


def _abridged(file: str, text: str) -> str:
    """There is room for the Blackwell kernel's comments. Other files keep only their first line."""
    keeps_comments = file.startswith(("sm100/", "epilogue/"))
    return re.sub("  // namespace.*" if keeps_comments else r"\n *//.*|  +//.*", "", text)


def _offences(path: Path, text: str, rules: dict[re.Pattern[str], str]) -> list[str]:
    return [
        f"{path}:{number}: {why}"
        for number, line in enumerate(text.split("\n"), 1)
        for pattern, why in rules.items()
        if pattern.search(line)
    ]
