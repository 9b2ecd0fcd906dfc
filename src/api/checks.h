// Checks of the public arguments. Each throws std::invalid_argument, or says if there is work to
// do.
#pragma once

#include "foldnorm/row_norm.h"
#include "foldnorm/tanimoto.h"

namespace foldnorm::api {

bool has_work(const RowNormForward& args);
bool has_work(const RowNormBackward& args);
bool has_work(const TanimotoForward& args);
bool has_work(const TanimotoBackward& args);

void check_workspace(Workspace workspace, std::size_t needed);

}  // namespace foldnorm::api
