// A similarity of matching rows, which are streamed or tiled. An Op is like Tanimoto in
// tanimoto/formulas.h: it has Statistic, add(), results() and slopes().
#pragma once

#include "common/cuda/merge_rows.cuh"
#include "common/cuda/streamed_rows.cuh"
#include "tanimoto/cuda/tiled_pairs.cuh"

namespace foldnorm::cuda {

// `partials` takes each piece's sums if rows are split.
template <class Op, DType D, int K, bool kKeep>
__global__ void __launch_bounds__(plan::kMaxStreamedThreads)
    streamed_forward(const __grid_constant__ TanimotoForward args, int pieces, int piece_width,
                     int cluster, float4* partials) {
  using Statistic = typename Op::template Statistic<>;
  const StreamedPiece own(blockIdx.x, pieces, piece_width, args.width);
  await_previous_kernel();
  if (partials != nullptr) let_next_kernel_start();
  TeamFold fold(shared_memory(), cluster);
  Statistic sums = {};
  if (own.row < args.rows) {
    const char* x = address(args.x, own.row, own.first, kSizeOf<D>);
    const char* y = address(args.y, own.row, own.first, kSizeOf<D>);
    const auto add_pack = [&](int /*i*/, const Pack<D>& xs, const Pack<D>& ys) {
      Statistic of_pack = {};
      xs.for_each(0, [&](int j, float value) { Op::add(of_pack, value, ys[j]); });
      sums = merge(sums, of_pack);
    };
    const auto add_element = [&](int /*i*/, float x_value, float y_value) {
      Op::add(sums, x_value, y_value);
    };
    const bool in_step = misalignment(x) == misalignment(y);
    // Only the kernel for long rows has the registers to shift.
    if (K == plan::kStreamedPacks.back() && !in_step) [[unlikely]] {
      own.visit_shifting<D>(x, y, add_pack, add_element);
    } else {
      own.visit<D, K, kKeep>(x, y, in_step, [] {}, add_pack, add_element);
    }
  }
  sums = cluster > 1 ? fold(sums) : fold_to_first_thread(sums, shared_memory());
  if (threadIdx.x != 0 || own.row >= args.rows) return;
  if (partials != nullptr) {
    partials[own.row * pieces + own.piece] = to_slot(sums);
  } else if (own.piece == 0) {
    Op::results(args)(own.row, sums);
  }
}

template <class Op, DType D, int K>
__global__ void __launch_bounds__(plan::kMaxStreamedThreads)
    streamed_backward(const __grid_constant__ TanimotoBackward args, int pieces, int piece_width,
                      bool reversed) {
  const StreamedPiece own(reversed ? gridDim.x - 1 - blockIdx.x : blockIdx.x, pieces, piece_width,
                          args.width);
  await_previous_kernel();
  if (own.row >= args.rows) return;
  const char* x = address(args.x, own.row, own.first, kSizeOf<D>);
  const char* y = address(args.y, own.row, own.first, kSizeOf<D>);
  const auto start = [&](const Rows& rows) {
    return rows.data == nullptr ? nullptr : address(rows, own.row, own.first, kSizeOf<D>);
  };
  char* grad_x = start(args.grad_x);
  char* grad_y = start(args.grad_y);
  const auto follows_x = [&](const char* other) {
    return other == nullptr || misalignment(other) == misalignment(x);
  };

  decltype(Op::slopes(args, 0)) slopes;
  const auto by_x = [&](float x_value, float y_value) { return slopes.by_x(x_value, y_value); };
  const auto by_y = [&](float x_value, float y_value) { return slopes.by_y(x_value, y_value); };
  const auto store_pack = [](char* to, const Pack<D>& xs, const Pack<D>& ys, auto gradient) {
    float grad[kPackElements<D>];
    xs.for_each(0, [&](int j, float value) { grad[j] = gradient(value, ys[j]); });
    Pack<D>::round(grad).store(to);
  };
  own.visit<D, K, true>(
      x, y, follows_x(y) && follows_x(grad_x) && follows_x(grad_y),
      [&] { slopes = Op::slopes(args, own.row); },
      [&](int i, const Pack<D>& xs, const Pack<D>& ys) {
        if (grad_x != nullptr) store_pack(grad_x + i * kSizeOf<D>, xs, ys, by_x);
        if (grad_y != nullptr) store_pack(grad_y + i * kSizeOf<D>, xs, ys, by_y);
      },
      [&](int i, float x_value, float y_value) {
        if (grad_x != nullptr) store_element<D>(grad_x, i, by_x(x_value, y_value));
        if (grad_y != nullptr) store_element<D>(grad_y, i, by_y(x_value, y_value));
      });
}

// Of the Op's kernels, which are all compiled together.
template <class Op>
int architecture_on(int device) {
  static std::array<std::atomic<int>, kMaxDevices> known;
  if (known.at(device) == 0) {
    const auto kernel = streamed_backward<Op, DType::float32, plan::kStreamedPacks.front()>;
    known[device] = architecture_of(reinterpret_cast<const void*>(kernel), device);
  }
  return known[device];
}

// Calls body(dtype tag, packs in flight).
template <class Body>
void with_streamed_variant(DType dtype, const plan::TanimotoPlan& plan, Body&& body) {
  with_dtype(dtype, [&](auto tag) {
    with_index<plan::kStreamedPacks.size()>(plan.variant, [&](auto index) {
      body(tag, std::integral_constant<int, plan::kStreamedPacks[decltype(index)::value]>{});
    });
  });
}

template <class Op>
void run_pairs(const TanimotoForward& args, const plan::TanimotoPlan& plan, const Context& context,
               std::byte* workspace) {
  if (plan.tiles) return launch_tiled<Op>(args, plan, context);
  const Geometry& geometry = plan.geometry;
  Launch shape = streamed_launch(geometry, plan.overlaps_launches);
  shape.shared_bytes = geometry.fold_bytes();
  auto* partials = geometry.split() ? reinterpret_cast<float4*>(workspace) : nullptr;
  with_streamed_variant(args.x.dtype, plan, [&](auto tag, auto packs) {
    // A backward pass starts with what was read last, and a query is read again by every row.
    const bool is_read_again = args.sums != nullptr || args.x.stride == 0 || args.y.stride == 0;
    with_index<2>(is_read_again ? 1 : 0, [&](auto keep) {
      launch<streamed_forward<Op, decltype(tag)::value, decltype(packs)::value,
                              decltype(keep)::value != 0>>(
          shape, context, args, geometry.pieces, plan.piece_width, geometry.cluster, partials);
    });
  });
  if (geometry.split()) {
    launch_merge_rows<typename Op::template Statistic<>>(
        partials, args.rows, geometry.pieces, Op::results(args), plan.overlaps_launches, context);
  }
}

template <class Op>
void run_pairs(const TanimotoBackward& args, const plan::TanimotoPlan& plan, const Context& context,
               std::byte* /*workspace*/) {
  if (plan.tiles) return launch_tiled<Op>(args, plan, context);
  with_streamed_variant(args.x.dtype, plan, [&](auto tag, auto packs) {
    launch<streamed_backward<Op, decltype(tag)::value, decltype(packs)::value>>(
        streamed_launch(plan.geometry, plan.overlaps_launches), context, args, plan.geometry.pieces,
        plan.piece_width, plan.reversed);
  });
}

}  // namespace foldnorm::cuda
