// tcgen05.cp, mma and commit: one thread's operations, which complete in order.
#include "isa/descriptors.h"
#include "isa/mbarrier.h"
#include "isa/mma_math.h"

namespace emu {
namespace {

// The CTAs that an instruction works on: the thread's own, or its pair with the even one first.
std::vector<Cta*> group_of(Thread& t, int cta_group) {
  Cta& own = t.cta();
  if (cta_group == 1) return {&own};
  return {&own.sibling(own.rank & ~1), &own.sibling(own.rank | 1)};
}

void read_matrix(Cta& cta, const MatrixDescriptor& matrix, u32 rows, u32 chunks,
                 const Event& event) {
  for (u32 row = 0; row < rows; ++row) {
    for (u32 chunk = 0; chunk < chunks; ++chunk)
      touch_shared({&cta, matrix.locate(row, chunk)}, 16, event, false);
  }
}

void copy_row(void* to, const Cta& cta, const MatrixDescriptor& matrix, u32 row, u32 chunks) {
  for (u32 chunk = 0; chunk < chunks; ++chunk) {
    std::memcpy(static_cast<u8*>(to) + 16 * chunk, &cta.shared[matrix.locate(row, chunk)], 16);
  }
}

u32 column_of(u32 address, u32 alignment, const char* what) {
  if (address >> 16) fault("tmem", what, " must be in lane 0, but is in lane ", address >> 16);
  check_alignment(address, alignment, what);
  return address;
}

struct Mma {
  std::vector<Cta*> ctas;
  MmaDescriptor shape;
  std::optional<MatrixDescriptor> a;  // Absent if A is in tensor memory, at a_column.
  MatrixDescriptor b;
  u32 a_column, d_column, scale_columns[2];
  int scales_per_row;
  bool accumulates;

  // A CTA with 64 rows of D keeps the second half of their columns in the upper 64 lanes.
  u32 rows() const { return shape.m / ctas.size(); }
  u32 columns() const { return shape.n * rows() / kTmemLanes; }

  void touch(const Event& event) const {
    for (Cta* cta : ctas) {
      if (a) read_matrix(*cta, *a, rows(), 2, event);
      if (!a) touch_tmem(*cta, {0, kTmemLanes, a_column, 8}, event, false);
      read_matrix(*cta, b, shape.n / ctas.size(), 2, event);
      touch_tmem(*cta, {0, kTmemLanes, scale_columns[0], rows() / 32}, event, false);
      touch_tmem(*cta, {0, kTmemLanes, scale_columns[1], (columns() + 31) / 32}, event, false);
      const Cells d{0, kTmemLanes, d_column, columns()};
      if (accumulates) touch_tmem(*cta, d, event, false);
      touch_tmem(*cta, d, event, true);
    }
  }

  void read_scales(Scales& scales, int operand, u32 row, u32 cell) const {
    for (int g = 0; g < kGroups; ++g) {
      const u32 byte = shape.first_scale_byte[operand] + g * scales_per_row / kGroups;
      scales.set(g, row, cell >> 8 * byte, shape.is_ue8m0);
    }
  }

  void run() const {
    Codes a_codes, b_codes;
    Scales a_scales, b_scales;
    u8 packed[32];
    for (u32 row = 0, share = shape.n / ctas.size(); row < shape.n; ++row) {
      copy_row(packed, *ctas[row / share], b, row % share, 2);
      b_codes.set_row(row, packed, shape.negates[1]);
    }
    for (Cta* cta : ctas) {
      const auto cell = [&](u32 lane, u32 column) {
        return &cta->tmem[lane * kTmemColumns + column];
      };
      for (u32 lane = 0; lane < kTmemLanes; ++lane) {
        const u32 row = lane % rows(), first = lane / rows() * columns();
        // Each quarter of the lanes has its own copy of B's scales.
        for (u32 j = 0; lane % 32 == 0 && j < columns(); ++j) {
          read_scales(b_scales, 1, first + j, *cell(lane + j % 32, scale_columns[1] + j / 32));
        }
        read_scales(a_scales, 0, 0, *cell(lane, scale_columns[0] + row / 32));
        a ? copy_row(packed, *cta, *a, row, 2)
          : void(std::memcpy(packed, cell(lane, a_column), 32));
        a_codes.set_row(0, packed, shape.negates[0]);
        multiply_row(a_codes, a_scales, b_codes, b_scales, first, columns(), accumulates,
                     cell(lane, d_column));
      }
    }
  }

  // What one CTA reads of its own shared memory: 32 bytes for each of its rows of A and B.
  u32 shared_bytes(bool collected_a) const {
    return 32 * ((a && !collected_a ? rows() : 0) + shape.n / ctas.size());
  }

