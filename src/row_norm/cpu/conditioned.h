// Conditioned rows, a tile of columns at a time. Each operand's tile is converted to floats in L1.
#pragma once

#include <utility>

#include "common/cpu/runs.h"
#include "row_norm/cpu/forward.h"
#include "row_norm/set_gradients.h"

namespace foldnorm::cpu::FOLDNORM_ISA {

// As row_norm/conditioning.h takes it. What fills the last vector is never used.
class ConditionedRow {
 public:
  static constexpr std::int64_t kTile = 1024;  // the six that a step may have stay in L1
  static_assert(kTile >= kMostRotaryWidth);
  using Device = Cpu;
  using Values = Floats[kTile / kLanes];

  // `sums` is [sum][column], with room for whole vectors.
  ConditionedRow(const ConditionedNorm& problem, std::int64_t row, float* sums = nullptr)
      : problem_(problem),
        sums_(sums),
        place_{row / (problem.rows[1] * problem.rows[2]), row / problem.rows[2] % problem.rows[1],
               row % problem.rows[2]} {}

  static FOLDNORM_INLINE float* floats(Values& values) { return reinterpret_cast<float*>(values); }

  // Calls take() for each tile, and then fold(its columns from 0) or map(). A row of several tiles
  // is taken twice, and one tile is folded and mapped at once.
  template <class Take, class Fold, class Map>
  FOLDNORM_INLINE void pass(Take take, Fold fold, Map map) {
    const std::int64_t tiles = ceil_div<std::int64_t>(problem_.width, kTile);
    for (std::int64_t step = 0; step < (tiles == 1 ? 1 : 2 * tiles); ++step) {
      columns_ = run_of(step % tiles, kTile, problem_.width);
      acts_ = tiles == 1 || step >= tiles;
      take();
      if (step < tiles) fold(Range{0, columns_.size()});
      if (acts_) map();
    }
  }

  template <class AnyVolume>
  [[nodiscard]] FOLDNORM_INLINE std::int64_t start(const AnyVolume& operand) const {
    return index_in(operand, place_[0], place_[1], place_[2]);
  }

  template <class Body>
  FOLDNORM_INLINE void each(Body body) const {
    const auto vectors = static_cast<int>(ceil_div(columns_.size(), kLanes));
    for (int i = 0; i < vectors; ++i) body(i);
  }

  template <class Body>
  FOLDNORM_INLINE void read(const ConstVolume& operand, Body body) {
    fetch(operand, columns_.size(), 0);
    each([&](int i) FOLDNORM_LAMBDA { body(i, buffer_[i]); });
  }

  template <class Body>
  FOLDNORM_INLINE void read_table(const ConstVolume& table, float past, Body body) {
    fetch(table, problem_.rotated, past);
    each([&](int i) FOLDNORM_LAMBDA { body(i, buffer_[i]); });
  }

  [[gnu::noinline]] void write(const Volume& operand, Values& values) const {
    if (!is_there(operand) || !acts_) return;
    write_run(operand.data, operand.dtype, {start(operand) + columns_.begin, 1, columns_.size()},
              floats(values));
  }

  [[gnu::noinline]] void round(DType dtype, Values& values) {
    const Run run = {0, 1, columns_.size()};
    write_run(buffer_, dtype, run, floats(values));
    read_run(buffer_, dtype, run, floats(values));
  }

  [[gnu::noinline]] void rotate(Values& values, Values& turned) const {
    const float* from = floats(values);
    float* to = floats(turned);
    const int half = problem_.rotated / 2;
    each([&](int i) FOLDNORM_LAMBDA { turned[i] = 0; });
    const auto by = [&](int step, int distance) FOLDNORM_LAMBDA {
      for (int pair = 0; pair < half; ++pair) {
        to[pair * step] = -from[pair * step + distance];
        to[pair * step + distance] = from[pair * step];
      }
    };
    if (problem_.interleaved) return by(2, 1);
    by(1, half);
  }

  template <class Term>
  FOLDNORM_INLINE void add(SetSum sum, Term term) const {
    if (!acts_ || sums_ == nullptr) return;
    float* own = sums_ + sum * set_sums_pitch(problem_.width) + columns_.begin;
    each([&](int i) FOLDNORM_LAMBDA {
      store(own, DType::float32, i * kLanes, Floats(term(i, floats_at<Floats>(own, i * kLanes))));
    });
  }

 private:
  [[gnu::noinline]] void fetch(const ConstVolume& operand, std::int64_t count, float past) {
    for (std::int64_t i = count / kLanes; i * kLanes < columns_.size(); ++i) buffer_[i] = past;
    read_run(operand.data, operand.dtype, {start(operand) + columns_.begin, 1, count},
             floats(buffer_));
  }

