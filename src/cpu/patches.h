// Takes one sample of an image as a matrix, in patches of floats that stay in L1.
#pragma once

#include "cpu/runs.h"

namespace foldnorm::cpu::FOLDNORM_ISA {

using plan::kCpuLayer;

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

  // Whether vectors of floats can be taken where they lie.
  [[nodiscard]] FOLDNORM_INLINE bool has_vectors(Range columns) const {
    return dtype == DType::float32 && column_stride == 1 && columns.size() % kLanes == 0;
  }
};

struct Patch {
  Range rows;
  Range columns;

  [[nodiscard]] FOLDNORM_INLINE std::int64_t padded_width() const {
    return round_up(columns.size(), kLanes);
  }
};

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

// A patch as rows of whole vectors.
template <class Float>
struct FloatRows {
  Float* data;
  std::int64_t pitch;

  [[nodiscard]] FOLDNORM_INLINE Float* at(std::int64_t row, std::int64_t column) const {
    return data + row * pitch + column;
  }
};

// What fills a row's last vector. A gradient of 0 adds nothing, if its input is like a real one.
enum class Padding : std::uint8_t { zeros, repeat };

class PatchBuffer {
 public:
  FloatRows<const float> read(const Sheet<ConstVolume>& sheet, const Patch& patch,
                              Padding padding) {
    if (sheet.has_vectors(patch.columns)) return in_place<const float>(sheet, patch);
    const std::int64_t pitch = patch.padded_width();
    float* to = floats_;
    for (std::int64_t row = patch.rows.begin; row < patch.rows.end; ++row, to += pitch) {
      const Run run = sheet.run(row, patch.columns);
      if (run.count < pitch) {
        const float filler =
            padding == Padding::zeros ? 0 : load<float>(sheet.data, sheet.dtype, run.first);
        store(to, DType::float32, pitch - kLanes, Floats(filler));
      }
      read_run(sheet.data, sheet.dtype, run, to);
    }
    return {floats_, pitch};
  }

  // Where results go before write(). They may take the place of what was read.
  FOLDNORM_INLINE FloatRows<float> room_for(const Sheet<Volume>& sheet, const Patch& patch) {
    if (sheet.has_vectors(patch.columns)) return in_place<float>(sheet, patch);
    return {floats_, patch.padded_width()};
  }

  void write(const Sheet<Volume>& sheet, const Patch& patch) const {
    if (sheet.has_vectors(patch.columns)) return;
    const float* from = floats_;
    for (std::int64_t row = patch.rows.begin; row < patch.rows.end;
         ++row, from += patch.padded_width()) {
      write_run(sheet.data, sheet.dtype, sheet.run(row, patch.columns), from);
    }
  }

 private:
  template <class Float, class AnySheet>
  static FOLDNORM_INLINE FloatRows<Float> in_place(const AnySheet& sheet, const Patch& patch) {
    return {static_cast<Float*>(sheet.data) + sheet.run(patch.rows.begin, patch.columns).first,
            sheet.row_stride};
  }

  alignas(Floats) float floats_[kPatchFloats];
};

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
      add(buffer.read(sheet, patch, Padding::repeat), patch.rows.size(), patch.padded_width());
    });
  }

  FOLDNORM_INLINE Moments operator[](std::int64_t column) const {
    return {count_, means_[column], squared_deviations_[column]};
  }

 private:
  // Counting from the first row keeps a constant column exact, and the second pass corrects the
  // first one's mean.
  FOLDNORM_INLINE void add(FloatRows<const float> x, std::int64_t rows, std::int64_t width) {
    const auto added = static_cast<float>(rows);
    const float inverse = 1 / added;
    const float share = added / (count_ + added);
    for (std::int64_t i = 0; i < width; i += kLanes) {
      const Floats pivot = vector_at(x.at(0, i));
      Floats excess = 0;
      for (std::int64_t row = 1; row < rows; ++row) excess += vector_at(x.at(row, i)) - pivot;
      const Floats guess = pivot + excess * inverse;
      Floats sum = 0;
      Floats squares = 0;
      for (std::int64_t row = 0; row < rows; ++row) {
        const Floats deviation = vector_at(x.at(row, i)) - guess;
        sum += deviation;
        squares += deviation * deviation;
      }
      Floats mean = guess + sum * inverse;
      squares = stdx::max(squares - sum * inverse * sum, squares * 0);
      if (count_ > 0) {
        const Floats gap = mean - vector_at(means_ + i);
        mean = vector_at(means_ + i) + gap * share;
        squares += vector_at(squared_deviations_ + i) + count_ * share * gap * gap;
      }
      put_vector(means_ + i, mean);
      put_vector(squared_deviations_ + i, squares);
    }
    count_ += added;
  }

  float count_ = 0;
  float means_[kCpuLayer];
  float squared_deviations_[kCpuLayer];
};

}  // namespace foldnorm::cpu::FOLDNORM_ISA
