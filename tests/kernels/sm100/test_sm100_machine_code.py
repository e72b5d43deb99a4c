"""What ptxas makes of the Blackwell kernel, which the emulator cannot see."""

import re

import pytest

from disassembly import compiled, parse

SECTOR_COLUMNS = 16


class Kernel:
    def __init__(self, target, width):
        self.report, listings = compiled(target)
        self.width = width
        (listing,) = [text for name, text in listings.items() if f"Li{width}E" in name]
        self.code, self.labels = parse(listing)

    def places(self, pattern):
        return [i for i, instruction in enumerate(self.code) if re.search(pattern, instruction)]

    def loops_around(self, pattern):
        """The body of each innermost loop that holds a match, in program order."""
        loops = []
        for end in self.places(r"^@!?P\d BRA|^BRA\.U"):
            loops.append(range(self.labels[re.search(r"\.L_x_\d+", self.code[end])[0]], end + 1))
        innermost = {min((r for r in loops if i in r), key=len) for i in self.places(pattern)}
        return [self.code[r.start : r.stop] for r in sorted(innermost, key=min)]


@pytest.fixture(
    params=[(target, width) for target in ("100a", "103a") for width in (64, 128)],
    ids=lambda p: f"sm_{p[0]}-256x{p[1]}",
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
    assert len(loops) == 6  # Both products, the gate alone and the up product alone, for each role.
    for body in loops:
        assert matching(r"R2UR|MUFU|I2F|IMAD\.(HI|WIDE)|CALL|CCTL", body) == []


def test_no_barrier_costs_a_memory_fence(kernel):
    assert kernel.places("SYNCS.ARRIVE") and not kernel.places("MEMBAR")


def test_copies_interleave_with_mmas_that_share_a(kernel):
    def letter(instruction):
        marks = {"UTCCP": "c", "A_KEEP": "K", "A_REUSE": "R", "UTCOMMA": "M"}
        return next((marks[mark] for mark in marks if mark in instruction), "")

    orders = ["".join(map(letter, body)) for body in kernel.loops_around("UTCOMMA")]
    assert orders == ["cccKR" * 4, "ccM" * 4, "cM" * 4]


def test_only_a_stages_first_mmas_test_whether_to_accumulate(kernel):
    for body, products in zip(kernel.loops_around("UTCOMMA"), (2, 1, 1), strict=True):
        always = [mma.endswith("UPT") for mma in matching("UTCOMMA", body)]
        assert always == [False] * products + [True] * 3 * products


def test_scales_are_prefetched(kernel):
    assert len(kernel.places(r"UTMACCTL\.PF")) == 5 and len(kernel.places(r"UTMAPF\.L2")) == 2


def test_silu_is_over_before_the_wait_for_the_up_sums(kernel):
    outputs = kernel.width // 2  # Of one thread.
    assert len(kernel.places(r"MUFU\.EX2")) == outputs
    assert len(kernel.places(r"MUFU\.RCP")) == outputs // 2
    loads = kernel.places(r"LDTM\.x16")
    assert len(loads) == 2 * outputs // SECTOR_COLUMNS
    (wait,) = [i for i in kernel.places("TRYWAIT") if loads[0] < i < loads[-1]]
    assert max(kernel.places("MUFU")) < wait < loads[len(loads) // 2]


def test_stores_are_whole_sectors_where_c_allows(kernel):
    runs = kernel.width // 2 // SECTOR_COLUMNS
    widths = sorted(re.search(r"STG\S*\.(\d+) ", kernel.code[i])[1] for i in kernel.places("STG"))
    assert widths == ["128"] * 2 * runs + ["256"] * runs
