// The prologues and epilogues of rows that have sides, with their derivatives. Both devices run
// these steps as they are, one operand at a time, on the columns that a thread holds.
//
// A Row has those columns of one row:
//   Values, Device                   an array of floats or of vectors, and its arithmetic
//   each(body)                       calls body(i) for each of the array's elements
//   read(operand, body)              calls body(i, the operand's value)
//   read_table(operand, past, body)  the same for a rotary table, with `past` beyond its end
//   write(operand, values)           skips an operand that is absent
//   round(dtype, values)
//   rotate(values, rotated)
//   add(sum, term)                   adds term(i) to one of the columns' sums over a set's rows
// A row that is too wide for a team is taken twice, and only the second time write() and add() act.
#pragma once

#include "foldnorm/conditioned_norm.h"
#include "row_norm/formulas.h"

namespace foldnorm {

template <class AnyVolume>
FOLDNORM_INLINE bool is_there(const AnyVolume& operand) {
  return operand.data != nullptr;
}

template <class AnyVolume>
FOLDNORM_INLINE bool varies_in_set(const AnyVolume& operand) {
  return (operand.strides[1] | operand.strides[2]) != 0;
}

FOLDNORM_INLINE bool modulates_each_row(const ConditionedNormBackward& args) {
  return varies_in_set(args.problem.scale) || varies_in_set(args.problem.shift) ||
         varies_in_set(args.grad_scale) || varies_in_set(args.grad_shift);
}

// A column's sums over a set, where g is the gradient that reaches what is the same for its rows.
enum SetSum : std::uint8_t { kSumOfGz, kSumOfG, kSumForGate };

inline constexpr int kMostStaged = 5;
using Staged = std::array<const ConstVolume*, kMostStaged>;  // null or absent, if there are fewer

// What all conditionings share. `z` holds what is normalized, or its normalized values.
struct ConditionedSteps {
  template <class Row, class Values = typename Row::Values>
  static FOLDNORM_INLINE void load(Row& row, const ConstVolume& operand, Values& values) {
    row.read(operand, [&](int i, const auto& value) FOLDNORM_LAMBDA { values[i] = value; });
  }

  template <class Math, class Row, class Values = typename Row::Values>
  static FOLDNORM_INLINE void normalize(Row& row, RowScale scale, Values& z) {
    row.each([&](int i) FOLDNORM_LAMBDA { z[i] = Math::normalize(z[i], scale); });
  }

  template <class Row, class Values = typename Row::Values>
  static FOLDNORM_INLINE void weigh(Row& row, const ConditionedNorm& problem, Values& values) {
    if (!is_there(problem.weight)) return;
    const float offset = problem.weight_offset;
    row.read(problem.weight,
             [&](int i, const auto& weight) FOLDNORM_LAMBDA { values[i] *= weight + offset; });
  }

  template <class Row, class Values = typename Row::Values>
  static FOLDNORM_INLINE void add_gz(Row& row, const Values& g, const Values& z) {
    row.add(kSumOfGz, [&](int i, const auto& sum)
                          FOLDNORM_LAMBDA { return Affine::add_weight_gradient(g[i], z[i], sum); });
  }
};

// Each conditioning has these, where `g` ends the first backward step as the gradient of z, and
// starts the second as that of what was normalized:
//   prologue(row, args, z)    epilogue(row, args, z)
//   through_epilogue(row, args, scale, z, g)    through_prologue(row, args, g)
// staged(args) gives the operands that a GPU should start to load before those steps need them.
template <bool kAdds>
struct Modulation : ConditionedSteps {
  using Math = RowNorm<Norm::layer>;  // RMSNorm takes the same steps with a mean of 0
  static constexpr Conditioning kConditioning = Conditioning::modulation;
  static constexpr int kSetSums = kAdds ? 3 : 2;