  const ConditionedNorm& problem_;
  float* sums_;
  std::array<std::int64_t, 3> place_;
  Range columns_ = {};
  bool acts_ = false;
  Values buffer_;
};

using FloatRow = Row<SameDType<DType::float32>, const float>;

template <class Steps>
void normalize_conditioned(const ConditionedNormForward& args, std::int64_t index) {
  using Math = typename Steps::Math;
  ConditionedRow row(args.problem, index);
  ConditionedRow::Values z;
  const FloatRow x = {ConditionedRow::floats(z), DType::float32};
  typename Math::Statistic total = {};
  bool is_first = true;
  RowScale scale = {};
  row.pass([&]() FOLDNORM_LAMBDA { Steps::prologue(row, args, z); },
           [&](Range tile) FOLDNORM_LAMBDA {
             const auto own = fold_row<Math>(x, tile);
             total = std::exchange(is_first, false) ? own : merge(total, own);
           },
           [&]() FOLDNORM_LAMBDA {
             scale = conditioned_scale<Math>(args, total, inverse_of(args.problem.width));
             Steps::template normalize<Math>(row, scale, z);
             Steps::epilogue(row, args, z);
             row.write(args.output, z);
           });
  if (is_there(args.statistics))
    std::memcpy(static_cast<float*>(args.statistics.data) + row.start(args.statistics), &scale,
                sizeof(scale));
}

inline void conditioned_forward(const ConditionedNormForward& args, const plan::CpuPlan& /*plan*/,
                                ParallelFor parallel_for, std::byte* /*workspace*/) {
  const auto& [sets, outer, inner] = args.problem.rows;
  const std::int64_t count = sets * outer * inner;
  with_steps(args, [&]<class Steps>(Steps) {
    share_out(parallel_for, count, args.problem.width, [&](Range rows) {
      for (std::int64_t row = rows.begin; row < rows.end; ++row)
        normalize_conditioned<Steps>(args, row);
    });
  });
}

template <class Steps>
void differentiate_conditioned(const ConditionedNormBackward& args, std::int64_t index,
                               float* sums) {
  using Math = typename Steps::Math;
  constexpr int N = Math::kGradientSums;
  const ConditionedNorm& problem = args.problem;
  ConditionedRow row(problem, index, sums);
  ConditionedRow::Values z;
  ConditionedRow::Values g;
  RowScale scale;
  std::memcpy(&scale, static_cast<const float*>(args.statistics.data) + row.start(args.statistics),
              sizeof(scale));
  // A lone element's gradient cancels exactly, but not once a product is fused into the difference.
  const float rstd = problem.norm == Norm::layer && problem.width == 1 ? 0.0F : scale.rstd;
  Sums<N> total = {};
  row.pass([&]() FOLDNORM_LAMBDA { Steps::through_epilogue(row, args, scale, z, g); },
           [&](Range tile) FOLDNORM_LAMBDA {
             const auto add = [&]<class V>(Sums<N, V>& own, std::int64_t i) FOLDNORM_LAMBDA {
               Math::add_gradient(own, floats_at<V>(ConditionedRow::floats(z), i),
                                  floats_at<V>(ConditionedRow::floats(g), i));
             };
             total = merge(total, sum_columns<N>(tile, add));
           },
           [&]() FOLDNORM_LAMBDA {
             through_norm<Math>(row, problem.norm, total, inverse_of(problem.width), rstd, z, g);
             Steps::through_prologue(row, args, g);
           });
}

// `sums` is [set][slab in it][sum][column].
template <int kSums>
void write_set_gradients(const SetGradients<Cpu, kSums>& gradients, const float* sums,
                         const plan::CpuPlan& plan, ParallelFor parallel_for) {
  const ConditionedNorm& problem = gradients.args.problem;
  const std::int64_t pitch = set_sums_pitch(problem.width);
  share_out(parallel_for, problem.width, 16 * plan.slabs, [&](Range columns) {
    for (auto column = static_cast<int>(columns.begin); column < columns.end; ++column) {
      WideSums<kSums> of_all = {};
      for (std::int64_t set = 0; set < problem.rows[0]; ++set) {
        WideSums<kSums> own = {};
        for (std::int64_t slab = set * plan.pieces; slab < (set + 1) * plan.pieces; ++slab) {
          for (int n = 0; n < kSums; ++n) own.value[n] += sums[(slab * kSums + n) * pitch + column];
        }
        gradients.write_of_set(set, column, own.rounded());
        of_all.add(gradients.scaled(set, column, own.rounded()));
      }
      gradients.write_of_all_sets(column, of_all.rounded());
    }
  });
}

inline void conditioned_backward(const ConditionedNormBackward& args, const plan::CpuPlan& plan,
                                 ParallelFor parallel_for, std::byte* workspace) {
  const ConditionedNorm& problem = args.problem;
  const std::int64_t in_set = problem.rows[1] * problem.rows[2];
  float* sums = plan.gradients_bytes > 0 ? reinterpret_cast<float*>(workspace) : nullptr;
  with_steps(args, [&]<class Steps>(Steps) {
    const std::int64_t in_slab = Steps::kSetSums * set_sums_pitch(problem.width);
    share_out(parallel_for, plan.slabs, plan.slab_rows * problem.width, [&](Range slabs) {
      for (std::int64_t slab = slabs.begin; slab < slabs.end; ++slab) {
        float* own = sums != nullptr ? sums + slab * in_slab : nullptr;
        if (own != nullptr) std::memset(own, 0, in_slab * sizeof(float));
        const Range rows = run_of(slab % plan.pieces, plan.slab_rows, in_set);
        for (std::int64_t row = rows.begin; row < rows.end; ++row)
          differentiate_conditioned<Steps>(args, slab / plan.pieces * in_set + row, own);
      }
    });
    if (sums != nullptr)
      write_set_gradients(SetGradients<Cpu, Steps::kSetSums>{args}, sums, plan, parallel_for);
  });
}

}  // namespace foldnorm::cpu::FOLDNORM_ISA
