"""The scripts that fit the Hopper kernels' estimates."""

import subprocess

import pytest

from benchmarks.fit import fitting, portable, sm90, sm90_few
from nvfp4_dual_gemm import _build, _paths

SMS = 132
COSTS = fitting.present(sm90.ESTIMATE)
ROWS = [{"shape": shape, "sms": SMS} for shape in sm90.draw_shapes(60, seed=1)]

SM90 = """
#include "kernels/sm90/configs.cuh"
#include "ops/contest/operation.cuh"
using namespace nvfp4;
using namespace sm90;
template <class... Tiles>
void print(Problem p) { (std::printf("%f ", estimate<Tiles>(p, {SMS}).us), ...); }
const Configs<Problem> nvfp4::kConfigs;
const std::vector<TableRow> nvfp4::kTable;
int main() { for (Problem p : std::vector<Problem>{SHAPES}) print<TILES>(p); }
"""
SM90_FEW = """
#include "core/tokens_16bit.cuh"
#include "epilogues/gated.cuh"
#include "epilogues/linear.cuh"
#include "kernels/sm90_few/estimate.cuh"
#include "orders/dense.h"
using namespace nvfp4;
using namespace sm90_few;
template <int kProducts, int kTokens>
void print(Problem p, Cut cut, int waves) {
  using Epilogue = std::conditional_t<kProducts == 2, Gated<false>, Linear<false>>;
  using Tile = TileConfig<Operation<Bfloat16, Dense, Epilogue>, kTokens, 4>;
  std::printf("%f ", microseconds<Tile>(p, cut, waves));
}
int main() { CALLS }
"""
PORTABLE = """
#include "core/tokens_16bit.cuh"
#include "epilogues/expert.cuh"
#include "epilogues/gated.cuh"
#include "kernels/portable/library_parts.cuh"
#include "orders/dense.h"
using namespace nvfp4;
using namespace portable;
template <int kRows>
void dense(Problem p, u32 variant) {
  const Work<TileConfig<Operation<Nvfp4, Dense, Gated<false>>, kRows>> work({p}, {SMS, 232448});
  std::printf("%f ", work.microseconds(Teams::of(variant)));
}
template <class Epilogue>
double product(Problem p, Teams t) {
  using Tile = TileConfig<Operation<Bfloat16, Routed, Epilogue>, 8>;
  const Work<Tile> work({{p}, {}, p.m}, {SMS, 232448});
  return work.microseconds(t) * (1 + cost::kLossOfALoneWarp / t.team_warps);
}
void layer(Problem p, u32 variant) {
  std::printf("%f ", product<Gated<false>>(p, Teams::of(variant & 0xFFFF)) +
                     product<Unrounded<false>>({p.m, p.k, p.n, p.l}, Teams::of(variant >> 16)));
}
int main() { CALLS }
"""


def printed(folder, program, **parts):
    for name, text in parts.items():
        program = program.replace(name, text)
    (folder / "print.cu").write_text("#include <cstdio>" + program)
    flags = ["-std=c++17", "-arch=compute_90a", "-DNVFP4_ARCH=90", f"-L{_build.cuda_home()}/lib"]
    subprocess.run([_build.nvcc(), *flags, f"-I{_paths.CSRC}", "print.cu"], cwd=folder, check=True)
    return [float(us) for us in subprocess.check_output(folder / "a.out").split()]


def test_the_model_of_sm90_is_its_estimate(tmp_path):
    tiles = ",".join(
        f"TileConfig<Contest, {rows}, {32 * panels}, {pairing}, {int(shares)}>"
        for rows, panels, pairing, shares in sm90.contest_tiles().values()
    )
    shapes = ",".join("{{{}, {}, {}, 1}}".format(*row["shape"]) for row in ROWS)
    expected = [us for row in ROWS for us in sm90.estimates(row, COSTS).values()]
    got = printed(tmp_path, SM90, TILES=tiles, SHAPES=shapes, SMS=str(SMS))
    assert got == pytest.approx(expected, abs=1e-3)


def test_the_model_of_sm90_few_is_its_estimate(tmp_path):
    costs, calls, expected = fitting.present(sm90_few.ESTIMATE), "", []
    for layer in sm90_few.draw_layers(20, seed=1):
        m, n, k, products = layer
        for cut, waves in sm90_few.cuts(layer, SMS):
            arguments = f"{{{m}, {n}, {k}, 1}}, Cut::of(0x{cut}), {waves}"
            calls += f"print<{products}, {sm90_few.height_for(m)}>({arguments});"
            expected.append(sm90_few.microseconds(layer, cut, waves, costs))
    assert printed(tmp_path, SM90_FEW, CALLS=calls) == pytest.approx(expected, abs=1e-3)


def test_the_model_of_the_portable_kernel_is_its_estimate(tmp_path):
    costs, calls, expected = fitting.present(*portable.ESTIMATES), "", []
    for shape in portable.draw_shapes(20, seed=1):
        m, n, k, *experts = shape
        for name, us in portable.estimates({"shape": shape, "sms": SMS}, costs).items():
            rows, variant = name.removeprefix("mma").split()
            if len(experts) == 2:
                calls += f"layer({{{m * experts[1]}, {n}, {k}, {experts[0]}}}, {variant});"
            else:
                calls += f"dense<{rows}>({{{m}, {n}, {k}, 1}}, {variant});"
            expected.append(us)
    assert "layer" in calls and "dense" in calls
    assert printed(tmp_path, PORTABLE, CALLS=calls, SMS=str(SMS)) == pytest.approx(
        expected, abs=1e-3
    )


def test_a_changed_cost_is_found_on_a_slower_card():
    true = COSTS | {"kSplitBySize": 1.3 * COSTS["kSplitBySize"]}
    rows = [
        row | {"us": {name: 1.1 * us for name, us in sm90.estimates(row, true).items()}}
        for row in ROWS[:30]
    ]
    assert fitting.fit(rows, sm90.estimates, COSTS) == pytest.approx(true, rel=0.04)
