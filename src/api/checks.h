// Checks of the public arguments. Each throws std::invalid_argument, or says if there is work to
// do.
#pragma once

#include "foldnorm/channel_norm.h"
#include "foldnorm/fingerprints.h"
#include "foldnorm/image_norm.h"
#include "foldnorm/overlap_loss.h"
#include "foldnorm/row_norm.h"
#include "foldnorm/tanimoto.h"

namespace foldnorm::api {

bool has_work(const RowNormForward& args);
bool has_work(const RowNormBackward& args);
bool has_work(const TanimotoForward& args);
bool has_work(const TanimotoBackward& args);
bool has_work(const ExactTanimotoForward& args);
bool has_work(const QueryTanimotoBackward& args);
bool has_work(const ColumnTanimotoForward& args);
bool has_work(const ColumnTanimotoBackward& args);
bool has_work(const PairwiseTanimoto& args);
bool has_work(const OverlapLossForward& args);
bool has_work(const OverlapLossBackward& args);
bool has_work(const ImageNormForward& args);
bool has_work(const ImageNormBackward& args);
bool has_work(const ChannelNormForward& args);
bool has_work(const ChannelNormBackward& args);
bool has_work(const FingerprintScores& args);
bool has_work(const FingerprintTopK& args);
bool has_work(const FingerprintsWithin& args);

void check_workspace(Workspace workspace, std::size_t needed);

}  // namespace foldnorm::api
