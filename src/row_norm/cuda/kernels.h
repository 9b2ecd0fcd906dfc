// The row norms' kernels, one launch each. row_norm.cu strings them together.
#pragma once

#include "common/cuda/device.h"
#include "row_norm/plan/plan.h"

namespace foldnorm::cuda {

enum class Phase : std::uint8_t {
  whole,  // fold each row on chip, then map it
  relay,  // the same, but its pieces meet in the mailboxes at `statistics`
  fold,   // only fold: each warp's statistic goes to `statistics`
  map,    // only map: each row's total comes from `statistics`, if it is needed
};

struct StagedStep {
  plan::RowPass pass;
  Phase phase = Phase::whole;
  void* statistics = nullptr;
  // [parameter][row block][column], if there are several blocks
  float* partial_gradients = nullptr;
};

void launch_direct(const RowNormForward& args, const plan::RowPass& pass, const Context& context);
void launch_direct(const RowNormBackward& args, const plan::RowPass& pass,
                   const plan::ColumnBlocks& blocks, float* partial_gradients,
                   const Context& context);
void launch_even(const RowNormForward& args, const plan::RowPass& pass, const Context& context);
void launch_widening(const RowNormForward& args, const plan::RowPass& pass, const Context& context);
void launch_shifted(const RowNormForward& args, const plan::RowPass& pass, const Context& context);
void launch_resident(const RowNormForward& args, const plan::RowPass& pass, const Context& context,
                     std::byte* mailboxes);
void launch_staged(const RowNormForward& args, const StagedStep& step, const Context& context);
void launch_staged(const RowNormBackward& args, const StagedStep& step, const Context& context);

}  // namespace foldnorm::cuda