  template <class Row, class Values = typename Row::Values>
  static FOLDNORM_INLINE void prologue(Row& row, const ConditionedNormForward& args, Values& z) {
    load(row, args.problem.input, z);
    if constexpr (kAdds) {
      through_gate(row, args.problem, z);
      row.read(args.residual, [&](int i, const auto& residual)
                                  FOLDNORM_LAMBDA { z[i] = AddResidual::total(z[i], residual); });
      row.round(args.sum.dtype, z);
      row.write(args.sum, z);
    }
  }

  template <class Row, class Values = typename Row::Values>
  static FOLDNORM_INLINE void epilogue(Row& row, const ConditionedNormForward& args, Values& z) {
    affine(row, args.problem, z);
    modulate(row, args.problem, z);
    activate(row, args.problem, z,
             [&](int i, const auto& found) FOLDNORM_LAMBDA { z[i] = found.value; });
  }

  static FOLDNORM_INLINE Staged staged(const ConditionedNormForward& args) {
    const ConditionedNorm& own = args.problem;
    return {&own.weight, &own.bias, &own.scale, &own.shift, kAdds ? &own.gate : nullptr};
  }

  static FOLDNORM_INLINE Staged staged(const ConditionedNormBackward& args) {
    return {&args.problem.input, &args.grad_output, kAdds ? &args.grad_sum : nullptr,
            kAdds ? &args.branch : nullptr};
  }

  template <class Row, class Values = typename Row::Values>
  static FOLDNORM_INLINE void through_epilogue(Row& row, const ConditionedNormBackward& args,
                                               RowScale scale, Values& z, Values& g) {
    const ConditionedNorm& problem = args.problem;
    load(row, problem.input, z);
    load(row, args.grad_output, g);
    normalize<Math>(row, scale, z);
    const auto with_affine = [&](auto body) FOLDNORM_LAMBDA {
      Values values;
      row.each([&](int i) FOLDNORM_LAMBDA { values[i] = z[i]; });
      affine(row, problem, values);
      body(values);
    };
    if (problem.activation != Gate::none) {
      with_affine([&](Values& values) FOLDNORM_LAMBDA {
        modulate(row, problem, values);
        activate(row, problem, values,
                 [&](int i, const auto& found) FOLDNORM_LAMBDA { g[i] *= found.by_x; });
      });
    }
    const bool is_for_each_row = modulates_each_row(args);
    if (is_for_each_row) {
      row.write(args.grad_shift, g);
      with_affine([&](Values& values) FOLDNORM_LAMBDA {
        row.each([&](int i) FOLDNORM_LAMBDA { values[i] *= g[i]; });
        row.write(args.grad_scale, values);
      });
      apply_scale(row, problem, g);
    }
    add_gz(row, g, z);
    row.add(kSumOfG, [&](int i, const auto& sum) FOLDNORM_LAMBDA { return sum + g[i]; });
    if (!is_for_each_row) apply_scale(row, problem, g);
    weigh(row, problem, g);
  }

  template <class Row, class Values = typename Row::Values>
  static FOLDNORM_INLINE void through_prologue(Row& row, const ConditionedNormBackward& args,
                                               Values& g) {
    if constexpr (kAdds) {
      if (is_there(args.grad_sum)) {
        row.read(args.grad_sum, [&](int i, const auto& more) FOLDNORM_LAMBDA {
          g[i] = AddResidual::total_gradient(g[i], more);
        });
      }
      row.write(args.grad_residual, g);
      if (is_there(args.grad_gate)) {
        Values by_gate;
        row.read(args.branch, [&](int i, const auto& x) FOLDNORM_LAMBDA { by_gate[i] = g[i] * x; });
        if (varies_in_set(args.grad_gate)) row.write(args.grad_gate, by_gate);
        row.add(kSumForGate,
                [&](int i, const auto& sum) FOLDNORM_LAMBDA { return sum + by_gate[i]; });
      }
      through_gate(row, args.problem, g);
    }
    row.write(args.grad_input, g);
  }

