// The CUDA side as plain C++ sees it. A build without nvcc has absent.cpp behind it.
#pragma once

#include "foldnorm/context.h"
#include "plan/row_norm.h"
#include "plan/tanimoto.h"

namespace foldnorm::cuda {

// Read once for each device.
const plan::Card& card(int device);

void run(const RowNormForward& args, const plan::RowNormPlan& plan, const Context& context,
         std::byte* workspace);
void run(const RowNormBackward& args, const plan::RowNormPlan& plan, const Context& context,
         std::byte* workspace);
void run(const TanimotoForward& args, const plan::TanimotoPlan& plan, const Context& context,
         std::byte* workspace);
void run(const TanimotoBackward& args, const plan::TanimotoPlan& plan, const Context& context,
         std::byte* workspace);
void move_bytes(const void* source, void* destination, std::size_t bytes, const Context& context);

}  // namespace foldnorm::cuda
