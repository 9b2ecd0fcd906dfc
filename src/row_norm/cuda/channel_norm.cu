// LayerNorm and RMSNorm over the channels of planes. row_norm/plan/channel_norm.h has the terms.
#include "common/cuda/arithmetic.cuh"
#include "common/cuda/batches.cuh"
#include "common/cuda/segments.cuh"
#include "row_norm/formulas.h"
#include "row_norm/plan/channel_norm.h"

namespace foldnorm::cuda {
namespace {

using plan::ChannelTiling;
// RMSNorm takes the same steps with a mean of 0.
template <class Epilogue>
using ChannelMath = RowNorm<Norm::layer, Epilogue>;

template <class T>
__device__ __forceinline__ T* shared_at(int room) {
  return reinterpret_cast<T*>(shared_memory() + room);
}

// One tile, and a thread's slot of R positions in it.
template <int R>
class ChannelTile {
 public:
  __device__ __forceinline__ ChannelTile(const ChannelNorm& problem, const ChannelTiling& tiling,
                                         unsigned index)
      : problem_(problem), tiling_(tiling), sample_(index / tiling.tiles) {
    const unsigned tile = index - sample_ * tiling.tiles;
    first_position_ = std::int64_t{tile} * tiling.tile_positions;
    positions = tile + 1 == tiling.tiles ? tiling.last_positions : tiling.tile_positions;
    walker_ = threadIdx.x / tiling.by_slots;
    position = (threadIdx.x - walker_ * tiling.slots) * R;
  }

  [[nodiscard]] __device__ __forceinline__ Tile of(const TileLayout& layout, int room) const {
    return {layout, shared_address(shared_memory()) + room,
            tile_offset(layout, sample_, first_position_)};
  }

  // Of the tile's first position, among all.
  [[nodiscard]] __device__ __forceinline__ std::int64_t first_row() const {
    return sample_ * problem_.positions + first_position_;
  }

  // Calls body(an unfilled batch, its first channel).
  template <int B, class Body>
  __device__ __forceinline__ void walk(Body body) const {
    const bool has_work = walker_ < tiling_.walkers && position < positions;
    for_each_batch<B, R>(walker_, tiling_.walkers, has_work ? problem_.channels : 0, body);
  }

  template <class AnyBatch>
  __device__ __forceinline__ void load(AnyBatch& batch, const Tile& tile, int channel,
                                       DType dtype) const {
    batch.load(tile.address(position, channel), tiling_.walkers * tile.depth_step(), dtype);
  }

  // Returns store(batch, its first channel).
  [[nodiscard]] __device__ __forceinline__ auto storing(const Volume& to) const {
    const int size = size_of(to.dtype);
    char* first =
        static_cast<char*>(to.data) + (sample_ * to.strides[0] + first_position_ + position) * size;
    return [first, step = to.strides[1] * size, walkers = tiling_.walkers, dtype = to.dtype](
               const auto& batch, int channel) {
      batch.store(first + channel * step, walkers * step, dtype);
    };
  }

  // Folds entry(j) of all threads by position. One thread for each calls finish(position, total),
  // and every thread gets what that returned for its own.
  template <class Entry, class Total, class Get, class Finish>
  __device__ __forceinline__ void join(Get entry, Finish finish, Total (&own)[R]) const {
    float4* table = slots_at(tiling_.rooms.table);
    Total* totals = shared_at<Total>(tiling_.rooms.totals);
    if (walker_ < tiling_.walkers) {
      unrolled<R>([&](int j) {
        put_entry(table, tiling_.by_position, (position + j) * tiling_.walkers + walker_, entry(j));
      });
    }
    __syncthreads();
    fold_segments<Entry>(table, tiling_.by_position, [&](int at, int lane, const Entry& total) {
      if (lane == 0 && at < positions) totals[at] = finish(at, total);
    });
    __syncthreads();
    unrolled<R>([&](int j) { own[j] = totals[position + j]; });
  }

