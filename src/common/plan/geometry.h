// How rows are laid over threads. Shared by the plans and the kernels.
//
// A *pack* is the elements of one 16-byte access. A *team* is the threads of a block that work on
// one row: 1, 2, 4, 8 or 16 lanes of a warp, or whole warps. A row wider than a team holds is cut
// into *pieces*, one for each block. Each warp takes one contiguous stretch of its piece.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>

#include "common/plan/card.h"
#include "common/portable.h"
#include "foldnorm/types.h"

namespace foldnorm::plan {

inline constexpr int kStatisticBytes = 16;  // room for any statistic, moved in one access

struct Geometry {
  int packs = 1;    // for each thread
  int threads = 1;  // in a team
  int teams = 1;    // in a block
  int pieces = 1;   // in a row
  int cluster = 1;  // `pieces` if they fold on chip, else 1
  std::int64_t row_blocks = 1;
  bool reduces_in_grid =
      false;  // the pieces stay on chip while their statistics meet in the workspace

  [[nodiscard]] constexpr int block_threads() const { return threads * teams; }
  [[nodiscard]] constexpr int team_warps() const { return ceil_div(threads, kWarp); }
  [[nodiscard]] constexpr bool split() const { return pieces > cluster && !reduces_in_grid; }

  // Shared memory for a team's fold: two barriers, and two sets of a statistic from every warp.
  [[nodiscard]] constexpr int fold_bytes() const {
    const int senders = team_warps() * cluster;
    return senders == 1 ? 0 : kStatisticBytes * (1 + 2 * teams * senders);
  }
};

constexpr int pack_elements(DType dtype) { return kPackBytes / size_of(dtype); }

// The smallest team that has at least this many threads.
int team_of(std::int64_t threads);

// Teams that make a block of whole warps and at most `block_threads`, and no more than `rows` need.
int teams_in_block(int threads, int block_threads, std::int64_t rows);

// The geometry of the kernel that merges `partials` statistics for each of `rows` split rows.
FOLDNORM_API Geometry merging(std::int64_t rows, std::int64_t partials);

// Throws std::invalid_argument unless a kernel with these limits can run the geometry.
void check(const Geometry& geometry, int max_block_threads, const Card& card);

void require(bool holds, const char* what);

std::string describe(const Geometry& geometry);

// Whether every row starts on a 16-byte boundary. An absent operand does.
FOLDNORM_INLINE bool starts_aligned(const ConstRows& rows) {
  const auto start = reinterpret_cast<std::uintptr_t>(rows.data);
  const auto strides =
      static_cast<std::uintptr_t>((rows.stride | rows.group_stride) * size_of(rows.dtype));
  return rows.data == nullptr || (start | strides) % kPackBytes == 0;
}

FOLDNORM_INLINE bool starts_aligned(const Rows& rows) { return starts_aligned(as_const(rows)); }

}  // namespace foldnorm::plan
