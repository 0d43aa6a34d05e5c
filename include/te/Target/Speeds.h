// Round figures of a Hopper GPU and its links, for models of transfers beside GEMMs.

#ifndef TE_TARGET_SPEEDS_H
#define TE_TARGET_SPEEDS_H

#include <cstdint>

namespace mlir::te::speeds {

constexpr int64_t kMultiprocessors = 132;
/// A microsecond's worth: the BF16 FLOPs of one multiprocessor, and the bytes of device memory.
constexpr double kFlops = 5.2e6, kBytes = 2.8e6;
/// In microseconds.
constexpr double kLaunch = 4;
/// In GB/s, and microseconds for each hop.
constexpr double kLinkBandwidth = 370, kLinkLatency = 10;
/// The multiprocessors that NCCL gets while GEMMs run, unless the user says otherwise.
constexpr int64_t kNcclSms = 16;

} // namespace mlir::te::speeds

#endif // TE_TARGET_SPEEDS_H
