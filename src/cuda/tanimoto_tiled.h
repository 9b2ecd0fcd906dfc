#pragma once

#include "foldnorm/context.h"
#include "plan/tanimoto.h"

namespace foldnorm::cuda {

void launch_tiled(const TanimotoForward& args, const plan::TanimotoPlan& plan,
                  const Context& context);
void launch_tiled(const TanimotoBackward& args, const plan::TanimotoPlan& plan,
                  const Context& context);

}  // namespace foldnorm::cuda