 private:
  template <class Row, class Values>
  static FOLDNORM_INLINE void through_gate(Row& row, const ConditionedNorm& problem,
                                           Values& values) {
    if (!is_there(problem.gate)) return;
    row.read(problem.gate, [&](int i, const auto& gate) FOLDNORM_LAMBDA { values[i] *= gate; });
  }

  template <class Row, class Values>
  static FOLDNORM_INLINE void add_side(Row& row, const ConstVolume& side, Values& values) {
    if (is_there(side))
      row.read(side, [&](int i, const auto& own) FOLDNORM_LAMBDA { values[i] += own; });
  }

  template <class Row, class Values>
  static FOLDNORM_INLINE void affine(Row& row, const ConditionedNorm& problem, Values& values) {
    weigh(row, problem, values);
    add_side(row, problem.bias, values);
  }

  template <class Row, class Values>
  static FOLDNORM_INLINE void apply_scale(Row& row, const ConditionedNorm& problem,
                                          Values& values) {
    if (!is_there(problem.scale)) return;
    row.read(problem.scale, [&](int i, const auto& scale) FOLDNORM_LAMBDA {
      values[i] = multiply_add(values[i], scale, values[i]);
    });
  }

  template <class Row, class Values>
  static FOLDNORM_INLINE void modulate(Row& row, const ConditionedNorm& problem, Values& values) {
    apply_scale(row, problem, values);
    add_side(row, problem.shift, values);
  }

  // Calls take(i, the activation's Gated), unless there is none.
  template <class Row, class Values, class Take>
  static FOLDNORM_INLINE void activate(Row& row, const ConditionedNorm& problem,
                                       const Values& values, Take take) {
    with_gate(PlainGates{}, problem.activation, [&](auto gate) FOLDNORM_LAMBDA {
      constexpr Gate kGate = decltype(gate)::value;
      if constexpr (kGate != Gate::none) {
        row.each([&](int i) FOLDNORM_LAMBDA {
          using V = std::remove_cvref_t<decltype(values[i])>;
          take(i, gated<typename Row::Device, kGate, V>(values[i], 1));
        });
      }
    });
  }
};

template <bool kIsBefore>
struct Gating : ConditionedSteps {
  using Math = RowNorm<Norm::rms>;
  static constexpr Conditioning kConditioning =
      kIsBefore ? Conditioning::gate_before : Conditioning::gate_after;
  static constexpr int kSetSums = 1;

  static FOLDNORM_INLINE Staged staged(const ConditionedNormForward& /*args*/) { return {}; }

  static FOLDNORM_INLINE Staged staged(const ConditionedNormBackward& args) {
    return {&args.problem.input, &args.grad_output, &args.problem.gate};
  }

  template <class Row, class Values = typename Row::Values>
  static FOLDNORM_INLINE void prologue(Row& row, const ConditionedNormForward& args, Values& z) {
    load(row, args.problem.input, z);
    if constexpr (kIsBefore) apply_opening(row, args.problem, z);
  }

  template <class Row, class Values = typename Row::Values>
  static FOLDNORM_INLINE void epilogue(Row& row, const ConditionedNormForward& args, Values& z) {
    weigh(row, args.problem, z);
    if constexpr (!kIsBefore) apply_opening(row, args.problem, z);
  }

  template <class Row, class Values = typename Row::Values>
  static FOLDNORM_INLINE void through_epilogue(Row& row, const ConditionedNormBackward& args,
                                               RowScale scale, Values& z, Values& g) {
    const ConditionedNorm& problem = args.problem;
    load(row, problem.input, z);
    load(row, args.grad_output, g);
    if constexpr (kIsBefore) apply_opening(row, problem, z);
    normalize<Math>(row, scale, z);
    if constexpr (!kIsBefore) {
      Values gated;
      row.each([&](int i) FOLDNORM_LAMBDA { gated[i] = z[i]; });
      weigh(row, problem, gated);
      through_gate(row, args, gated, g);
    }
    add_gz(row, g, z);
    weigh(row, problem, g);
  }

