// A similarity of your own between matching rows, as the code that calls it sees it.
// similarity.cuh makes one from its formula.
#pragma once

#include "foldnorm/tanimoto.h"

namespace foldnorm {

// Its arguments are Tanimoto's, with `sums` floats for each row in turn. `sums_apart` and
// `grad_sums` are not for it.
struct Similarity {
  int sums;
  void (*forward)(const TanimotoForward& args, const Context& context,
                  const WorkspaceSource& source);
  void (*backward)(const TanimotoBackward& args, const Context& context);
};

}  // namespace foldnorm