  int position;
  int positions;

 private:
  const ChannelNorm& problem_;
  const ChannelTiling& tiling_;
  unsigned sample_;
  std::int64_t first_position_;
  int walker_;
};

template <class Math, int R>
__global__ void __maxnreg__(64)
    channel_forward(const __grid_constant__ ChannelNormForward args,
                    const __grid_constant__ ChannelTiling tiling, float inverse_width) {
  const ChannelNorm& problem = args.problem;
  const DType dtype = problem.input.dtype;
  const ChannelTile<R> own(problem, tiling, blockIdx.x);
  const Tile input = own.of(tiling.input, 0);
  await_previous_kernel();
  input.start_loading(own.positions);
  close_copy_group();
  auto* parameters = shared_at<float2>(tiling.rooms.parameters);
#pragma unroll 2
  for (int c = threadIdx.x; c < problem.channels; c += blockDim.x)
    parameters[c] = {Gpu::read(problem.weight, c, kNoWeight), Gpu::read(args.bias, c, kNoBias)};
  await_copy_groups(0);
  __syncthreads();

  RunningMoments<R> moments;
  own.template walk<4>([&](auto x, int channel) {
    own.load(x, input, channel, dtype);
    moments.add(x);
  });
  RowScale scales[R];
  own.template join<Moments>([&](int j) { return moments[j]; },
                             [&](int position, Moments total) {
                               if (problem.norm == Norm::rms) total = about_zero(total);
                               const RowScale scale =
                                   Math::scale(total, inverse_width, args.eps, problem.epilogue);
                               Math::save(args, own.first_row() + position, scale);
                               return scale;
                             },
                             scales);

  const auto store = own.storing(args.output);
  own.template walk<4>([&](auto x, int channel) {
    own.load(x, input, channel, dtype);
    Math::Epilogue::with_formula(problem.epilogue, [&](auto epilogue) {
      x.for_each([&](int k, int j) {
        const float2 both = parameters[channel + k * tiling.walkers];
        x.value[k][j] = epilogue.output(Math::normalize(x.value[k][j], scales[j]), both.x, both.y);
      });
    });
    store(x, channel);
  });
}

// Adds a tile to each channel's Σ grad · z and Σ grad. Now a few lanes share each channel.
template <class Math, int R>
__device__ __forceinline__ void add_parameter_gradients(const ChannelNormBackward& args,
                                                        const ChannelTiling& tiling,
                                                        const Tile& input, const Tile& incoming,
                                                        DType incoming_dtype, int positions) {
  const int lanes = tiling.channel_lanes;
  const int shift = log2_of(lanes);
  const int lane = threadIdx.x & (lanes - 1);
  const int in_warp = threadIdx.x % kWarp >> shift;
  const int step = lanes * R;
  const unsigned scales = shared_address(shared_memory()) + tiling.rooms.scales;
  auto* gradients = shared_at<Partial<Sums<2>>>(tiling.rooms.gradients);
#pragma unroll 1
  for (int c = threadIdx.x >> shift; c - in_warp < args.problem.channels;
       c += blockDim.x >> shift) {
    const bool is_real = c < args.problem.channels;
    Sums<2> sums = {};
    for_each_batch<R == 1 ? 4 : 2, R>(lane * R, step, is_real ? positions : 0, [&](auto x, int at) {
      auto grad = x;
      auto mean = x;
      auto rstd = x;
      x.load(input.address(at, c), step * tiling.input.item_step, args.problem.input.dtype);
      grad.load(incoming.address(at, c), step * incoming.item_step(), incoming_dtype);
      mean.load(scales + 4 * at, 4 * step, DType::float32);
      rstd.load(scales + 4 * (tiling.tile_positions + at), 4 * step, DType::float32);
      x.for_each([&](int k, int j) {
        Math::add_gradient(sums,
                           Math::normalize(x.value[k][j], {mean.value[k][j], rstd.value[k][j]}),
                           grad.value[k][j]);
      });
    });
    sums = fold_lanes(sums, lanes);
    if (is_real && lane == 0) gradients[c] = {merge(gradients[c].entry, sums)};
  }
}

// `partials` is [block][channel], or null if the parameters need no gradient.
template <class Math, int R>
__global__ void __maxnreg__(Math::Epilogue::kIsFused ? 80 : 64)
    channel_backward(const __grid_constant__ ChannelNormBackward args,
                     const __grid_constant__ ChannelTiling tiling, float inverse_width,
                     Partial<Sums<2>>* partials) {
  constexpr int kBatch = R == 1 ? 4 : 2;
  const ChannelNorm& problem = args.problem;
  constexpr bool kIsFused = Math::Epilogue::kIsFused;
  const bool is_centered = problem.norm == Norm::layer;
  await_previous_kernel();
  if (partials != nullptr) let_next_kernel_start();
  auto* weights = shared_at<float>(tiling.rooms.parameters);
  auto* biases = weights + problem.channels;
  auto* means = shared_at<float>(tiling.rooms.scales);
  auto* rstds = means + tiling.tile_positions;
  auto* gradients = shared_at<Partial<Sums<2>>>(tiling.rooms.gradients);

#pragma unroll 1
  for (unsigned index = blockIdx.x; index < tiling.all_tiles; index += gridDim.x) {
    // It starts on what the forward pass read last.
    const ChannelTile<R> own(problem, tiling, tiling.all_tiles - 1 - index);
    const Tile input = own.of(tiling.input, 0);
    const Tile incoming = own.of(tiling.incoming, tiling.rooms.incoming);
    input.start_loading(own.positions);
    incoming.start_loading(own.positions);
    close_copy_group();
#pragma unroll 1
    for (int at = threadIdx.x; at < own.positions; at += blockDim.x) {
      const float mean = is_centered ? args.mean[own.first_row() + at] : 0;
      rstds[at] = args.rstd[own.first_row() + at];
      means[at] = mean;
    }
    if (index == blockIdx.x) {
#pragma unroll 2
      for (int c = threadIdx.x; c < problem.channels; c += blockDim.x) {
        weights[c] = Gpu::read(problem.weight, c, kNoWeight);
        if constexpr (kIsFused) biases[c] = Gpu::read(args.bias, c, kNoBias);
        gradients[c] = {};
      }
    }
    await_copy_groups(0);
    __syncthreads();

    // The gradient of the affine step's result. The first walk keeps it, if it must work it out.
    const Tile affine = kIsFused ? own.of(tiling.gated, tiling.rooms.gated) : incoming;
    const DType affine_dtype = kIsFused ? DType::float32 : args.grad_output.dtype;
    if (kIsFused || args.grad_input.data != nullptr) {
      RowScale scales[R];
      unrolled<R>([&](int j) { scales[j] = {means[own.position + j], rstds[own.position + j]}; });
      // Calls use(position in the slot, z, grad · weight), and keeps what it returns in x.
      const auto visit = [&](auto& x, int channel, bool is_first, auto use) {
        auto grad = x;
        own.load(x, input, channel, problem.input.dtype);
        x.for_each(
            [&](int k, int j) { x.value[k][j] = Math::normalize(x.value[k][j], scales[j]); });
        if (kIsFused && is_first) {
          own.load(grad, incoming, channel, args.grad_output.dtype);
          Math::Epilogue::with_formula(problem.epilogue, [&](auto epilogue) {
            x.for_each([&](int k, int j) {
              const int c = channel + k * tiling.walkers;
              grad.value[k][j] =
                  epilogue.affine_gradient(grad.value[k][j], x.value[k][j], weights[c], biases[c]);
            });
          });
          grad.store(affine.at(own.position, channel), tiling.walkers * affine.depth_step(),
                     affine_dtype);
        } else {
          own.load(grad, affine, channel, affine_dtype);
        }
        x.for_each([&](int k, int j) {
          x.value[k][j] =
              use(j, x.value[k][j],
                  Affine::z_gradient(grad.value[k][j], weights[channel + k * tiling.walkers]));
        });
      };
      Sums<2> sums[R] = {};
      own.template walk<kBatch>([&](auto x, int channel) {
        visit(x, channel, true, [&](int j, float z, float g) {
          Math::add_gradient(sums[j], z, g);
          return z;
        });
      });
      own.template join<Sums<2>>(
          [&](int j) { return sums[j]; },
          [&](int position, const Sums<2>& total) {
            if (Math::Epilogue::is_limited(problem.epilogue, rstds[position])) return Sums<2>{};
            return Sums<2>{{total.value[0], is_centered ? total.value[1] : 0}};
          },
          sums);
      const auto store = own.storing(args.grad_input);
      if (!kIsFused || args.grad_input.data != nullptr) {
        own.template walk<kBatch>([&](auto x, int channel) {
          visit(x, channel, false, [&](int j, float z, float g) {
            return Math::input_gradient(z, g, sums[j], inverse_width, scales[j].rstd);
          });
          store(x, channel);
        });
      }
    }
    if (partials != nullptr)
      add_parameter_gradients<Math, R>(args, tiling, input, affine, affine_dtype, own.positions);
    __syncthreads();
  }

  if (partials == nullptr) return;
  for (int c = threadIdx.x; c < problem.channels; c += blockDim.x)
    partials[std::int64_t{blockIdx.x} * problem.channels + c] = gradients[c];
}

struct WriteGradients {
  Vector weight;
  Vector bias;

