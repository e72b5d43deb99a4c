"""What ptxas makes of the Blackwell kernel, which the emulator cannot see."""

import re

import pytest

import cases
from disassembly import compiled, parse
from nvfp4_dual_gemm.emulator import api
from sm100_tiles import TILES


class Kernel:
    def __init__(self, target, config):
        self.report, listings = compiled(target)
        self.tile = TILES[config]
        (launch,) = api.run(cases.random_data(128, 8, 64), config=config).launches
        self.code, self.labels = parse(listings[launch["kernel"]])

    def places(self, pattern):
        return [i for i, instruction in enumerate(self.code) if re.search(pattern, instruction)]

    def loops_around(self, pattern):
        """The body of each innermost loop that holds a match, in program order."""
        loops = []
        for end in self.places(r"^@!?P\d BRA|^BRA\.U"):
            loops.append(range(self.labels[re.search(r"\.L_x_\d+", self.code[end])[0]], end + 1))
        around = ([r for r in loops if i in r] for i in self.places(pattern))
        innermost = {min(rs, key=len) for rs in around if rs}
        return [self.code[r.start : r.stop] for r in sorted(innermost, key=min)]


@pytest.fixture(
    params=[(target, config) for target in ("100a", "103a") for config in TILES],
    ids=lambda p: f"sm_{p[0]}-{p[1]}",
)
def kernel(request):
    return Kernel(*request.param)


def matching(pattern, body):
    return [instruction for instruction in body if re.search(pattern, instruction)]


def test_nothing_spills(kernel):
    amounts = re.findall(r"(\d+) bytes (?:stack|spill)", kernel.report)
    assert set(amounts) == {"0"}
    assert "warning" not in kernel.report


def test_issue_loops_neither_leave_uniform_registers_nor_divide(kernel):
    loops = kernel.loops_around("UTMALDG") + kernel.loops_around("UTCOMMA")
    # Each role has a loop for both products, and with a lead one for each product alone.
    assert len(loops) == (6 if kernel.tile.lead else 2)
    for body in loops:
        assert matching(r"MUFU|I2F|IMAD\.(HI|WIDE)|CALL|CCTL", body) == []
        # The coordinates of ten requests outnumber the uniform registers.
        spare = 2 * len(matching("UTMALDG", body)) if kernel.tile.gathers else 0
        assert len(matching("R2UR", body)) <= spare


def test_no_fence_is_wider_than_the_cta(kernel):
    assert kernel.places("MEMBAR") == kernel.places(r"MEMBAR\.ALL\.CTA")


def test_every_wait_sleeps(kernel):
    per_walk = 2 if kernel.tile.lead else 1
    loader, multiplier, epilogue, allocation = per_walk + 1, 2 * per_walk + 1, per_walk, 2
    waits = loader + multiplier + epilogue + allocation
    assert len(kernel.places(r"NANOSLEEP\.SYNCS")) == waits


def test_copies_interleave_with_mmas_that_share_a(kernel):
    def letter(instruction):
        marks = {"UTCCP": "c", "A_KEEP": "K", "A_REUSE": "R", "UTCOMMA": "M"}
        return next((marks[mark] for mark in marks if mark in instruction), "")

    orders = ["".join(map(letter, body)) for body in kernel.loops_around("UTCOMMA")]
    assert orders == ["cccKR" * 4, "ccM" * 4, "cM" * 4][: 3 if kernel.tile.lead else 1]


def test_only_a_stages_first_mmas_test_whether_to_accumulate(kernel):
    counts = (2, 1, 1) if kernel.tile.lead else (2,)
    for body, products in zip(kernel.loops_around("UTCOMMA"), counts, strict=True):
        always = [mma.endswith("UPT") for mma in matching("UTCOMMA", body)]
        assert always == [False] * products + [True] * 3 * products


def test_maps_and_scales_are_prefetched(kernel):
    found = len(kernel.places(r"UTMACCTL\.PF")), len(kernel.places(r"UTMAPF\.L2"))
    assert found == ((7, 4) if kernel.tile.gathers else (6, 2))


def test_silu_runs_before_the_wait_for_the_up_sums_or_between_the_stores(kernel):
    marks = {"MUFU": "f", "TRYWAIT": "w", "UTMASTG": "S", "STG": "?"}
    epilogue = kernel.code[kernel.places("LDTM")[0] : kernel.places("UTMASTG")[-1] + 1]
    order = "".join(next((marks[m] for m in marks if m in line), "") for line in epilogue)
    expected = {
        (256, 64, 0): "fSfS",
        (256, 64, 4): "ffwSS",
        (256, 128, 3): "ffwSSfSfS",
        (256, 128, 5): "fffwSSSfS",
        (192, 128, 3): "fffwSSSfS",
    }
    assert order == expected[kernel.tile].replace("f", "f" * 24)  # A strip's 16 outputs take 24.
