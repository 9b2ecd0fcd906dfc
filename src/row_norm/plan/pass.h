// Turns the choices of a row norm's plan into a complete, checked launch. No tuning lives here.
#pragma once

#include <span>

#include "row_norm/plan/plan.h"

namespace foldnorm::plan {

// More additions into one float32 parameter gradient would cost accuracy.
inline constexpr std::int64_t kMostTurns = 1024;

// What a pass over the rows reads and writes.
struct RowTraffic {
  std::int64_t rows = 0;
  std::int64_t width = 0;
  std::array<ConstRows, kPipelinedInputs> inputs = {};  // in the kernel's order
  std::array<Rows, 2> outputs = {};
  Kernels kernels;    // that can move it
  int gradients = 0;  // parameters whose gradient it sums

  [[nodiscard]] bool ragged() const { return width % pack_elements(inputs[0].dtype) != 0; }
  [[nodiscard]] int pack() const { return ragged() ? 1 : pack_elements(inputs[0].dtype); }
  [[nodiscard]] std::int64_t row_packs() const { return ceil_div(width, pack()); }
  [[nodiscard]] std::span<const Variant> pipelined_variants() const {
    return ragged() ? kernels.ragged : kernels.pipelined;
  }
  [[nodiscard]] bool has_one_dtype() const;
  [[nodiscard]] bool uniform() const;      // whole aligned packs of one dtype
  [[nodiscard]] bool dense() const;        // no gaps between rows
  [[nodiscard]] int input_bytes() const;   // for each column
  [[nodiscard]] int output_bytes() const;  // of the widest output, for each column
};

// How the pieces of a row, if there are several, come to know its statistic.
enum class Join : std::uint8_t {
  cluster,
  grid,   // through the workspace, while the whole grid runs at once
  split,  // through the workspace, between a kernel that folds and one that reads again to map
};

// How one row is cut over threads. It alone sets the order of the row's additions.
struct Cut {
  int packs = 1;
  int threads = 1;
  Join join = Join::cluster;

  [[nodiscard]] Team team(std::int64_t row_packs) const {
    if (row_packs > std::int64_t{packs} * threads && join == Join::cluster) return Team::cluster;
    return threads > kWarp ? Team::block : Team::lanes;
  }
};

struct PipelineChoices {
  int teams = 1;
  int stages = 1;  // at most: fewer if that keeps blocks resident, or if there are fewer turns
  bool reversed = false;
  bool general = false;  // even if the operands are uniform
};

RowPass register_pass(std::int64_t rows, std::int64_t row_packs, std::span<const Variant> variants,
                      Cut cut, int teams, bool preloads, const Card& card);

// The same for the kernels that take single elements.
RowPass scalar_pass(const RowTraffic& traffic, Cut cut, int teams, const Card& card);

// The most threads that the variant's registers, and two stages of shared memory, allow a block.
int most_pipelined_threads(const RowTraffic& traffic, Variant variant, const Card& card);
int most_pipelined_threads(const RowTraffic& traffic, Cut cut, const Card& card);

// Partial gradients take at most half the input's size, or 2 MiB.
std::int64_t most_row_blocks(const RowTraffic& traffic);

// Whether one block can stage a whole row, even if only one at a time.
bool fits_in_block(const RowTraffic& traffic, const Card& card);

void size_statistics_workspace(std::int64_t rows, RowNormPlan& plan);

RowPass pipelined_pass(const RowTraffic& traffic, Cut cut, PipelineChoices choices,
                       const Card& card, const RowForced& forced);

}  // namespace foldnorm::plan