  __device__ void operator()(int /*job*/, std::int64_t channel, const Sums<2>& total) const {
    Gpu::write(weight, static_cast<int>(channel), total.value[0]);
    Gpu::write(bias, static_cast<int>(channel), total.value[1]);
  }
};

// Calls body(the math, positions in a slot as a constant, the launch's shape).
template <class Body>
void with_kernel(const ChannelNorm& problem, const plan::ChannelPlan& plan, Body&& body) {
  const Launch shape = {.grid = dim3(plan.blocks),
                        .block = dim3(plan.threads),
                        .shared_bytes = plan.shared_bytes,
                        .overlaps = plan.overlaps_launches};
  const auto with_run = [&](auto math) {
    if (plan.run == 1) return body(math, std::integral_constant<int, 1>{}, shape);
    body(math, std::integral_constant<int, 4>{}, shape);
  };
  if (is_fused(problem.epilogue)) return with_run(ChannelMath<Fused<Gpu>>{});
  with_run(ChannelMath<Affine>{});
}

}  // namespace

template <>
void run(const ChannelNormForward& args, const plan::ChannelPlan& plan, const Context& context,
         std::byte* /*workspace*/) {
  with_kernel(args.problem, plan, [&](auto math, auto run, const Launch& shape) {
    launch<channel_forward<decltype(math), decltype(run)::value>>(
        shape, context, args, plan.tiling,
        inverse_width_for(args.problem.epilogue, args.problem.channels));
  });
}

template <>
void run(const ChannelNormBackward& args, const plan::ChannelPlan& plan, const Context& context,
         std::byte* workspace) {
  auto* partials =
      plan.partials_bytes > 0 ? reinterpret_cast<Partial<Sums<2>>*>(workspace) : nullptr;
  with_kernel(args.problem, plan, [&](auto math, auto run, const Launch& shape) {
    launch<channel_backward<decltype(math), decltype(run)::value>>(
        shape, context, args, plan.tiling,
        inverse_width_for(args.problem.epilogue, args.problem.channels), partials);
  });
  launch_merge(partials, plan.merge, WriteGradients{args.grad_weight, args.grad_bias},
               plan.overlaps_launches, context);
}

}  // namespace foldnorm::cuda
