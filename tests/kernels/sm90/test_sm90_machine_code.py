"""Nothing in the Hopper kernel's machine code touches the registers of a wgmma in flight.

ptxas before 13.3 can break that rule where a wgmma reads registers and a wait leaves one group
pending, as ours do (Triton's issue 9433). The result is a race, which tests on a GPU may miss.
"""

import re

import pytest

from disassembly import assert_clean, compiled, parse
from nvfp4_dual_gemm._library import binaries

WGMMA = re.compile(r"[HQ]GMMA\.64x(\d+)x\d+\.F32\S* R(\d+), R(\d+), gdesc")
WAIT = re.compile(r"WARPGROUP\.DEPBAR\.LE gsb0, (0x\w+)")


def registers_named(instruction):
    """The first register of a wide instruction stands for several, as does a 64-bit address."""
    opcode = re.sub(r"^@\S+ ", "", instruction).split()[0]
    width = 4 if ".128" in opcode else 2 if re.search(r"\.64|WIDE|CS2R", opcode) else 1
    named = set()
    for number, is_pair in re.findall(r"\bR(\d+)(\.64)?", instruction):
        named.update(range(int(number), int(number) + (2 if is_pair else 1 if named else width)))
    return named


def successors(code, labels, at):
    if code[at].startswith("BSSY"):  # Its label is where lanes will meet again. It does not jump.
        return [at + 1]
    targets = [labels[label] for label in re.findall(r"\.L_x_\d+", code[at])]
    always_leaves = re.match(r"BRA `|BRX|EXIT|RET", code[at])
    return targets if always_leaves else [*targets, at + 1]


def hazards(listing):
    """Follows every path with the registers of its pending groups, of which the last is open."""
    code, labels = parse(listing)
    found, seen, paths = set(), set(), [(0, (frozenset(),))]
    while paths:
        if (state := paths.pop()) in seen:
            continue
        seen.add(state)
        at, groups = state
        if "GMMA." in code[at]:
            columns, sums, fragment = map(int, WGMMA.match(code[at]).groups())
            held = groups[-1] | {*range(sums, sums + columns // 2), *range(fragment, fragment + 4)}
            groups = (
                (*groups[:-1], held, frozenset()) if "gsb0" in code[at] else (*groups[:-1], held)
            )
        elif wait := WAIT.match(code[at]):
            groups = groups[-1 - int(wait[1], 16) :]
        elif registers_named(code[at]) & frozenset().union(*groups):
            found.add(code[at])
        paths += [(place, groups) for place in successors(code, labels, at)]
    visited = {at for at, _ in seen}
    assert all(at in visited for at, instruction in enumerate(code) if "GMMA." in instruction)
    return found


NO_WGMMA = binaries.QUANTIZE, *binaries.QUANTIZED_EXPERTS.values()


@pytest.fixture(
    params=[None, *(binary for binary in binaries.all_for("90a") if binary not in NO_WGMMA)],
    ids=lambda binary: str(binary or "contest"),
)
def binary(request):
    return request.param


def wgmma_listings(binary=None):
    listings = compiled("90a", "_gemm_kernel", binary)[1] | compiled("90a", "few_tokens", binary)[1]
    assert listings and all("GMMA." in listing for listing in listings.values())
    return listings


def test_machine_code(binary):
    """One test, so that one worker builds and disassembles each."""
    assert_clean(compiled("90a", binary=binary)[0], "90a")
    for name, listing in wgmma_listings(binary).items():
        assert hazards(listing) == set(), name
    if binary not in binaries.FP8.values():  # Those have no portable kernel.
        assert copies_keep_their_policies("".join(compiled("90a", "portable", binary)[1].values()))
    for name, listing in compiled("90a", "pairwise", binary)[1].items():
        assert copies_keep_their_policies(listing), name


@pytest.mark.parametrize("pending", [0, 1], ids=["sums_read_early", "fragments_written_early"])
def test_a_wait_that_leaves_one_group_too_many_is_caught(pending):
    for name, listing in wgmma_listings().items():
        assert hazards(listing.replace(f"gsb0, 0x{pending}", f"gsb0, 0x{pending + 1}")), name


def copies_keep_their_policies(listing):
    """See cp_async_once. A descriptor is a pair of registers, so it starts at an even one."""
    descriptors = re.findall(r"LDGSTS.* desc\[UR(\d+)\]", listing)
    return descriptors and all(int(register) % 2 == 0 for register in descriptors)


def test_a_copy_that_has_lost_its_cache_policy_is_caught():
    listing = "".join(compiled("90a", "portable_kernel")[1].values())
    assert copies_keep_their_policies(listing)
    miscompiled = "LDGSTS.E.BYPASS.128 [R77+UR0+0x800], desc[UR1][R22.64], P0"  # By ptxas 13.0.
    assert not copies_keep_their_policies(f"{listing}\n{miscompiled}")
