"""Fused cosine similarity, as an operator of your own: `foldnorm compare examples/cosine.py`."""

import torch
from torch.utils.cpp_extension import load_inline

import foldnorm

FORMULA = """
#include <foldnorm/similarity.cuh>

struct Cosine {
  using Totals = foldnorm::Sums<3>;
  static FOLDNORM_INLINE Totals terms(float x, float y) { return {x * y, x * x, y * y}; }
  static FOLDNORM_INLINE float scale(Totals sums, float eps) {
    return 1 / (fmaxf(sqrtf(sums[1]), eps) * fmaxf(sqrtf(sums[2]), eps));
  }
  static FOLDNORM_INLINE float result(Totals sums, float eps) { return sums[0] * scale(sums, eps); }
  static FOLDNORM_INLINE Totals by_sums(Totals sums, float eps) {
    const float half = -result(sums, eps) / 2, least = eps * eps;
    return {scale(sums, eps), sums[1] > least ? half / sums[1] : 0,
            sums[2] > least ? half / sums[2] : 0};
  }
  static FOLDNORM_INLINE float by_x(Totals d, float x, float y) { return d[0] * y + 2 * d[1] * x; }
  static FOLDNORM_INLINE float by_y(Totals d, float x, float y) { return d[0] * x + 2 * d[2] * y; }
};

extern const foldnorm::Similarity kCosine = foldnorm::similarity_of<Cosine>();
"""
OPERATOR = """
#include <foldnorm/torch_similarity.h>

extern const foldnorm::Similarity kCosine;
TORCH_LIBRARY(examples, m) { foldnorm::TorchSimilarity<kCosine>::define(m, "examples::cosine"); }
"""
load_inline("cosine", OPERATOR, FORMULA, **foldnorm.extension.options())
cosine = torch.ops.examples.cosine


class Model(torch.nn.Module):
    def forward(self, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.cosine_similarity(x, y, -1)


class ModelNew(torch.nn.Module):
    def forward(self, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        similarity: torch.Tensor = cosine(x, y)
        return similarity


def get_inputs() -> list[torch.Tensor]:
    return [torch.rand(32, 200704), torch.rand(32, 200704)]


def get_init_inputs() -> list[int]:
    return []
