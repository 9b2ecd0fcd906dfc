// The order in which PyTorch 2.11 sums the rows of a contiguous float32 matrix on CUDA.
//
// Element or vector i of a row goes to thread i modulo `lanes * lines * blocks`. A *line* of lanes
// is folded by halving, then a block's lines likewise, and then the blocks' sums.
#pragma once

#include <vector>

#include "common/plan/geometry.h"
#include "tanimoto/formulas.h"

namespace foldnorm::plan {

struct TanimotoForced;

inline constexpr int kExactVector = 4;
inline constexpr int kMaxExactLines = 16;
inline constexpr int kMaxExactThreads = 512;
// The compiled numbers of vectors that a thread loads from each input before it uses any.
inline constexpr std::array kExactVectors = {1, 2, 4};

// What PyTorch gives to one of its kernels.
struct ExactPart {
  std::int64_t first_row = 0;
  std::int64_t first_column = 0;
  unsigned rows = 0;
  unsigned width = 0;
  bool in_vectors = false;
  unsigned lanes = 1;
  unsigned lines = 1;
  unsigned blocks = 1;

  [[nodiscard]] constexpr unsigned lines_in_row() const { return lines * blocks; }
};

struct ExactPlan {
  std::vector<ExactPart> parts;  // in order; only a single row is ever cut across
  int variant = 0;               // an index into kExactVectors
  int block_threads = 0;         // at least; any number of lines may share one of our blocks
  bool overlaps_launches = false;
  std::size_t partials_bytes = 0;  // the running sums of a row that is cut, then each line's

  [[nodiscard]] std::size_t workspace_bytes() const { return partials_bytes; }
};

ExactPlan make_plan(const ExactTanimotoForward& args, const Card& card,
                    const TanimotoForced& forced);
std::string describe(const ExactPlan& plan);

}  // namespace foldnorm::plan
