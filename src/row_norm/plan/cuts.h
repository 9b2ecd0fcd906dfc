// How to cut a row over threads. The figures beside the constants are from an H100.
#pragma once

#include "row_norm/plan/pass.h"

namespace foldnorm::plan {

// For a row that is read twice.
Cut split_cut(const RowTraffic& traffic);

// The fewest threads that hold a row in `pieces` pieces with at most `most_packs` each.
Cut cut_into(std::int64_t row_packs, int pieces, int most_packs);

// For a register kernel with one block for the row.
Cut register_cut(std::int64_t row_packs, DType dtype);

// The pieces that spread few rows over the card, as far as a cluster reaches.
int spreading_pieces(std::int64_t rows, std::int64_t row_packs, const Card& card);

// The cut that keeps the most columns in flight on the card. If no cluster holds the row, it is
// split.
Cut pipelined_cut(const RowTraffic& traffic, int least_pieces, const Card& card);

// For the kernels that take single elements, or nothing if no cluster holds the row.
std::optional<Cut> scalar_cut(std::int64_t width, int most_threads, const Card& card);

// For a row that no cluster holds, if a grid reduction is quicker than splitting it.
std::optional<Cut> grid_reduction_cut(const RowTraffic& traffic, const Card& card);

Cut with_forced(Cut cut, std::int64_t row_packs, const RowForced& forced);

}  // namespace foldnorm::plan
