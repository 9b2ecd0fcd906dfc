// The public functions: check the arguments, make a plan, and hand it to a device.
#include <limits>
#include <stdexcept>

#include "api/checks.h"
#include "cpu/kernels.h"
#include "cuda/operators.h"
#include "foldnorm/build_info.h"
#include "foldnorm/floor.h"
#include "plan/forced.h"

namespace foldnorm {
namespace {

// For what is the same in every part of it.
plan::Card card_for(const Context& context) {
  return plan::Forced::parse(context.forced_plan).restrict(cuda::card(context.cuda_device));
}

template <class Args>
auto cuda_plan(const Args& args, const Context& context, plan::Card card) {
  const plan::Forced forced = plan::Forced::parse(context.forced_plan);
  card = forced.restrict(card);
  // PyTorch's order of additions follows the whole card, in a part of it too.
  if constexpr (std::is_same_v<Args, ExactTanimotoForward>)
    card.multiprocessors = cuda::card(context.cuda_device).multiprocessors;
  auto plan = plan::make_plan(args, card, forced);
  if constexpr (requires { plan.needs_whole_card(); }) {
    if (plan.needs_whole_card() && context.shares_card != nullptr && context.shares_card()) {
      card.runs_grid_at_once = false;
      plan = plan::make_plan(args, card, forced);
    }
  }
  return plan;
}

// Calls body(plan, a function that runs it), unless there is nothing to do.
template <class Args, class Body>
void with_plan(const Args& args, const Context& context, Body body) {
  if (!api::has_work(args)) return;
  if (context.cuda_device >= 0) {
    const auto plan = cuda_plan(args, context, cuda::usable_card(context));
    body(plan, [&](std::byte* workspace) { cuda::run(args, plan, context, workspace); });
  } else if constexpr (requires { plan::make_cpu_plan(args); }) {
    const plan::CpuPlan plan = plan::make_cpu_plan(args);
    body(plan, [&](std::byte* workspace) {
      cpu::kernel_for(args)(args, plan, context.parallel_for, workspace);
    });
  } else {
    throw std::invalid_argument("foldnorm: this operator needs a CUDA device");
  }
}

template <class Args>
std::size_t workspace_for(const Args& args, const Context& context) {
  std::size_t bytes = 0;
  with_plan(args, context, [&](const auto& plan, auto) { bytes = plan.workspace_bytes(); });
  return bytes;
}

template <class Args, class Source>
void run_on_device(const Args& args, const Context& context, const Source& source) {
  with_plan(args, context, [&](const auto& plan, auto run_plan) {
    const std::size_t bytes = plan.workspace_bytes();
    const Workspace workspace = bytes > 0 ? source(bytes) : Workspace();
    api::check_workspace(workspace, bytes);
    run_plan(workspace.data());
  });
}

template <class Args>
std::string describe_plan(const Args& args, const Context& context) {
  std::string text = "nothing to do";
  with_plan(args, context, [&](const auto& plan, auto) { text = plan::describe(plan); });
  return text;
}

template <class Args>
std::optional<plan::TanimotoPlan> plan_of_similarity(const Args& args, const Context& context,
                                                     plan::ArchitectureOn architecture_on) {
  if (!api::has_work(args) || context.cuda_device < 0) return std::nullopt;
  const plan::Card card = cuda::usable_card(context);
  return cuda_plan(args, context,
                   plan::for_architecture(card, architecture_on(context.cuda_device)));
}

}  // namespace

std::optional<plan::TanimotoPlan> plan::checked_plan(const TanimotoForward& args,
                                                     const Context& context,
                                                     ArchitectureOn architecture_on) {
  return plan_of_similarity(args, context, architecture_on);
}

std::optional<plan::TanimotoPlan> plan::checked_plan(const TanimotoBackward& args,
                                                     const Context& context,
                                                     ArchitectureOn architecture_on) {
  if (args.grad_sums != nullptr)
    throw std::invalid_argument("foldnorm: a Similarity takes no grad_sums");
  return plan_of_similarity(args, context, architecture_on);
}

#define FOLDNORM_DEFINE_OPERATOR(Args, Plan)                                               \
  std::size_t workspace_bytes(const Args& args, const Context& context) {                  \
    return workspace_for(args, context);                                                   \
  }                                                                                        \
  void run(const Args& args, const Context& context, Workspace workspace) {                \
    run_on_device(args, context, [&](std::size_t) { return workspace; });                  \
  }                                                                                        \
  void run_with(const Args& args, const Context& context, const WorkspaceSource& source) { \
    run_on_device(args, context, source);                                                  \
  }                                                                                        \
  std::string describe(const Args& args, const Context& context) {                         \
    return describe_plan(args, context);                                                   \
  }
FOLDNORM_FOR_EACH_OPERATOR(FOLDNORM_DEFINE_OPERATOR)

int most_norm_channels(const Context& context) {
  if (context.cuda_device < 0) return std::numeric_limits<int>::max();
  return plan::most_norm_channels(card_for(context));
}

bool has_bfloat16_mma(const Context& context) {
  return context.cuda_device >= 0 && card_for(context).has_bfloat16_mma;
}

bool is_capturing(const Context& context) {
  return context.cuda_device >= 0 && cuda::is_capturing(context);
}

namespace {

void checked_move(const void* source, void* destination, std::size_t bytes, bool overlaps,
                  const Context& context) {
  const auto all_bits = reinterpret_cast<std::uintptr_t>(source) |
                        reinterpret_cast<std::uintptr_t>(destination) | bytes;
  if (context.cuda_device < 0 || all_bits % plan::kPackBytes != 0) {
    throw std::invalid_argument(
        "foldnorm: move_bytes needs a CUDA device, and pointers and a size that are multiples of "
        "16");
  }
  if (bytes > 0) cuda::move_bytes(source, destination, bytes, overlaps, context);
}

}  // namespace

void move_bytes(const void* source, void* destination, std::size_t bytes, const Context& context) {
  checked_move(source, destination, bytes, false, context);
}

void move_bytes_overlapping(const void* source, void* destination, std::size_t bytes,
                            const Context& context) {
  checked_move(source, destination, bytes, true, context);
}

BuildInfo build_info() {
  return {FOLDNORM_CUDA_VERSION, FOLDNORM_CUDA_ARCHITECTURES, cpu::kernels().instruction_set,
          FOLDNORM_WHY_NO_CUDA};
}

}  // namespace foldnorm
