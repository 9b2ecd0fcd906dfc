// Tanimoto between columns.
#include "common/cuda/merge_rows.cuh"
#include "tanimoto/cuda/columns.cuh"
#include "tanimoto/formulas.h"

namespace foldnorm::cuda {
namespace {

using Statistic = Tanimoto::Statistic<>;

// Loads of each input, as far as registers allow.
template <DType D, int N>
constexpr int kInFlight = N == 1                ? 8
                          : D == DType::float32 ? 3
                                                : 4;

using Four = Pack<DType::float32>;

// Short columns have about as many results as elements, so a run's go in whole packs if they can.
template <int N>
__device__ __forceinline__ bool are_packs(const float* singles, const float* sums,
                                          std::int64_t apart) {
  return N == plan::kColumnRun && (misalignment(singles) | misalignment(sums)) == 0 && apart != 0 &&
         apart % N == 0;
}

template <int N>
__device__ __forceinline__ void store_packs(const ColumnTanimotoForward& args, std::int64_t first,
                                            const Statistic (&sums)[N]) {
  const auto store = [&](float* to, auto value) {
    float values[plan::kColumnRun];
    unrolled<plan::kColumnRun>([&](int j) { values[j] = value(sums[j % N]); });
    Four::round(values).store(to + first);
  };
  if (args.similarity != nullptr)
    store(args.similarity,
          [&](const Statistic& own) { return Tanimoto::similarity(own, args.eps); });
  if (args.sums == nullptr) return;
  unrolled<3>([&](int i) {
    store(args.sums + i * args.sums_apart, [&](const Statistic& own) { return own[i]; });
  });
}

// `partials` takes each piece's sums if columns are cut.
template <DType X, DType Y, int N, bool kRepeats>
__global__ void __launch_bounds__(plan::kMaxColumnThreads, 4)
    column_forward(const __grid_constant__ ColumnTanimotoForward args,
                   const __grid_constant__ plan::ColumnGrid grid, float4* partials) {
  const ColumnWalk<N> walk(grid, blockIdx.x, args.length);
  await_previous_kernel();
  if (partials != nullptr) let_next_kernel_start();
  Statistic sums[N] = {};
  walk.template visit<Run<X, N, kRepeats>, Run<Y, N>, kInFlight<Y, N>>(
      args.x, args.y, [](const auto&, const auto&) {},
      [&](const auto& x, const auto& y) {
        unrolled<N>([&](int j) { Tanimoto::add(sums[j], x[j], y[j]); });
      });
  fold_down(sums);
  if (threadIdx.y != 0 || !walk.is_real) return;
  if (partials == nullptr && are_packs<N>(args.similarity, args.sums, args.sums_apart))
    return store_packs(args, walk.result(0).first, sums);
  unrolled<N>([&](int j) {
    const auto [index, partial] = walk.result(j);
    if (partials == nullptr) return Tanimoto::results(args)(index, sums[j]);
    partials[index * grid.partials() + partial] = to_slot(sums[j]);
  });
}

template <DType D, int N, bool kRepeats>
__global__ void __launch_bounds__(plan::kMaxColumnThreads, 3)
    column_backward(const __grid_constant__ ColumnTanimotoBackward args,
                    const __grid_constant__ plan::ColumnGrid grid) {
  // From the end, which L2 still holds.
  const ColumnWalk<N> walk(grid, gridDim.x - 1 - blockIdx.x, args.length);
  Walker grad_x = walk.along(args.grad_x);
  Walker grad_y = walk.along(args.grad_y);
  Tanimoto::Slopes<> slopes[N];
  await_previous_kernel();
  walk.template visit<Run<D, N, kRepeats>, Run<D, N>, kInFlight<D, N>>(
      args.x, args.y,
      [&](const auto& xs, const auto& ys) {
        Tanimoto::Incoming incoming[N] = {};  // all loads first, since a division branches
        if (args.sums_are_own && walk.rows() == args.length && args.length <= kInFlight<D, N> &&
            args.grad_sums == nullptr) {
          // This thread has whole columns, whose sums take longer to read than to add again.
          unrolled<N>([&](int j) {
            incoming[j].grad =
                args.grad_similarity[walk.result(j).first * args.grad_similarity_stride];
          });
          unrolled<kInFlight<D, N>>([&](int k) {
            if (k < walk.rows())
              unrolled<N>([&](int j) { Tanimoto::add(incoming[j].sums, xs[k][j], ys[k][j]); });
          });
        } else {
          unrolled<N>([&](int j) { incoming[j] = Tanimoto::incoming(args, walk.result(j).first); });
        }
        unrolled<N>([&](int j) { slopes[j] = Tanimoto::slopes(args, incoming[j]); });
      },
      [&](const auto& x, const auto& y) {
        float grad[N];
        unrolled<N>([&](int j) { grad[j] = slopes[j].by_x(x[j], y[j]); });
        if (args.grad_x.data != nullptr) Run<D, N>::store(grad_x.at, grad);
        unrolled<N>([&](int j) { grad[j] = slopes[j].by_y(x[j], y[j]); });
        if (args.grad_y.data != nullptr) Run<D, N>::store(grad_y.at, grad);
        grad_x.at += grad_x.step;
        grad_y.at += grad_y.step;
      });
}

// Calls body(y's dtype tag, columns in a run, whether one x serves them all).
template <class Args, class Body>
void with_runs(const Args& args, const plan::ColumnPlan& plan, Body&& body) {
  with_dtype(args.y.dtype, [&](auto tag) {
    constexpr std::integral_constant<int, plan::kColumnRun> kWholeRun;
    if (plan.run == 1) return body(tag, std::integral_constant<int, 1>{}, std::false_type{});
    if (args.x.strides[2] == 0) return body(tag, kWholeRun, std::true_type{});
    body(tag, kWholeRun, std::false_type{});
  });
}

}  // namespace

template <>
void run(const ColumnTanimotoForward& given, const plan::ColumnPlan& plan, const Context& context,
         std::byte* workspace) {
  const auto args = plan::with_rows_together(given, plan.grid.together);
  Launch shape = column_launch(plan);
  if (plan.depth > 1) shape.shared_bytes = plan.lanes * plan.depth * plan.run * sizeof(Statistic);
  auto* partials = plan.grid.partials() > 1 ? reinterpret_cast<float4*>(workspace) : nullptr;
  with_runs(args, plan, [&](auto tag, auto columns, auto repeats) {
    constexpr DType Y = decltype(tag)::value;
    constexpr int N = decltype(columns)::value;
    constexpr bool kRepeats = decltype(repeats)::value;
    if constexpr (N == 1 || kRepeats) {
      if (args.x.dtype != Y) {
        return launch<column_forward<DType::float32, Y, N, kRepeats>>(shape, context, args,
                                                                      plan.grid, partials);
      }
    }
    launch<column_forward<Y, Y, N, kRepeats>>(shape, context, args, plan.grid, partials);
  });
  if (partials != nullptr) {
    launch_merge_rows<Statistic>(partials, given.batches * given.width, plan.grid.partials(),
                                 Tanimoto::results(args), plan.overlaps_launches, context);
  }
}

template <>
void run(const ColumnTanimotoBackward& given, const plan::ColumnPlan& plan, const Context& context,
         std::byte* /*workspace*/) {
  const auto args = plan::with_rows_together(given, plan.grid.together);
  with_runs(args, plan, [&](auto tag, auto columns, auto repeats) {
    launch<
        column_backward<decltype(tag)::value, decltype(columns)::value, decltype(repeats)::value>>(
        column_launch(plan), context, args, plan.grid);
  });
}

}  // namespace foldnorm::cuda
