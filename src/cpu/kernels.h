// The CPU kernels. They are built once for each instruction set, and chosen at run time.
#pragma once

#include <string_view>
#include <tuple>

#include "plan/cpu.h"

namespace foldnorm::cpu {

template <class Args>
using Kernel = void (*)(const Args&, const plan::CpuPlan&, ParallelFor, std::byte* workspace);

struct Kernels {
  std::string_view instruction_set;
  std::tuple<Kernel<RowNormForward>, Kernel<RowNormBackward>, Kernel<TanimotoForward>,
             Kernel<TanimotoBackward>, Kernel<ColumnTanimotoForward>,
             Kernel<ColumnTanimotoBackward>, Kernel<PairwiseTanimoto>, Kernel<OverlapLossForward>,
             Kernel<OverlapLossBackward>, Kernel<ImageNormForward>, Kernel<ImageNormBackward>,
             Kernel<ChannelNormForward>, Kernel<ChannelNormBackward>>
      all;
};

// Apart, since not every processor with AVX-512 has its popcount.
using SearchKernels =
    std::tuple<Kernel<FingerprintScores>, Kernel<FingerprintTopK>, Kernel<FingerprintsWithin>>;

// The best that this processor runs, or the one that FOLDNORM_CPU names.
const Kernels& kernels();
const SearchKernels& search_kernels();

// Throws std::invalid_argument for the first label that is neither a class nor ignored.
void check_labels(const OverlapLoss& problem);

// The same for a negative weight, or an element that counts and is no probability. It returns if a
// loss is NaN only because an operand is.
void check_values(const OverlapLoss& problem);

template <class Args>
Kernel<Args> kernel_for([[maybe_unused]] const Args& args) {
  if constexpr (requires { args.pairs; }) {
    return std::get<Kernel<Args>>(search_kernels());
  } else {
    return std::get<Kernel<Args>>(kernels().all);
  }
}

}  // namespace foldnorm::cpu
