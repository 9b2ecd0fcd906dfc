// Takes one sample of an image as a matrix, in patches that stay in L1.
#pragma once

#include "common/cpu/runs.h"

namespace foldnorm::cpu::FOLDNORM_ISA {

using plan::kCpuLayer;

// A pass has up to five such buffers on the stack, of which a thread may have only 128 KiB.
inline constexpr std::int64_t kPatchFloats = 4096;

// Its rows are the channels or the positions, and its columns the others.
template <class AnyVolume>
struct Sheet {
  decltype(AnyVolume::data) data;
  DType dtype;
  std::int64_t first;
  std::int64_t row_stride;
  std::int64_t column_stride;

  FOLDNORM_INLINE Sheet(const AnyVolume& volume, std::int64_t sample, bool rows_are_channels)
      : data(volume.data),
        dtype(volume.dtype),
        first(sample * volume.strides[0]),
        row_stride(volume.strides[rows_are_channels ? 1 : 2]),
        column_stride(volume.strides[rows_are_channels ? 2 : 1]) {}

  [[nodiscard]] FOLDNORM_INLINE Run run(std::int64_t row, Range columns) const {
    return {first + row * row_stride + columns.begin * column_stride, column_stride,
            columns.size()};
  }

  // Whether vectors can be taken where they lie.
  [[nodiscard]] FOLDNORM_INLINE bool has_vectors(Range columns) const {
    return column_stride == 1 && columns.size() >= kLanes;
  }
};

struct Patch {
  Range rows;
  Range columns;

  [[nodiscard]] FOLDNORM_INLINE std::int64_t padded_width() const {
    return columns.size() < kLanes ? kLanes : columns.size();
  }
};

// Calls body(column, fresh) for vectors that cover a width of one or more. The last may overlap the
// one before, and fresh(vector) then zeroes the lanes that were already seen.
template <class Body>
FOLDNORM_INLINE void for_each_vector(std::int64_t width, Body body) {
  std::int64_t i = 0;
  for (; i + kLanes <= width; i += kLanes)
    body(i, [](const Floats& all) FOLDNORM_LAMBDA { return all; });
  if (i == width) return;
  const Floats lanes([](auto lane) { return static_cast<float>(lane); });
  const auto is_fresh = lanes >= static_cast<float>(i + kLanes - width);
  body(width - kLanes,
       [&](const Floats& all) FOLDNORM_LAMBDA { return choose(is_fresh, all, Floats(0)); });
}

template <class Body>
FOLDNORM_INLINE void for_each_part(Range whole, std::int64_t length, Body body) {
  for (std::int64_t begin = whole.begin; begin < whole.end; begin += length)
    body(Range{begin, whole.end - begin < length ? whole.end : begin + length});
}

template <class Body>
FOLDNORM_INLINE void for_each_patch(const Patch& whole, Body body) {
  const std::int64_t width = whole.padded_width();
  for_each_part(whole.rows, width < kPatchFloats ? kPatchFloats / width : 1,
                [&](Range rows) FOLDNORM_LAMBDA {
                  for_each_part(whole.columns, kPatchFloats,
                                [&](Range columns) FOLDNORM_LAMBDA { body(Patch{rows, columns}); });
                });
}

// A patch whose columns are adjacent. DTypes is as for a Row.
template <class Byte>
struct PatchRows {
  Byte* data;
  DType dtype;
  std::int64_t pitch;

  template <class DTypes = OwnDType>
  [[nodiscard]] FOLDNORM_INLINE Floats get(std::int64_t row, std::int64_t column) const {
    return load<Floats>(data, DTypes::of(dtype), row * pitch + column);
  }

  template <class DTypes = OwnDType>
  FOLDNORM_INLINE void set(std::int64_t row, std::int64_t column, const Floats& value) const {
    store(data, DTypes::of(dtype), row * pitch + column, value);
  }
};

using ConstPatchRows = PatchRows<const char>;

// What fills a row that is shorter than a vector. A gradient of 0 adds nothing, if its input is
// like a real one.
enum class Padding : std::uint8_t { zeros, repeat };

// Stands in for the patches that have no vectors.
class PatchBuffer {
 public:
  ConstPatchRows read(const Sheet<ConstVolume>& sheet, const Patch& patch, Padding padding) {
    if (sheet.has_vectors(patch.columns)) return in_place<const char>(sheet, patch);
    const std::int64_t pitch = patch.padded_width();
    float* to = floats_;
    for (std::int64_t row = patch.rows.begin; row < patch.rows.end; ++row, to += pitch) {
      const Run run = sheet.run(row, patch.columns);
      const float filler =
          padding == Padding::zeros ? 0 : load<float>(sheet.data, sheet.dtype, run.first);
      store(to, DType::float32, 0, Floats(filler));
      read_run(sheet.data, sheet.dtype, run, to);
    }
    return {reinterpret_cast<const char*>(floats_), DType::float32, pitch};
  }

