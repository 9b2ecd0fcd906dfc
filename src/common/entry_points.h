// An operator's public functions: check the arguments, make a plan, and hand it to a device.
//
// A family gives each of its operators has_work(), make_plan(), cuda::run(), make_cpu_plan() and
// cpu::run(), and then names it in FOLDNORM_DEFINE_OPERATOR, with its table of forced choices.
#pragma once

#include "common/checks.h"
#include "common/cpu/dispatch.h"
#include "common/cuda/device.h"
#include "common/plan/forced.h"

namespace foldnorm::api {

// Throws std::invalid_argument for wrong arguments.
template <class Args>
bool has_work(const Args& args);

template <class Args>
constexpr bool kRunsOnCpu = true;

// Whether a plan counts the SMs of the card, and not those of the context's part of it.
template <class Args>
constexpr bool kPlansForAllSms = false;

// For what is the same in every part of it.
plan::Card card_for(const Context& context);

void check_workspace(Workspace workspace, std::size_t needed);

template <class Forced, class Args>
auto cuda_plan(const Args& args, const Context& context, plan::Card card) {
  const Forced forced(context.forced_plan);
  forced.refuse_unknown_words();
  card = forced.restrict(card);
  if constexpr (kPlansForAllSms<Args>) card.sms = cuda::card(context.cuda_device).sms;
  auto plan = make_plan(args, card, forced);
  if constexpr (requires { plan.needs_whole_card(); }) {
    if (plan.needs_whole_card() && context.shares_card != nullptr && context.shares_card()) {
      card.runs_grid_at_once = false;
      plan = make_plan(args, card, forced);
    }
  }
  return plan;
}

// Calls body(plan, a function that runs it), unless there is nothing to do.
template <class Forced, class Args, class Body>
void with_plan(const Args& args, const Context& context, Body body) {
  if (!has_work(args)) return;
  if (context.cuda_device >= 0) {
    const auto plan = cuda_plan<Forced>(args, context, cuda::usable_card(context));
    body(plan, [&]([[maybe_unused]] std::byte* workspace) {
      if constexpr (cuda::kIsBuilt) cuda::run(args, plan, context, workspace);
    });
  } else if constexpr (kRunsOnCpu<Args>) {
    const plan::CpuPlan plan = plan::make_cpu_plan(args);
    body(plan,
         [&](std::byte* workspace) { cpu::dispatch(args, plan, context.parallel_for, workspace); });
  } else {
    throw std::invalid_argument("foldnorm: this operator needs a CUDA device");
  }
}

template <class Forced, class Args>
std::size_t workspace_for(const Args& args, const Context& context) {
  std::size_t bytes = 0;
  with_plan<Forced>(args, context, [&](const auto& plan, auto) { bytes = plan.workspace_bytes(); });
  return bytes;
}

template <class Forced, class Args, class Source>
void run_on_device(const Args& args, const Context& context, const Source& source) {
  with_plan<Forced>(args, context, [&](const auto& plan, auto run_plan) {
    const std::size_t bytes = plan.workspace_bytes();
    const Workspace workspace = bytes > 0 ? source(bytes) : Workspace();
    check_workspace(workspace, bytes);
    run_plan(workspace.data());
  });
}

template <class Forced, class Args>
std::string describe_plan(const Args& args, const Context& context) {
  std::string text = "nothing to do";
  with_plan<Forced>(args, context, [&](const auto& plan, auto) { text = describe(plan); });
  return text;
}

}  // namespace foldnorm::api

#define FOLDNORM_DEFINE_OPERATOR(Args, Forced)                                               \
  std::size_t workspace_bytes(const Args& args, const Context& context) {                    \
    return api::workspace_for<plan::Forced>(args, context);                                  \
  }                                                                                          \
  void run(const Args& args, const Context& context, Workspace workspace) {                  \
    api::run_on_device<plan::Forced>(args, context, [&](std::size_t) { return workspace; }); \
  }                                                                                          \
  void run_with(const Args& args, const Context& context, const WorkspaceSource& source) {   \
    api::run_on_device<plan::Forced>(args, context, source);                                 \
  }                                                                                          \
  std::string describe(const Args& args, const Context& context) {                           \
    return api::describe_plan<plan::Forced>(args, context);                                  \
  }
