// From a row norm's problem and a card to the launches that solve it.
#pragma once

#include <array>
#include <span>

#include "common/plan/geometry.h"
#include "common/plan/segments.h"
#include "row_norm/formulas.h"

namespace foldnorm::plan {

struct RowForced;

// The threads that share a row: at most a warp, several warps of a block, or a cluster.
enum class Team : std::uint8_t { any, lanes, block, cluster };

// A compiled size of a kernel: what a thread can hold, and the block whose registers allow it.
struct Variant {
  int holds;
  int max_threads;
  int blocks = 1;        // of that size on an SM
  bool preloads = true;  // the parameters, before the fold
  Team team = Team::any;

  [[nodiscard]] constexpr bool serves(Team wanted) const {
    return team == Team::any || team == wanted;
  }
};

// Register kernels load a row straight into registers. `holds` counts packs. Loading parameters
// early shortens a small problem, and loading them late leaves registers for more rows of a large
// one.
inline constexpr std::array kRegisterForward = {Variant{1, 512}, Variant{2, 512}, Variant{4, 256},
                                                Variant{3, 512, 2, false},
                                                Variant{4, 512, 2, false}};
inline constexpr std::array kFullForward = {Variant{2, 512, 1, true, Team::lanes},
                                            Variant{3, 256, 3, true, Team::lanes},
                                            Variant{4, 256, 1, true, Team::lanes},
                                            Variant{3, 256, 1, true, Team::block},
                                            Variant{4, 256, 1, true, Team::block},
                                            Variant{4, 256, 1, true, Team::cluster},
                                            Variant{3, 512, 2, false},
                                            Variant{4, 512, 2, false},
                                            Variant{8, 512, 2, false}};
inline constexpr std::array kWideningForward = {Variant{4, 512, 2, false}};
inline constexpr int kInStepPacks = 8;  // the unaligned variant that needs suits_lean_map()
inline constexpr std::array kUnalignedForward = {
    Variant{3, 512, 2, false}, Variant{4, 512, 2, false}, Variant{kInStepPacks, 384, 2, false}};
// One block fills an SM. Shared memory holds the parameters, but for these bytes of each
// thread's bias, which are in registers.
inline constexpr Variant kCooperativeForward = {16, 512};
inline constexpr int kCooperativeBiasBytes = 64;
inline constexpr std::array kRegisterBackward = {Variant{2, 512}, Variant{4, 256}};
// The same two kernels with single elements for packs. A team is kFewLanes, or whole warps.
inline constexpr int kFewLanes = 8;
inline constexpr int kScalarColumns = 2;   // for each thread of a column block
inline constexpr int kScalarElements = 8;  // for each thread of a row; 16 are slower at most widths
inline constexpr std::array kScalarVariants = {Variant{kScalarElements, 1024, 1, true, Team::lanes},
                                               Variant{kScalarElements, 1024}};

constexpr int scalar_lanes(Variant variant) {
  return variant.team == Team::lanes ? kFewLanes : kWarp;
}

// Pipelined kernels keep their columns' parameters or gradients in registers while many rows pass
// through shared memory. `holds` counts elements, and one full block fills the register file.
inline constexpr std::array kPipelinedForward = {Variant{16, 512}, Variant{32, 384}};
inline constexpr std::array kPipelinedBackward = {Variant{16, 512}, Variant{24, 384}};
// For widths that are not whole packs. Runs of these lengths put the lanes of a warp an odd number
// of words apart, each in a bank of its own.
inline constexpr std::array kRaggedForward = {Variant{18, 512}, Variant{22, 512}, Variant{30, 384}};
inline constexpr std::array kRaggedBackward = {Variant{14, 512, 1, true, Team::lanes},
                                               Variant{18, 384}, Variant{22, 384}};

// A fused epilogue has few variants, since each lengthens the build. Its backward pass also holds
// the bias, and so gives a thread more registers.
inline constexpr std::array kFusedRegisterForward = {Variant{2, 512}, Variant{4, 512, 2, false}};
inline constexpr std::array kFusedRaggedForward = {Variant{22, 384}};
inline constexpr std::array kFusedRegisterBackward = {Variant{2, 512}};
inline constexpr std::array kFusedPipelinedBackward = {Variant{16, 384}};
inline constexpr std::array kFusedRaggedBackward = {Variant{22, 256}};

// The kernels that every epilogue has. Between them they take any problem.
struct Kernels {
  std::span<const Variant> registers;
  std::span<const Variant> pipelined;
  std::span<const Variant> ragged;
  bool has_aligned_staging = true;
};

constexpr Kernels forward_kernels(bool is_fused) {
  if (is_fused) return {kFusedRegisterForward, kPipelinedForward, kFusedRaggedForward, false};
  return {kRegisterForward, kPipelinedForward, kRaggedForward};
}

constexpr Kernels backward_kernels(bool is_fused) {
  if (is_fused) return {kFusedRegisterBackward, kFusedPipelinedBackward, kFusedRaggedBackward};
  return {kRegisterBackward, kPipelinedBackward, kRaggedBackward};
}

// The dtype that a register kernel would read the parameters as: float32, or else the input's.
template <class Args>
DType parameter_dtype(const Args& args) {
  const ConstVector& first = args.weight.data != nullptr ? args.weight : args.bias;
  return first.data != nullptr && first.dtype == DType::float32 ? DType::float32 : args.input.dtype;
}

template <class Args>
bool has_one_parameter_dtype(const Args& args) {
  const auto fits = [&](const ConstVector& each) {
    return each.data == nullptr || each.dtype == parameter_dtype(args);
  };
  return fits(args.weight) && fits(args.bias);
}

template <class Args>
bool has_aligned_parameters(const Args& args) {
  return starts_aligned(as_row(args.weight)) && starts_aligned(as_row(args.bias));
}

// Whether only the usual parameters need shifting, and both alike: each input row starts as far
// into a pack as its output does.
inline bool suits_lean_map(const RowNormForward& args) {
  const auto alike = [](const void* a, const void* b) {
    return (reinterpret_cast<std::uintptr_t>(a) - reinterpret_cast<std::uintptr_t>(b)) %
               kPackBytes ==
           0;
  };
  return has_usual_parameters(args) &&
         (args.bias.data == nullptr || alike(args.weight.data, args.bias.data)) &&
         alike(args.input.data, args.output.data) && args.input.group_rows == 0 &&
         (args.input.stride - args.output.stride) % pack_elements(args.input.dtype) == 0;
}

// The columns that the unaligned kernel moves in packs. They may start up to a pack into the row,
// and the loads around them must end inside it. Fewer than a warp's worth are left over.
constexpr std::int64_t unaligned_body(std::int64_t width, int pack) {
  return (width - (2 * pack - 1)) / pack * pack;
}

// A grid reduction waits until the whole card is free. Models have widths up to this one, and run
// beside other streams' kernels.
inline constexpr std::int64_t kMostWidthWithoutGridReduction = 65536;

// What the map of split rows reads and writes, after their fold has written the sum.
inline RowNormForward after_fold(RowNormForward args) {
  if (args.residual.data != nullptr) args.input = as_const(args.sum);
  args.residual = {};
  args.sum = {};
  return args;
}

inline constexpr int kPipelinedInputs = 3;

// An operand's place in shared memory.
struct Buffer {
  int offset = 0;
  int pitch = 0;  // from one stretch to the next; in aligned staging, between a thread's packs
  bool reads_past_rows = false;  // to the end of a pack, which is safe before the last row
};

// The pipelined skeleton's use of shared memory.
struct Staging {
  bool general = false;  // operands have any dtype and alignment
  // In general staging, the lanes that move one stretch together, and the rows in it. More than one
  // row is *flat*: a warp's short rows are adjacent.
  int movers = kWarp;
  int mover_bits = 0;
  int stretch_rows = 1;
  int stages = 1;
  int stage_bytes = 0;
  std::array<Buffer, kPipelinedInputs> inputs = {};  // within a stage, in the kernel's order
  Buffer output;
  int fold_offset = 0;
};

// Whether general staging stores these rows from registers. A thread's pack must be one aligned
// access: two would each write half of every sector.
FOLDNORM_INLINE bool writes_straight(const Rows& rows, int pack) {
  return pack > 1 && starts_aligned(rows) && pack * size_of(rows.dtype) <= kPackBytes;
}

// Floats from one row block's parameter gradients to the next's: whole packs.
constexpr std::int64_t partial_pitch(std::int64_t width) { return round_up(width, 4); }

enum class Skeleton : std::uint8_t { registers, full, widening, unaligned, cooperative, pipelined };

struct RowPass {
  Skeleton skeleton = Skeleton::registers;
  int variant = 0;  // an index into the kernel's list above
  int pack = 0;     // elements; 1 if they are taken singly
  Geometry geometry;
  Staging staging;
  bool preloads = true;
  bool reversed = false;
  bool overlaps = false;  // the kernel before it
  int shared_bytes = 0;
  // Cooperative: of the next row, which each thread sends to L2 before the grid reduction.
  int packs_ahead = 0;
};

// Blocks of the register backward kernel that sum parameter gradients down the columns.
struct ColumnBlocks {
  int count = 0;  // a multiple of the cluster size
  int lanes = 0;  // threads across the row, one pack each
  int across = 0;
  int down = 0;
  Divisor by_across;
};

struct RowNormPlan {
  // If its rows are split and need a fold, the pass runs twice: to fold, then to map.
  RowPass pass;
  // Takes the place of the second run if that reads the sum, which has a dtype of its own.
  std::optional<RowPass> map_of_sum;
  ColumnBlocks column_blocks;
  // The kernel that adds up the row blocks' gradients: threads across the row, four columns each,
  // by threads down the row blocks.
  int gradient_sets = 0;
  int sum_lanes = 0;
  int sum_depth = 0;
  bool overlaps_launches = false;

  // The workspace, in order: each warp's statistic of a split row or each piece's in a grid
  // reduction, each split row's total, and each row block's parameter gradients if there are
  // several.
  std::size_t partials_bytes = 0;
  std::size_t totals_bytes = 0;
  std::size_t gradients_bytes = 0;

  [[nodiscard]] bool needs_whole_card() const { return pass.geometry.reduces_in_grid; }
  [[nodiscard]] std::size_t workspace_bytes() const {
    return partials_bytes + totals_bytes + gradients_bytes;
  }
};

RowNormPlan make_plan(const RowNormForward& args, const Card& card, const RowForced& forced);
RowNormPlan make_plan(const RowNormBackward& args, const Card& card, const RowForced& forced);
std::string describe(const RowNormPlan& plan);

}  // namespace foldnorm::plan