  template <class Row, class Values = typename Row::Values>
  static FOLDNORM_INLINE void through_prologue(Row& row, const ConditionedNormBackward& args,
                                               Values& g) {
    if constexpr (kIsBefore) {
      Values gated;
      load(row, args.problem.input, gated);
      through_gate(row, args, gated, g);
    }
    row.write(args.grad_input, g);
  }

 private:
  // Calls take(i, the gate's opening, its derivative).
  template <class Row, class Take>
  static FOLDNORM_INLINE void open(Row& row, const ConditionedNorm& problem, Take take) {
    using Device = typename Row::Device;
    if (problem.opens_by_sigmoid) {
      row.read(problem.gate, [&]<class V>(int i, const V& gate) FOLDNORM_LAMBDA {
        const V opening = Device::sigmoid(gate);
        take(i, opening, multiply_add<V>(-opening, opening, opening));
      });
    } else {
      row.read(problem.gate, [&]<class V>(int i, const V& gate) FOLDNORM_LAMBDA {
        const Gated<V> opening = gated<Device, Gate::silu, V>(gate, 1);
        take(i, opening.value, opening.by_x);
      });
    }
  }

  template <class Row, class Values>
  static FOLDNORM_INLINE void apply_opening(Row& row, const ConditionedNorm& problem,
                                            Values& values) {
    open(row, problem, [&](int i, const auto& opening, const auto& /*slope*/) FOLDNORM_LAMBDA {
      values[i] *= opening;
    });
  }

  // Takes `g` from the product's gradient to that of `gated`, whose place the gate's then takes.
  template <class Row, class Values>
  static FOLDNORM_INLINE void through_gate(Row& row, const ConditionedNormBackward& args,
                                           Values& gated, Values& g) {
    open(row, args.problem, [&](int i, const auto& opening, const auto& slope) FOLDNORM_LAMBDA {
      gated[i] *= g[i] * slope;
      g[i] *= opening;
    });
    row.write(args.grad_gate, gated);
  }
};

struct Rotation : ConditionedSteps {
  using Math = RowNorm<Norm::rms>;
  static constexpr Conditioning kConditioning = Conditioning::rotation;
  static constexpr int kSetSums = 1;

  // Forward, a GPU's thread keeps its columns' factors for several rows.
  static FOLDNORM_INLINE Staged staged(const ConditionedNormForward& /*args*/) { return {}; }

  static FOLDNORM_INLINE Staged staged(const ConditionedNormBackward& args) {
    return {&args.problem.input, &args.grad_output, &args.problem.cos, &args.problem.sin};
  }

  template <class Row, class Values = typename Row::Values>
  static FOLDNORM_INLINE void prologue(Row& row, const ConditionedNormForward& args, Values& z) {
    load(row, args.problem.input, z);
  }

  template <class Row, class Values = typename Row::Values>
  static FOLDNORM_INLINE void epilogue(Row& row, const ConditionedNormForward& args, Values& z) {
    Values turned;
    terms(row, args.problem, z, turned, [&](int i, const auto& cos) FOLDNORM_LAMBDA {
      z[i] = multiply_add(z[i], cos, turned[i]);
    });
  }

  // The epilogue makes z[i] · own[i] + z[i's partner] · partners[i].
  template <class Row, class Values>
  static FOLDNORM_INLINE void factors(Row& row, const ConditionedNorm& problem, Values& own,
                                      Values& partners) {
    row.each([&](int i) FOLDNORM_LAMBDA { own[i] = 1; });
    terms(row, problem, own, partners,
          [&](int i, const auto& cos) FOLDNORM_LAMBDA { own[i] *= cos; });
  }

