#include <stdexcept>

#include "cpu/kernels.h"

namespace foldnorm::cpu {

void check_labels(const OverlapLoss& problem) {
  const LossTarget& target = problem.target;
  with_integer(target.type, [&](auto type) {
    for (std::int64_t sample = 0; sample < problem.samples; ++sample) {
      const auto* labels =
          static_cast<const decltype(type)*>(target.data) + sample * target.strides[0];
      // NOLINTNEXTLINE(bugprone-signed-char-misuse): an int8 label is a number
      for (const std::int64_t label : std::span(labels, problem.positions)) {
        if ((label >= 0 && label < problem.classes) || (target.ignores && label == target.ignored))
          continue;
        throw std::invalid_argument(
            "foldnorm: target has the label " + std::to_string(label) + " in sample " +
            std::to_string(sample) + ", but a label must be from 0 to " +
            std::to_string(problem.classes - 1) + ", or ignore_index" +
            (problem.classes == 1 ? ". A binary mask needs the shape of the input" : ""));
      }
    }
  });
}

}  // namespace foldnorm::cpu
