"""Sources for the emulator: edited copies of csrc/, and other people's contest entries."""

import re
import shutil

from nvfp4_dual_gemm._paths import CSRC, ROOT

PROVEN = ROOT.parent / "shared" / "proven"


def edited(folder, file, old, new, source=CSRC):
    """A copy of csrc/ in which the one `old` in `file`, however it is wrapped, has become `new`."""
    csrc = shutil.copytree(source, folder / "csrc")
    pattern = r"\s+".join(map(re.escape, old.split()))
    text, count = re.subn(pattern, lambda _: new, (csrc / file).read_text())
    assert count == 1, f"{file} has {count} of {old}"
    (csrc / file).write_text(text)
    return csrc