  template <class Row, class Values = typename Row::Values>
  static FOLDNORM_INLINE void through_epilogue(Row& row, const ConditionedNormBackward& args,
                                               RowScale scale, Values& z, Values& g) {
    load(row, args.problem.input, z);
    load(row, args.grad_output, g);
    normalize<Math>(row, scale, z);
    Values by_sin;
    Values turned;  // the transpose of a rotation is its negative
    row.read_table(args.problem.sin, 0,
                   [&](int i, const auto& sin) FOLDNORM_LAMBDA { by_sin[i] = -g[i] * sin; });
    row.rotate(by_sin, turned);
    row.read_table(args.problem.cos, 1, [&](int i, const auto& cos) FOLDNORM_LAMBDA {
      g[i] = multiply_add(g[i], cos, turned[i]);
    });
    add_gz(row, g, z);
    weigh(row, args.problem, g);
  }

  template <class Row, class Values = typename Row::Values>
  static FOLDNORM_INLINE void through_prologue(Row& row, const ConditionedNormBackward& args,
                                               Values& g) {
    row.write(args.grad_input, g);
  }

 private:
  // Weighs z, leaves the sine's term in `turned`, and calls take(i, the cosine).
  template <class Row, class Values, class Take>
  static FOLDNORM_INLINE void terms(Row& row, const ConditionedNorm& problem, Values& z,
                                    Values& turned, Take take) {
    weigh(row, problem, z);
    row.rotate(z, turned);
    row.read_table(problem.sin, 0,
                   [&](int i, const auto& sin) FOLDNORM_LAMBDA { turned[i] *= sin; });
    row.read_table(problem.cos, 1, take);
  }
};

FOLDNORM_INLINE bool adds_residual(const ConditionedNormForward& args) {
  return is_there(args.residual);
}

FOLDNORM_INLINE bool adds_residual(const ConditionedNormBackward& args) {
  return is_there(args.grad_sum) || is_there(args.grad_residual) || is_there(args.problem.gate);
}

// Calls visit(its index, the operand).
template <class Steps, class Args, class Visit>
FOLDNORM_INLINE void for_each_staged(const Args& args, Visit visit) {
  const Staged staged = Steps::staged(args);
  [&]<int... kIndex>(std::integer_sequence<int, kIndex...>) FOLDNORM_LAMBDA {
    (..., (staged[kIndex] != nullptr ? visit(kIndex, *staged[kIndex]) : void()));
  }(std::make_integer_sequence<int, kMostStaged>{});
}

template <class Args, class Body>
void with_steps(const Args& args, Body&& body) {
  const Conditioning conditioning = args.problem.conditioning;
  if (conditioning == Conditioning::rotation) return body(Rotation{});
  if (conditioning == Conditioning::gate_before) return body(Gating<true>{});
  if (conditioning == Conditioning::gate_after) return body(Gating<false>{});
  if (adds_residual(args)) return body(Modulation<true>{});
  body(Modulation<false>{});
}

template <class Math>
FOLDNORM_INLINE RowScale conditioned_scale(const ConditionedNormForward& args,
                                           typename Math::Statistic total, float inverse_width) {
  if constexpr (Math::kCentered) {
    if (args.problem.norm == Norm::rms) total = about_zero(total);
  }
  return Math::scale(total, inverse_width, args.eps);
}

// Takes `g` from the gradient of z to that of what was normalized.
template <class Math, class Row, class Values = typename Row::Values>
FOLDNORM_INLINE void through_norm(Row& row, Norm norm, typename Math::template GradientSums<> total,
                                  float inverse_width, float rstd, const Values& z, Values& g) {
  if constexpr (Math::kCentered) {
    if (norm == Norm::rms) total.value[1] = 0;
  }
  row.each([&](int i) FOLDNORM_LAMBDA {
    g[i] = Math::input_gradient(z[i], g[i], total, inverse_width, rstd);
  });
}

}  // namespace foldnorm
