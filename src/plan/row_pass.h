// Turns the choices of a row norm's plan into a complete, checked launch. No tuning lives here.
#pragma once

#include <span>

#include "plan/row_norm.h"

namespace foldnorm::plan {

// What a pass over the rows reads and writes.
struct RowTraffic {
  std::int64_t rows = 0;
  std::int64_t width = 0;
  std::array<ConstRows, kStagedInputs> inputs = {};  // in the kernel's order
  std::array<Rows, 2> outputs = {};
  int gradients = 0;  // parameters whose gradient it sums

  [[nodiscard]] bool ragged() const { return width % pack_elements(inputs[0].dtype) != 0; }
  [[nodiscard]] int pack() const { return ragged() ? 1 : pack_elements(inputs[0].dtype); }
  [[nodiscard]] std::int64_t row_packs() const { return ceil_div(width, pack()); }
  [[nodiscard]] bool uniform() const;     // whole aligned packs of one dtype
  [[nodiscard]] bool dense() const;       // no gaps between rows
  [[nodiscard]] int input_bytes() const;  // for each column
};

// How one row is cut over threads. It alone sets the order of the row's additions.
struct Cut {
  int packs = 1;
  int threads = 1;
  bool split = false;  // if there are several pieces
};

struct StagedChoices {
  int teams = 1;
  int stages = 1;  // at most: fewer if that keeps blocks resident, or if there are fewer turns
  int waves = 1;
  bool reversed = false;
};

RowPass direct_pass(const RowTraffic& traffic, std::span<const Variant> variants, Cut cut,
                    int teams, bool preloads, const Card& card);

RowPass staged_pass(const RowTraffic& traffic, std::span<const Variant> variants, Cut cut,
                    StagedChoices choices, const Card& card, const Forced& forced);

}  // namespace foldnorm::plan
