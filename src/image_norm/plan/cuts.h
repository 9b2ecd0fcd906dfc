// Chooses how an image norm's pass is cut into layers, pieces and tiles.
#pragma once

#include "image_norm/plan/pass.h"

namespace foldnorm::plan {

// A pass whose blocks or clusters take whole groups, if they can.
std::optional<ImagePass> whole_pass(const ImageTraffic& traffic, bool sums_parameters,
                                    const Card& card, const ImageForced& forced);

// The fold or the map of groups that are split.
ImagePass split_pass(const ImageTraffic& traffic, Step step, const Card& card,
                     const ImageForced& forced);

}  // namespace foldnorm::plan