  // Lines through the rates that SemiAnalysis's microbench-blackwell measured on a B200.
  double cycles() const {
    const double n = columns();
    return std::max(n / 2, ctas.size() == 2 ? 31.5 + n * 3 / 16 : 32 + n / 4);
  }
};

}  // namespace

Handler decode_mma(Decoder& d) {
  enum { kDiscard, kFill, kUse, kLastUse };
  const int kind = d.choose({"kind::mxf4", "kind::mxf4nvf4"});
  if (kind < 0 || !d.take("block_scale"))
    d.refuse("only the kinds mxf4 and mxf4nvf4 are implemented");
  const int scales_per_row = d.choose({"block16", "scale_vec::4X"}) >= 0 ? 4 : 2;
  d.choose({"block32", "scale_vec::2X"});
  const int collector = d.choose(
      {"collector::a::discard", "collector::a::fill", "collector::a::use", "collector::a::lastuse"},
      kDiscard);
  return each_thread([=, op = d.operands, cta_group = d.cta_group()](Thread& t) {
    const MmaDescriptor shape(t.get(op[3]), cta_group, scales_per_row);
    const bool a_in_tmem = op[1].form == Operand::kAddress;
    const Mma mma{group_of(t, cta_group),
                  shape,
                  a_in_tmem ? std::nullopt : std::optional(MatrixDescriptor(t.get(op[1]))),
                  MatrixDescriptor(t.get(op[2])),
                  a_in_tmem ? column_of(t.get(op[1]), 1, "the address of A") : 0,
                  column_of(t.get(op[0]), 1, "the accumulator's address"),
                  {column_of(t.get(op[4]), shape.m / cta_group / 32, "the address of A's scales"),
                   column_of(t.get(op[5]), 2, "the address of B's scales")},
                  scales_per_row,
                  bool(t.get(op[6]) & 1)};
    if (collector >= kUse && t.collected_a != t.get(op[1])) {
      fault("descriptor", "the collector buffer does not hold this A");
    }
    t.collected_a =
        collector == kFill || collector == kUse ? std::optional(t.get(op[1])) : std::nullopt;

    Event& event = t.new_event(Event::kMma, t.tensor_ops);
    event.accumulator = u64{mma.d_column} << 32 | shape.m << 16 | shape.n;
    mma.touch(event);
    for (Cta* cta : mma.ctas) {
      cta->last_mma = &event;
      cta->counts.mmas += 1;
      cta->counts.mma_cycles += mma.cycles();
      cta->counts.mma_smem_bytes += mma.shared_bytes(/*collected_a=*/collector >= kUse);
      cta->counts.tail_sfu_ops = cta->counts.tail_store_requests = 0;
    }
    t.cluster().defer(&t.tensor_ops, [mma] { mma.run(); });
  });
}

Handler decode_tensor_copy(Decoder& d) {
  const int shape = d.choose({"32x128b", "64x128b", "128x128b", "128x256b"});
  if (shape < 0) d.refuse();
  const u32 rows = std::min(32 << shape, 128), chunks = shape == 3 ? 2 : 1;
  const bool pairs_neighbours = d.choose({"warpx4", "warpx2::02_13", "warpx2::01_23"}) == 2;
  return each_thread([=, op = d.operands, cta_group = d.cta_group()](Thread& t) {
    const u32 column = column_of(t.get(op[0]), 4, "the destination");
    const MatrixDescriptor source(t.get(op[1]));
    const std::vector<Cta*> ctas = group_of(t, cta_group);
    const Event& event = t.new_event(Event::kTensorCopy, t.tensor_ops);
    for (Cta* cta : ctas) {
      read_matrix(*cta, source, rows, chunks, event);
      touch_tmem(*cta, {0, kTmemLanes, column, 4 * chunks}, event, true);
    }
    t.cluster().defer(&t.tensor_ops, [=] {
      for (Cta* cta : ctas) {
        for (u32 lane = 0; lane < kTmemLanes; ++lane) {
          const u32 row = pairs_neighbours ? lane / 64 * 32 + lane % 32 : lane % rows;
          copy_row(&cta->tmem[lane * kTmemColumns + column], *cta, source, row, chunks);
        }
      }
    });
  });
}

Handler decode_commit(Decoder& d) {
  d.take("mbarrier::arrive::one"), d.cta_group(), d.type();
  const bool multicasts = d.take("multicast::cluster");
  return each_thread([=, op = d.operands, space = d.space()](Thread& t) {
    const Place named = locate(t, space, t.get(op[0]));
    const Event& event = t.new_event(Event::kTensorCopy, t.tensor_ops);
    std::vector<Place> targets;
    const u32 mask = multicasts ? u16(t.get(op[1])) : 1u << named.cta->rank;
    for (u32 rank = 0; mask >> rank; ++rank) {
      if (!(mask >> rank & 1)) continue;
      targets.push_back({&t.cta().sibling(rank), named.offset});
      visit(*targets.back().cta, event);
      find_mbarrier(t, targets.back());
    }
    View view = t.view;
    view.witness(event.agent, event.time);
    view.promote(View::kExecuted, View::kPublished);  // It includes the "before" fence.
    t.cluster().defer(&t.tensor_ops, [=, &t] {
      for (const Place& place : targets)
        arrive(find_mbarrier(t, place), view, 1, place.cta != &t.cta());
    });
  });
}

}  // namespace emu
