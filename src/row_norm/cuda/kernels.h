// The row norms' kernels, one launch each. run.cu strings them together.
#pragma once

#include "common/cuda/device.h"
#include "row_norm/plan/plan.h"

namespace foldnorm::cuda {

enum class Phase : std::uint8_t {
  whole,  // fold each row on chip, then map it
  grid,   // the same, but its pieces meet in the mailboxes at `statistics`
  fold,   // only fold: each warp's statistic goes to `statistics`
  map,    // only map: each row's total comes from `statistics`, if it is needed
};

struct PipelinedStep {
  plan::RowPass pass;
  Phase phase = Phase::whole;
  void* statistics = nullptr;
  // [parameter][row block][column], if there are several blocks
  float* partial_gradients = nullptr;
};

void launch_register(const RowNormForward& args, const plan::RowPass& pass, const Context& context);
void launch_register(const RowNormBackward& args, const plan::RowPass& pass,
                     const plan::ColumnBlocks& blocks, float* partial_gradients,
                     const Context& context);
void launch_full(const RowNormForward& args, const plan::RowPass& pass, const Context& context);
void launch_widening(const RowNormForward& args, const plan::RowPass& pass, const Context& context);
void launch_unaligned(const RowNormForward& args, const plan::RowPass& pass,
                      const Context& context);
void launch_cooperative(const RowNormForward& args, const plan::RowPass& pass,
                        const Context& context, std::byte* mailboxes);
void launch_pipelined(const RowNormForward& args, const PipelinedStep& step,
                      const Context& context);
void launch_pipelined(const RowNormBackward& args, const PipelinedStep& step,
                      const Context& context);

}  // namespace foldnorm::cuda
