// Where a call runs. The library never allocates, synchronizes or starts threads.
//
// Every operator is a struct of arguments with four functions:
//   workspace_bytes(args, context)   the scratch memory that run() needs, often 0
//   run(args, context, workspace)    on a CUDA device, only enqueues work on the stream
//   run_with(args, context, source)  both in one step: it asks `source` for any scratch memory
//   describe(args, context)          the plan that run() would follow, for people to read
// A workspace's size follows the plan, and so the operands' dtypes, strides and alignment and the
// context: one that was measured for other arguments may be too small.
// They throw std::invalid_argument for wrong arguments and std::runtime_error when CUDA fails.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <string_view>

#include "foldnorm/types.h"

namespace foldnorm {

// Calls body(begin, end) on disjoint ranges that cover [0, count), and returns when all are done.
using ParallelFor = void (*)(std::int64_t count,
                             const std::function<void(std::int64_t, std::int64_t)>& body);

// Memory on the context's device, aligned to 16 bytes. Its contents do not matter.
using Workspace = std::span<std::byte>;

// Gives a workspace of that many bytes.
using WorkspaceSource = std::function<Workspace(std::size_t)>;

struct Context {
  int cuda_device = -1;                // negative: the CPU
  void* stream = nullptr;              // a cudaStream_t of that device
  ParallelFor parallel_for = nullptr;  // null: the calling thread does all the CPU's work
  // Choices forced on the CUDA plan, as in "packs=2 threads=128". For tests and tuning: the names
  // follow the kernels and may change.
  std::string_view forced_plan = {};
  // Rows of over 65,536 elements may take a launch that needs the whole card. It waits for every
  // other stream's kernel, and so can deadlock beside one that waits for a peer, as NCCL's do. This
  // is asked first, and true chooses a plan that reads such rows twice instead.
  bool (*shares_card)() = nullptr;
};

// Whether work on the context's stream is recorded into a CUDA graph instead of being run.
FOLDNORM_API bool is_capturing(const Context& context);

// Whether the context's device has tensor cores for bfloat16.
FOLDNORM_API bool has_bfloat16_mma(const Context& context);

// The functions of an operator.
#define FOLDNORM_DECLARE_OPERATOR(Args)                                                      \
  FOLDNORM_API std::size_t workspace_bytes(const Args& args, const Context& context);        \
  FOLDNORM_API void run(const Args& args, const Context& context, Workspace workspace = {}); \
  FOLDNORM_API void run_with(const Args& args, const Context& context,                       \
                             const WorkspaceSource& source);                                 \
  FOLDNORM_API std::string describe(const Args& args, const Context& context)

}  // namespace foldnorm