  // Where results go before write().
  FOLDNORM_INLINE PatchRows<char> room_for(const Sheet<Volume>& sheet, const Patch& patch) {
    if (sheet.has_vectors(patch.columns)) return in_place<char>(sheet, patch);
    return own_room(patch);
  }

  void write(const Sheet<Volume>& sheet, const Patch& patch) const {
    if (!sheet.has_vectors(patch.columns)) write_own(sheet, patch);
  }

  // The same two for results that stay here, as floats.
  FOLDNORM_INLINE PatchRows<char> own_room(const Patch& patch) {
    return {reinterpret_cast<char*>(floats_), DType::float32, patch.padded_width()};
  }

  void write_own(const Sheet<Volume>& sheet, const Patch& patch) const {
    const float* from = floats_;
    for (std::int64_t row = patch.rows.begin; row < patch.rows.end;
         ++row, from += patch.padded_width())
      write_run(sheet.data, sheet.dtype, sheet.run(row, patch.columns), from);
  }

 private:
  template <class Byte, class AnySheet>
  static FOLDNORM_INLINE PatchRows<Byte> in_place(const AnySheet& sheet, const Patch& patch) {
    const std::int64_t first = sheet.run(patch.rows.begin, patch.columns).first;
    return {static_cast<Byte*>(sheet.data) + first * size_of(sheet.dtype), sheet.dtype,
            sheet.row_stride};
  }

  alignas(Floats) float floats_[kPatchFloats];
};

// Calls body(SameDType) if the patches share one and kIsWorthIt, and else body(OwnDType).
template <bool kIsWorthIt = true, class Body, class... Others>
FOLDNORM_INLINE void with_patch_dtypes(Body body, const ConstPatchRows& first,
                                       const Others&... others) {
  if constexpr (kIsWorthIt) {
    with_dtypes(body, ConstRows{first.data, first.dtype}, others...);
  } else {
    body(OwnDType{});
  }
}

FOLDNORM_INLINE Floats vector_at(const float* from) { return floats_at<Floats>(from, 0); }
FOLDNORM_INLINE void put_vector(float* to, const Floats& value) {
  store(to, DType::float32, 0, value);
}

// The moments of each of up to kCpuLayer columns.
class ColumnMoments {
 public:
  ColumnMoments(const Sheet<ConstVolume>& sheet, const Patch& whole) {
    PatchBuffer buffer;
    for_each_patch(whole, [&](const Patch& patch) {
      const ConstPatchRows x = buffer.read(sheet, patch, Padding::repeat);
      with_dtype(x.dtype, [&](auto tag) {
        add<SameDType<decltype(tag)::value>>(x, patch.rows.size(), patch.padded_width());
      });
    });
  }

  FOLDNORM_INLINE Moments operator[](std::int64_t column) const {
    return {count_, means_[current_][column], squared_deviations_[current_][column]};
  }

 private:
  // As moments_of_columns() does, with the mean so far as the guess.
  template <class DTypes>
  void add(const ConstPatchRows x, std::int64_t rows, std::int64_t width) {
    const auto added = static_cast<float>(rows);
    const float inverse = 1 / added;
    const float share = added / (count_ + added);
    const int from = current_;
    current_ ^= 1;
    for_each_vector(width, [&](std::int64_t i, auto /*fresh*/) FOLDNORM_LAMBDA {
      Floats mean = count_ > 0 ? vector_at(means_[from] + i) : x.get<DTypes>(0, i);
      Floats squares;
      for (bool is_corrected = false;; is_corrected = true) {
        Sums<2, Floats> chains[2] = {};
        const auto add_row = [&](Sums<2, Floats>& chain, std::int64_t row) FOLDNORM_LAMBDA {
          const Floats deviation = x.get<DTypes>(row, i) - mean;
          chain = merge(chain, {{deviation, deviation * deviation}});
        };
        for (std::int64_t row = 1; row < rows; row += 2) {
          add_row(chains[0], row - 1);
          add_row(chains[1], row);
        }
        if (rows % 2 != 0) add_row(chains[0], rows - 1);
        const Sums<2, Floats> about = merge(chains[0], chains[1]);
        const Floats cancelled = about.value[0] * inverse * about.value[0];
        mean += about.value[0] * inverse;
        squares = about.value[1] - cancelled;
        if (is_corrected || stdx::all_of(cancelled <= squares)) break;
      }
      if (count_ > 0) {
        const Floats gap = mean - vector_at(means_[from] + i);
        mean = vector_at(means_[from] + i) + gap * share;
        squares += vector_at(squared_deviations_[from] + i) + count_ * share * gap * gap;
      }
      put_vector(means_[current_] + i, mean);
      put_vector(squared_deviations_[current_] + i, squares);
    });
    count_ += added;
  }

  // Two sets in turn, since a vector that overlaps another must not see what that wrote.
  int current_ = 0;
  float count_ = 0;
  float means_[2][kCpuLayer];
  float squared_deviations_[2][kCpuLayer];
};

}  // namespace foldnorm::cpu::FOLDNORM_ISA
